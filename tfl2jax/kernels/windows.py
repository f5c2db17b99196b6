"""The geometry of a sliding window over `[batch, *spatial, channels]`."""

import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from tfl2jax import limits
from tfl2jax.arrays import Array, namespace
from tfl2jax.errors import InputError

Pads = tuple[tuple[int, int], ...]


@dataclass(frozen=True)
class Window:
    size: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    padding: str = "VALID"

    def sized(self, size: Sequence[int]) -> "Window":
        return replace(self, size=tuple(size))

    def transposed(self) -> "Window":
        return Window(self.size[::-1], self.strides[::-1], self.dilations[::-1], self.padding)

    def along_one(self, axis: int) -> "Window":
        """The window that leaves all other axes as they are."""
        size, strides, dilations = (
            tuple(n if at == axis else 1 for at, n in enumerate(side))
            for side in (self.size, self.strides, self.dilations)
        )
        return Window(size, strides, dilations, self.padding)

    @property
    def spans(self) -> tuple[int, ...]:
        return tuple((n - 1) * d + 1 for n, d in zip(self.size, self.dilations, strict=True))

    def positions(self, x: Array) -> tuple[int, ...]:
        """The spatial shape of the result."""
        if x.ndim != len(self.size) + 2:
            raise InputError(f"it needs an operand of rank {len(self.size) + 2}")
        counts = []
        for size, span, stride in zip(x.shape[1:-1], self.spans, self.strides, strict=True):
            counts.append(-((span - 1 - size if self.padding == "VALID" else -size) // stride))
        if any(isinstance(count, int) and count < 1 for count in counts):
            raise InputError(f"its window of {list(self.spans)} is larger than its operand")
        return tuple(counts)

    def pads(self, x: Array) -> Pads:
        """The cells to add before and after each spatial axis. An odd one goes after."""
        axes = zip(x.shape[1:-1], self.positions(x), self.spans, self.strides, strict=True)
        totals = [
            jax.core.max_dim((count - 1) * stride + span - size, 0) if self.padding == "SAME" else 0
            for size, count, span, stride in axes
        ]
        own, padded = x.shape[1:-1], map(operator.add, x.shape[1:-1], totals)
        if isinstance(pixels := math.prod(padded), int):
            limit = max(limits.PADDED_PIXELS, 16 * math.prod(own))
            limits.check(pixels, limit, "its window pads its operand to {} pixels")
        return tuple((total // 2, total - total // 2) for total in totals)

    def along(self, padded: Array, axis: int, count: int) -> Iterator[Array]:
        """For each of the window's cells along one spatial axis, what it sees as it slides."""
        stride = self.strides[axis]
        for start in range(0, self.spans[axis], self.dilations[axis]):
            stop = start + (count - 1) * stride + 1
            yield lax.slice_in_dim(padded, start, stop, stride, axis=axis + 1)

    def taps(self, padded: Array, positions: Sequence[int]) -> Iterator[Array]:
        """For each of the window's cells, in row-major order, what it sees as it slides."""
        extents = [(n - 1) * stride + 1 for n, stride in zip(positions, self.strides, strict=True)]
        offsets = (range(0, n, step) for n, step in zip(self.spans, self.dilations, strict=True))
        for start in itertools.product(*offsets):
            stop = (padded.shape[0], *map(operator.add, start, extents), padded.shape[-1])
            yield lax.slice(padded, (0, *start, 0), stop, (1, *self.strides, 1))

    def patches(self, padded: Array, positions: Sequence[int]) -> Array:
        """Each position's whole window, in row-major order along the channel axis."""
        for axis in reversed(range(len(self.size))):
            padded = jnp.concatenate(list(self.along(padded, axis, positions[axis])), axis=-1)
        return padded


def pad(x: Array, pads: Pads, fill: Any) -> Array:
    """Pads the spatial axes. A negative amount crops."""
    if all(before == after == 0 for before, after in pads):
        return x
    config = [(before, after, 0) for before, after in ((0, 0), *pads, (0, 0))]
    return lax.pad(x, namespace(fill).asarray(fill, x.dtype), config)
