"""A region's steps, which compile to one table of calls for each size of tile."""

import functools
import itertools
import math
from collections.abc import Hashable, Iterator, Mapping, Sequence, Set
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tfl2jax.codegen import bands, reuse, tiling
from tfl2jax.codegen.drivers import Call, Driver, Phase
from tfl2jax.codegen.operands import Operands
from tfl2jax.codegen.schedule import Step
from tfl2jax.codegen.targets import Target
from tfl2jax.codegen.views import Buffer


class Compiled(NamedTuple):
    table: bytes
    kernels: Mapping[str, bytes]
    """The object code of each by its name, in the order of their numbers."""
    arena_bytes: int
    tile: int
    team: int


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
        self.aliases = {inputs.index(x): n for n, x in enumerate(outputs) if x.role == "input"}
        """The place of each input that is overwritten, and of the output that it becomes."""
        chains = list(bands.chains(steps))
        self._banded = [buffer for chain in chains for buffer in chain.own]
        self._calls = list(_calls(chains, target))
        self._operands = list(dict.fromkeys(call.operands for call in self._calls))
        self.cycles = sum(call.cycles for call in self._calls)
        """Roughly, for one sample."""
        self._buffers = list(dict.fromkeys(x for own in self._operands for x in own.starts))
        self._large = [buffer for buffer in self._buffers if buffer.role == "constant"]

    def __hash__(self) -> int:
        return hash((len(self._calls), self.cycles))

    def __eq__(self, other: object) -> bool:
        """Programs that differ only in their constants are equal."""
        return isinstance(other, Program) and self._structure == other._structure

    @functools.cached_property
    def _structure(self) -> Hashable:
        buffers = dict.fromkeys([*self.inputs, *self.outputs, *self._buffers])
        numbers = dict(zip(buffers, itertools.count()))
        calls = (
            (own.form, own.size, *((numbers[x], start) for x, start in starts.items()))
            for own, starts, *_ in self._calls
        )
        return self.target, *self.aliases.items(), *((x.role, x.nbytes) for x in buffers), *calls

    def take_constants(self) -> list[NDArray[Any]]:
        """Once, since caches keep a program for longer than its weights should stay."""
        bundle = b"".join(own.take_constants() for own in self._operands) or bytes(1)
        large = [buffer.data for buffer in self._large if buffer.data is not None]
        for buffer in itertools.chain(self._large, *(call.spans for call in self._calls)):
            buffer.data = None
        return [np.frombuffer(bundle, np.uint8), *large]

    @functools.cached_property
    def traffic(self) -> int:
        """The bytes that one sample's steps touch."""
        bundled = sum(own.size for own in self._operands)
        return bundled + sum(buffer.nbytes for buffer in self._buffers)

    def tile(self, samples: int, is_batched: Sequence[bool]) -> int:
        """How many of these samples one call of its function should take."""
        varying = self._varying(is_batched)
        calls = [call for call in self._calls if call.destination in varying]
        return reuse.best_tile([_traffic(call, varying) for call in calls], samples)

    def _varying(self, is_batched: Sequence[bool]) -> set[Buffer]:
        """The buffers that differ from sample to sample. The others are computed once."""
        varying = {x for x, flag in zip(self.inputs, is_batched, strict=True) if flag}
        varying.update(self.outputs, self._banded)
        is_single = not any(is_batched)
        while True:  # A buffer may be read in part before a later step makes it vary.
            before = len(varying)
            for call in self._calls:
                if is_single or not varying.isdisjoint(call.starts):
                    varying.add(call.destination)
            if len(varying) == before:
                return varying

    def compile(self, tile: int, is_batched: Sequence[bool], team: int = 1) -> Compiled:
        driver = self._driver(tile, is_batched)
        table = driver.table(team)
        kernels = {kernel.name: kernel.code.result() for kernel in driver.kernels}
        return Compiled(table, kernels, driver.arena.size, tile, team)

    def _driver(self, tile: int, is_batched: Sequence[bool]) -> Driver:
        varying = self._varying(is_batched)
        shared = [call for call in self._calls if call.destination not in varying]
        own = [call for call in self._calls if call.destination in varying]
        joint = reuse.joint_steps([_traffic(call, varying) for call in own], tile).steps
        phases = [
            Phase(shared, samples=1, turns=1, is_shared=True),
            Phase(own[: joint.start], samples=1, turns=tile),
            Phase(own[joint.start : joint.stop], samples=tile, turns=1),
            Phase(own[joint.stop :], samples=1, turns=tile),
        ]
        return Driver(phases, [*self._large, *self.inputs, *self.outputs], varying, self.target)


def _calls(chains: Sequence[bands.Chain], target: Target) -> Iterator[Call]:
    tables: dict[bytes, Buffer] = {}
    bundled = 0
    for chain in chains:
        calls = []
        for step, _ in chain.steps:
            own = Operands(step, tables)
            calls.append(Call(own, own.starts, bundled, _spans(step), tiling.cycles(target, step)))
            bundled += own.size
        yield from calls
        for band in range(1, chain.bands):
            for call, (_, moves) in zip(calls, chain.steps, strict=True):
                moved = {x: call.starts[x] + offsets[band] for x, offsets in moves.items()}
                yield call._replace(starts=call.starts | moved)


def _spans(step: Step) -> dict[Buffer, int]:
    spans = {
        buffer: min(buffer.size, math.prod(view.shape)) * buffer.dtype.itemsize
        for buffer, view, _ in (step.destination, *step.sources)
    }
    factors = step.value.product.accesses if step.value.product else ()
    return spans | {side.buffer: side.buffer.nbytes for side in factors}


def _traffic(call: Call, varying: Set[Buffer]) -> reuse.Traffic:
    each = sum(size for buffer, size in call.spans.items() if buffer in varying)
    return reuse.Traffic(shared=sum(call.spans.values()) - each, each=each)
