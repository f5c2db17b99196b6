"""The function that calls a program's kernels in turn, for a tile of samples."""

from collections import Counter
from collections.abc import Iterator, Sequence, Set
from typing import NamedTuple

from tfl2jax.codegen import arena, assembly, loops, nests
from tfl2jax.codegen.assembly import Function, Value
from tfl2jax.codegen.loops import Index
from tfl2jax.codegen.operands import Operands
from tfl2jax.codegen.schedule import Step
from tfl2jax.codegen.targets import Target
from tfl2jax.codegen.views import Buffer

ENTRY = "run"
"""`void run(void **buffers, void *arena, int64 first_sample, int64 tiles_done_in_this_arena)`"""

_MODULE_CHARACTERS = 2**17
"""LLVM compiles one module while Python writes the next."""


class Call(NamedTuple):
    step: Step
    operands: Operands
    bundled_at: int
    """Where its small constants start among the program's."""


class Phase(NamedTuple):
    calls: Sequence[Call]
    samples: int
    """How many each call takes."""
    turns: int
    is_shared: bool = False
    """Whether it is the same for all samples, so that it runs once in each arena."""

    @property
    def scratch(self) -> list[list[Buffer]]:
        return [[x for x in call.operands.starts if x.role == "scratch"] for call in self.calls]


class Driver:
    """`given` are the buffers that follow the bundled constants in its first argument."""

    def __init__(
        self, phases: Sequence[Phase], given: Sequence[Buffer], varying: Set[Buffer], target: Target
    ):
        self._phases, self._target = [phase for phase in phases if phase.calls], target
        self._places = {buffer: place for place, buffer in enumerate(given, 1)}
        self._varying, self._tiled = varying, varying - _used_in_one_turn(self._phases)
        self.arena = self._layout()
        self._code = Function("ptr", "ptr", "i64", "i64")
        self._names: dict[str, tuple[str, str]] = {}
        """Each kernel's, with its declaration, by its definition."""
        self._pending: dict[str, str] = {}
        """The definitions for the next module, by name."""
        self._declarations: set[str] = set()

    def _layout(self) -> arena.Arena:
        """What a turn leaves for a later phase, or has from an earlier one, outlasts the loop."""
        tile = max((phase.samples * phase.turns for phase in self._phases), default=1)
        uses: list[list[Buffer]] = []
        for phase in self._phases:
            used = [x for own in phase.scratch for x in own]
            lasting = [x for x in used if x in self._tiled] if phase.turns > 1 else []
            uses += [lasting, *phase.scratch, lasting]
        sizes = {x: x.nbytes * (tile if x in self._tiled else 1) for used in uses for x in used}
        shared = [x for x in sizes if x not in self._varying]
        return arena.place([shared, *uses, shared], sizes)

    def modules(self) -> Iterator[str]:
        """In LLVM's language: some kernels at a time, and the function that calls them last."""
        code, tiles_done = self._code, self._code.parameters[3]
        for phase in self._phases:
            is_first = code.binary("icmp eq", tiles_done, 0) if phase.is_shared else None
            with code.provided(is_first), code.loop(phase.turns) as turn:
                for call in phase.calls:
                    self._call(call, phase.samples, turn)
                    if sum(map(len, self._pending.values())) > _MODULE_CHARACTERS:
                        yield self._module()
        self._declarations |= {x for name, x in self._names.values() if name not in self._pending}
        self._pending[ENTRY] = code.definition(ENTRY, attributes="nounwind noinline optnone")
        yield self._module()

    def _module(self) -> str:
        bits = 32 * self._target.lanes
        cpu = self._target.tuning or assembly.host_name()
        parts = [
            *sorted(self._declarations),
            *self._pending.values(),
            f'attributes #0 = {{ nounwind "tune-cpu"="{cpu}" ',
            f'"prefer-vector-width"="{bits}" "min-legal-vector-width"="{bits}" }}',
        ]
        self._pending, self._declarations = {}, set()
        return "\n".join(parts)

    def _name_of(self, kernel: Function) -> str:
        """Steps with the same code share one kernel."""
        definition = kernel.definition("_", attributes="#0")
        if definition not in self._names:
            name, types = f"kernel{len(self._names)}", ", ".join(x.type for x in kernel.parameters)
            self._names[definition] = name, f"declare void @{name}({types})"
            self._pending[name] = definition.replace("@_", f"@{name}", 1)
            self._declarations |= kernel.declarations
        return self._names[definition][0]

    def _call(self, call: Call, samples: int, turn: Index) -> None:
        code, starts = self._code, call.operands.starts
        strides = {x: x.size for x in starts if x in self._tiled}
        kernel = nests.kernel(call.step, call.operands, self._target, samples, strides)
        pointers = [code.at(code.load(code.parameters[0], "ptr"), call.bundled_at)]
        for buffer, start in starts.items():
            pointers.append(code.at(self._start_of(buffer, turn), start * buffer.dtype.itemsize))
        code.do(f"call void @{self._name_of(kernel)}({', '.join(map(str, pointers))})")
        code.forget()

    def _start_of(self, buffer: Buffer, turn: Index) -> Value:
        code, (buffers, memory, first, _) = self._code, self._code.parameters
        if buffer.role == "scratch":
            base, sample = code.at(memory, self.arena.offsets[buffer]), turn
        else:
            base = code.load(code.at(buffers, self._places[buffer], "ptr"), "ptr")
            sample = loops.plus(code, first, turn)
        stride = buffer.nbytes if buffer in self._tiled else 0
        return loops.advanced(code, base, [stride], [sample], "i8")


def _used_in_one_turn(phases: Sequence[Phase]) -> set[Buffer]:
    """The scratch buffers that only ever hold one sample."""
    used = [{x for own in phase.scratch for x in own} for phase in phases]
    counts = Counter(x for own in used for x in own)
    looped = (own for own, phase in zip(used, phases, strict=True) if phase.turns > 1)
    return {x for own in looped for x in own if counts[x] == 1}
