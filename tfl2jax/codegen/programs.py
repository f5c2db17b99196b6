"""A region's steps, which compile to one function for each size of tile."""

import functools
import hashlib
import itertools
import math
import threading
from collections.abc import Sequence, Set
from typing import Any, NamedTuple

import cachetools
import numpy as np
from numpy.typing import NDArray

from tfl2jax import threads
from tfl2jax.codegen import assembly, reuse
from tfl2jax.codegen.drivers import Call, Driver, Phase
from tfl2jax.codegen.operands import Operands
from tfl2jax.codegen.schedule import Step
from tfl2jax.codegen.targets import Target
from tfl2jax.codegen.views import Buffer

_KEPT_CODE_BYTES = 2**24


class Compiled(NamedTuple):
    objects: Sequence[bytes]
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
        operands = list(map(Operands, steps))
        offsets = itertools.accumulate((own.size for own in operands), initial=0)
        self._calls = list(map(Call, steps, operands, offsets))
        self._buffers = list(dict.fromkeys(buffer for own in operands for buffer in own.starts))
        self._large = [buffer for buffer in self._buffers if buffer.role == "constant"]

    def __hash__(self) -> int:
        return hash(tuple(call.step.destination.view for call in self._calls))

    def __eq__(self, other: object) -> bool:
        """Programs that differ only in their constants are equal."""
        return isinstance(other, Program) and self._digest == other._digest

    @functools.cached_property
    def _digest(self) -> bytes:
        modules = self._driver(1, [True] * len(self.inputs)).modules()
        return hashlib.sha256("".join(modules).encode()).digest()

    def take_constants(self) -> list[NDArray[Any]]:
        """Once, since caches keep a program for longer than its weights should stay."""
        bundle = b"".join(call.operands.constants for call in self._calls) or bytes(1)
        large = [buffer.data for buffer in self._large if buffer.data is not None]
        for step, operands, _ in self._calls:
            operands.constants.clear()
            for source in step.sources:
                source.buffer.data = None
        return [np.frombuffer(bundle, np.uint8), *large]

    @functools.cached_property
    def traffic(self) -> int:
        """The bytes that one sample's steps touch."""
        bundled = sum(call.operands.size for call in self._calls)
        return bundled + sum(buffer.nbytes for buffer in self._buffers)

    def tile(self, samples: int, is_batched: Sequence[bool]) -> int:
        """How many of these samples one call of its function should take."""
        varying = self._varying(is_batched)
        calls = [call for call in self._calls if call.step.destination.buffer in varying]
        return reuse.best_tile([_traffic(call, varying) for call in calls], samples)

    def _varying(self, is_batched: Sequence[bool]) -> set[Buffer]:
        """The buffers that differ from sample to sample. The others are computed once."""
        varying = {x for x, flag in zip(self.inputs, is_batched, strict=True) if flag}
        varying.update(self.outputs)
        while True:  # A buffer may be read in part before a later step makes it vary.
            before = len(varying)
            for step, operands, _ in self._calls:
                if not any(is_batched) or not varying.isdisjoint(operands.starts):
                    varying.add(step.destination.buffer)
            if len(varying) == before:
                return varying

    def compile(self, tile: int, is_batched: Sequence[bool]) -> Compiled:
        driver = self._driver(tile, is_batched)
        jobs = [threads.submit("llvm", 1, _object_code, x, self.target) for x in driver.modules()]
        return Compiled([job.result() for job in jobs], driver.arena.size, tile)

    def _driver(self, tile: int, is_batched: Sequence[bool]) -> Driver:
        varying = self._varying(is_batched)
        shared = [call for call in self._calls if call.step.destination.buffer not in varying]
        own = [call for call in self._calls if call.step.destination.buffer in varying]
        joint = reuse.joint_steps([_traffic(call, varying) for call in own], tile).steps
        phases = [
            Phase(shared, samples=1, turns=1, is_shared=True),
            Phase(own[: joint.start], samples=1, turns=tile),
            Phase(own[joint.start : joint.stop], samples=tile, turns=1),
            Phase(own[joint.stop :], samples=1, turns=tile),
        ]
        return Driver(phases, [*self._large, *self.inputs, *self.outputs], varying, self.target)


def _traffic(call: Call, varying: Set[Buffer]) -> reuse.Traffic:
    step = call.step
    spans = {
        buffer: min(buffer.size, math.prod(view.shape)) * buffer.dtype.itemsize
        for buffer, view, _ in (*step.sources, step.destination)
    }
    if product := step.value.product:
        spans |= {side.buffer: side.buffer.nbytes for side in (product.x, product.weights)}
    each = sum(size for buffer, size in spans.items() if buffer in varying)
    return reuse.Traffic(shared=sum(spans.values()) - each, each=each)


@cachetools.cached(
    cachetools.LRUCache(_KEPT_CODE_BYTES, getsizeof=len),
    key=lambda text, target: (hashlib.sha256(text.encode()).digest(), target),
    lock=threading.Lock(),
)
def _object_code(text: str, target: Target) -> bytes:
    return assembly.object_code(text, target.features, target.architecture)
