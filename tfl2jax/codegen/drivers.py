"""The table of a program's calls, for a tile of samples. `interpreter.py` has its format."""

from collections import Counter
from collections.abc import Iterator, Sequence, Set
from typing import NamedTuple

import numpy as np

from tfl2jax.codegen import arena, objects, teams
from tfl2jax.codegen.operands import Operands
from tfl2jax.codegen.targets import Target
from tfl2jax.codegen.views import Buffer

ARENA = -1
"""Stands where an operand would have the place of a given buffer."""


class Call(NamedTuple):
    operands: Operands
    starts: dict[Buffer, int]
    """The element that each buffer's pointer points at."""
    bundled_at: int
    """Where its small constants start among the program's."""
    spans: dict[Buffer, int]
    """How many bytes of each buffer it touches. Its destination comes first."""
    cycles: float
    """Roughly, for one sample."""

    @property
    def destination(self) -> Buffer:
        return next(iter(self.spans))


class Phase(NamedTuple):
    calls: Sequence[Call]
    samples: int
    """How many each call takes."""
    turns: int
    is_shared: bool = False
    """Whether it is the same for all samples, so that it runs once in each arena."""

    @property
    def scratch(self) -> list[list[Buffer]]:
        return [[x for x in call.starts if x.role == "scratch"] for call in self.calls]


class Driver:
    """`given` are the buffers that follow the bundled constants among a call's operands."""

    def __init__(
        self, phases: Sequence[Phase], given: Sequence[Buffer], varying: Set[Buffer], target: Target
    ):
        self._phases, self._target = [phase for phase in phases if phase.calls], target
        self._places = {buffer: place for place, buffer in enumerate(given, 1)}
        self._varying, self._tiled = varying, varying - _used_in_one_turn(self._phases)
        self.arena = self._layout()
        self.kernels: dict[objects.Kernel, int] = {}
        """Those that the table names, and their numbers."""

    def _layout(self) -> arena.Arena:
        """What a turn leaves for a later phase, or has from an earlier one, outlasts the loop."""
        tile = max((phase.samples * phase.turns for phase in self._phases), default=1)
        uses: list[list[Buffer]] = []
        for phase in self._phases:
            scratch = phase.scratch
            used = [x for own in scratch for x in own]
            lasting = [x for x in used if x in self._tiled] if phase.turns > 1 else []
            uses += [lasting, *scratch, lasting]
        sizes = {x: x.nbytes * (tile if x in self._tiled else 1) for used in uses for x in used}
        shared = [x for x in sizes if x not in self._varying]
        return arena.place([shared, *uses, shared], sizes)

    def table(self, team: int) -> bytes:
        """For so many threads that share each step."""
        shared = [word for x in self._phases if x.is_shared for word in self._phase(x, team)]
        own = [word for x in self._phases if not x.is_shared for word in self._phase(x, team)]
        pointers = (len(call.starts) for phase in self._phases for call in phase.calls)
        return np.int64([1 + max(pointers, default=0), len(shared), *shared, *own, 0]).tobytes()

    def _phase(self, phase: Phase, team: int) -> Iterator[int]:
        yield from (phase.turns, len(phase.calls))
        for call in phase.calls:
            yield from self._call(call, phase.samples, team)

    def _call(self, call: Call, samples: int, team: int) -> Iterator[int]:
        starts = call.starts
        strides = 0, *(x.size if x in self._tiled and samples > 1 else 0 for x in starts)
        kernel = objects.kernel(call.operands.form, self._target, samples, strides)
        yield self.kernels.setdefault(kernel, len(self.kernels))
        yield from teams.split(samples * call.cycles, team)
        yield from (1 + len(starts), 0, call.bundled_at, 0)
        for buffer, start in starts.items():
            offset = start * buffer.dtype.itemsize
            if buffer.role == "scratch":
                yield from (ARENA, self.arena.offsets[buffer] + offset)
            else:
                yield from (self._places[buffer], offset)
            yield buffer.nbytes if buffer in self._tiled else 0


def _used_in_one_turn(phases: Sequence[Phase]) -> set[Buffer]:
    """The scratch buffers that only ever hold one sample."""
    used = [{x for own in phase.scratch for x in own} for phase in phases]
    counts = Counter(x for own in used for x in own)
    looped = (own for own, phase in zip(used, phases, strict=True) if phase.turns > 1)
    return {x for own in looped for x in own if counts[x] == 1}
