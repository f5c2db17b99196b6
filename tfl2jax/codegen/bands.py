"""Runs a chain of steps band by band, where what passes between them would overflow the cache.

Attention is such a chain: a head's scores are used up before the next head's are made.
"""

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tfl2jax.codegen import expressions, tiling
from tfl2jax.codegen.schedule import Step
from tfl2jax.codegen.views import Access, Buffer, Shape, View

_LOOKAHEAD = 4
"""So many steps that a chain does not feed may lie between two of its own."""


class Banded(NamedTuple):
    step: Step
    """For the first band."""
    moves: Mapping[Buffer, Sequence[int]] = {}
    """For each band, how much further on it lies in a buffer."""


class Chain(NamedTuple):
    steps: Sequence[Banded]
    bands: int = 1
    own: Sequence[Buffer] = ()
    """These hold one band at a time."""


class _Cut(NamedTuple):
    """A step in equal bands."""

    step: Step
    extents: Shape
    """Of one band, along the destination's axes."""
    moves: dict[Buffer, NDArray[Any]]
    local: set[Buffer]
    """Those of which each band keeps to its own equal share."""


def chains(steps: Sequence[Step]) -> Iterator[Chain]:
    """All the steps, in an order that gives the same results."""
    waiting = list(reversed(steps))
    uses = Counter(buffer for step in steps for buffer in _buffers(step))
    while waiting:
        bands = _band_count(waiting[-1])
        ahead, cuts = _grown(reversed(waiting), bands) if bands > 1 else ([], [])
        inside = Counter(buffer for cut in cuts for buffer in cut.moves)
        own = [x for x, count in inside.items() if x.role == "scratch" and count == uses[x] > 1]
        if not (cuts and cuts[0].step.destination.buffer in own):
            yield Chain([Banded(waiting.pop())])
            continue
        del waiting[-len(ahead) - len(cuts) :]
        yield Chain(list(map(Banded, ahead)))
        small = {x: Buffer("scratch", x.dtype, x.size // bands) for x in own}
        yield Chain([_first_band(cut, small) for cut in cuts], bands, list(small.values()))


def _buffers(step: Step) -> set[Buffer]:
    return {x.buffer for x in (step.destination, *step.sources)}


def _band_count(step: Step) -> int:
    """The fewest whose results fit the cache, unless those would be thin."""
    size, shape = step.destination.buffer.nbytes, step.destination.view.shape
    if size <= tiling.CACHE_BYTES // 2:
        return 1
    counts = (
        math.prod(shape[:axis]) * parts
        for axis, length in enumerate(shape[:-1])
        for parts in range(1, length + 1)
        if length % parts == 0
    )
    best = 1
    for count in itertools.takewhile(lambda n: size // n >= tiling.CACHE_BYTES // 16, counts):
        best = count
        if size // count <= tiling.CACHE_BYTES // 4:
            break
    return best


def _grown(steps: Iterator[Step], bands: int) -> tuple[list[Step], list[_Cut]]:
    """The steps that can run ahead of the chain which the first one starts, and that chain."""
    ahead, passed, cuts = list[Step](), list[Step](), list[_Cut]()
    written, touched, scattered = set[Buffer](), set[Buffer](), set[Buffer]()
    for step in steps:
        destination, used = step.destination.buffer, _buffers(step)
        if cuts and written.isdisjoint(used):
            if destination in touched or len(passed) == _LOOKAHEAD:
                break
            passed.append(step)
            continue
        if cuts and destination.nbytes // bands > tiling.CACHE_BYTES // 2:
            break  # It needs thinner bands, in a chain of its own.
        shared = used & written | {destination} & touched
        if not (cut := _cut(step, bands)) or shared - cut.local or shared & scattered:
            break
        cuts.append(cut)
        ahead, passed = ahead + passed, []
        written.add(destination)
        touched |= used
        scattered |= used - cut.local
    return ahead, cuts


def _extents(shape: Shape, bands: int) -> Shape | None:
    extents = []
    for size in shape:
        parts = min(size, bands)
        if size % parts or bands % parts:
            return None
        extents.append(size // parts)
        bands //= parts
    return tuple(extents) if bands == 1 else None


def _narrowed(view: View, extents: Shape) -> View:
    return View.of((*extents, *view.shape[len(extents) :]), view.strides, view.offset)


def _cut(step: Step, bands: int) -> _Cut | None:
    shape, product = step.destination.view.shape, step.value.product
    accesses = [step.destination, *step.sources]
    extents = _extents(shape, bands)
    if not extents or any(x.shifts for x in accesses) or (product and extents[-1] < shape[-1]):
        return None
    counts = [size // extent for size, extent in zip(shape, extents, strict=True)]
    origins = np.indices(counts).reshape(len(shape), -1).T * extents
    moves: dict[Buffer, NDArray[Any]] = {}
    local = {x.buffer for x in accesses if x.buffer.size % bands == 0}
    for access in accesses:
        buffer, view, _ = access
        offsets = origins @ view.strides[: len(shape)]
        low, high = _narrowed(view, extents).reach
        high += product.taps.reach[1] if product and access is product.x else 0
        assert low + offsets.min() >= 0 and high + offsets.max() < buffer.size
        is_read_again = len(set(offsets)) < bands
        if (moves.setdefault(buffer, offsets) != offsets).any() or (
            is_read_again and (high - low) * buffer.dtype.itemsize > tiling.CACHE_BYTES // 2
        ):
            return None
        share = buffer.size // bands
        if high >= share or (offsets != share * np.arange(bands)).any():
            local.discard(buffer)
    return _Cut(step, extents, moves, local)


def _first_band(cut: _Cut, small: Mapping[Buffer, Buffer]) -> Banded:
    def narrowed(access: Access) -> Access:
        return Access(small.get(access.buffer, access.buffer), _narrowed(access.view, cut.extents))

    moves = {x: at.tolist() for x, at in cut.moves.items() if x not in small and at.any()}
    for buffer in moves:
        buffer.is_reused = True
    value, destination, reduction = cut.step
    value = expressions.with_accesses(value, narrowed, with_factors=True)
    return Banded(Step(value, narrowed(destination), reduction), moves)
