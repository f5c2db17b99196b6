"""A region's steps as one function, which runs them on a tile of samples."""

import functools
import hashlib
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import cachetools
import numpy as np
from numpy.typing import NDArray

from tfl2jax.codegen import arena, assembly, nests, tiling
from tfl2jax.codegen.assembly import Function, Value
from tfl2jax.codegen.operands import Operands
from tfl2jax.codegen.schedule import Step
from tfl2jax.codegen.targets import Target
from tfl2jax.codegen.views import Buffer

ENTRY = "run"
"""`void run(void **buffers, void *arena, int64 first_sample, int64 tiles_done_in_this_arena)`"""

_MOST_SAMPLES = 64
_KEPT_CODE_BYTES = 2**24


class Compiled(NamedTuple):
    code: bytes
    arena_bytes: int
    tile: int


class Program:
    """Its buffers are the constants, the inputs and the outputs, in that order."""

    def __init__(
        self,
        steps: Sequence[Step],
        inputs: Sequence[Buffer],
        outputs: Sequence[Buffer],
        target: Target,
    ):
        self.inputs, self.outputs, self.target = inputs, outputs, target
        self._steps = [(step, Operands(step)) for step in steps]
        used = dict.fromkeys(buffer for _, own in self._steps for buffer in own.starts)
        self._large = [buffer for buffer in used if buffer.role == "constant"]
        self._scratch = [buffer for buffer in used if buffer.role == "scratch"]

    def __hash__(self) -> int:
        return hash(tuple(step.destination.view for step, _ in self._steps))

    def __eq__(self, other: object) -> bool:
        """Programs that differ only in their constants are equal."""
        return isinstance(other, Program) and self._digest == other._digest

    @functools.cached_property
    def _digest(self) -> bytes:
        text, _ = self.text(1, [True] * len(self.inputs))
        return hashlib.sha256(text.encode()).digest()

    def take_constants(self) -> list[NDArray[Any]]:
        """Once, since caches keep a program for longer than its weights should stay."""
        bundle = b"".join(own.constants for _, own in self._steps) or bytes(1)
        large = [buffer.data for buffer in self._large if buffer.data is not None]
        for step, own in self._steps:
            own.constants.clear()
            for source in step.sources:
                source.buffer.data = None
        return [np.frombuffer(bundle, np.uint8), *large]

    @functools.cached_property
    def weight_bytes(self) -> int:
        bundled = sum(own.size for _, own in self._steps)
        return bundled + sum(buffer.nbytes for buffer in self._large)

    @functools.cached_property
    def traffic(self) -> int:
        """The bytes that one sample's steps touch."""
        return self.weight_bytes + sum(
            x.nbytes for x in (*self.inputs, *self._scratch, *self.outputs)
        )

    def tile(self, samples: int, is_batched: Sequence[bool]) -> int:
        """Several samples share one pass over the weights, as long as they fit the cache."""
        layout = self._layout(1, self._varying(is_batched))
        each = layout.size + sum(buffer.nbytes for buffer in (*self.inputs, *self.outputs))
        room = max(tiling.CACHE_BYTES // 16, self.weight_bytes // 2)
        most = max(min(room // each, samples, _MOST_SAMPLES), 1)
        return -(-samples // -(-samples // most))

    def _varying(self, is_batched: Sequence[bool]) -> set[Buffer]:
        """The buffers that differ from sample to sample. The others are computed once."""
        varying = {x for x, flag in zip(self.inputs, is_batched, strict=True) if flag}
        varying.update(self.outputs)
        while True:  # A buffer may be read in part before a later step makes it vary.
            before = len(varying)
            for step, own in self._steps:
                if not any(is_batched) or not varying.isdisjoint(own.starts):
                    varying.add(step.destination.buffer)
            if len(varying) == before:
                return varying

    def _layout(self, tile: int, varying: set[Buffer]) -> arena.Arena:
        sizes = {x: x.nbytes * (tile if x in varying else 1) for x in self._scratch}
        kept = [buffer for buffer in self._scratch if buffer not in varying]
        uses = [[buffer for buffer in own.starts if buffer in sizes] for _, own in self._steps]
        return arena.place([kept, *uses, kept], sizes)

    def compile(self, tile: int, is_batched: Sequence[bool]) -> Compiled:
        text, arena_bytes = self.text(tile, is_batched)
        return Compiled(_object_code(text, self.target), arena_bytes, tile)

    def text(self, tile: int, is_batched: Sequence[bool]) -> tuple[str, int]:
        """The module in LLVM's language, and the size of its arena."""
        varying = self._varying(is_batched)
        layout, strides = self._layout(tile, varying), {x: x.size for x in varying}
        driver = Function("ptr", "ptr", "i64", "i64")
        buffers, memory, first, tiles_done = driver.parameters
        places = {x: n for n, x in enumerate((*self._large, *self.inputs, *self.outputs), 1)}

        def pointer(buffer: Buffer, start: int) -> Value:
            offset = start * buffer.dtype.itemsize
            if buffer.role == "scratch":
                return driver.at(memory, layout.offsets[buffer] + offset)
            base = driver.load(driver.at(buffers, places[buffer], "ptr"), "ptr")
            if buffer in varying:
                base = driver.at(base, driver.binary("mul", first, buffer.nbytes))
            return driver.at(base, offset)

        kernels: dict[str, str] = {}
        declarations, bundled = set[str](), 0
        for step, own in self._steps:
            is_shared = step.destination.buffer not in varying
            kernel = nests.kernel(step, own, self.target, 1 if is_shared else tile, strides)
            definition = kernel.definition("{name}", attributes="#0")
            name = kernels.setdefault(definition, f"kernel{len(kernels)}")
            declarations |= kernel.declarations
            with driver.provided(driver.binary("icmp eq", tiles_done, 0) if is_shared else None):
                pointers = [driver.at(driver.load(buffers, "ptr"), bundled)]
                pointers += (pointer(*entry) for entry in own.starts.items())
                driver.do(f"call void @{name}({', '.join(map(str, pointers))})")
            bundled += own.size
        bits = 32 * self.target.lanes
        parts = [
            *sorted(declarations),
            *(
                text.replace("void @{name}", f"internal void @{name}", 1)
                for text, name in kernels.items()
            ),
            driver.definition(ENTRY, attributes="nounwind noinline optnone"),
            f'attributes #0 = {{ nounwind "tune-cpu"="{assembly.host_name()}" ',
            f'"prefer-vector-width"="{bits}" "min-legal-vector-width"="{bits}" }}',
        ]
        return "\n".join(parts), layout.size


@cachetools.cached(
    cachetools.LRUCache(_KEPT_CODE_BYTES, getsizeof=len),
    key=lambda text, target: (hashlib.sha256(text.encode()).digest(), target),
    lock=threading.Lock(),
)
def _object_code(text: str, target: Target) -> bytes:
    return assembly.object_code(text, target.features)
