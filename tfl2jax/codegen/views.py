"""Where a tensor's values lie: a buffer, and a strided view of it."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

Shape = tuple[int, ...]


@dataclass(eq=False)
class Buffer:
    """Memory for one sample."""

    role: Literal["input", "output", "constant", "scratch"]
    dtype: np.dtype[Any]
    size: int
    data: NDArray[Any] | None = None
    """A constant's values, as a vector."""
    bounds: tuple[int, int] | None = None
    """Of offsets that are computed."""
    is_reused: bool = False
    """Of a constant that several calls read, each by a pointer of its own."""

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def extremes(self) -> tuple[int, int]:
        """Of a table of offsets."""
        if self.data is None:
            assert self.bounds
            return self.bounds
        return int(self.data.min()), int(self.data.max())


class View(NamedTuple):
    """Strides and the offset count elements. An axis of size 1 has the stride 0."""

    shape: Shape
    strides: Shape
    offset: int = 0

    @classmethod
    def of(cls, shape: Sequence[int], strides: Sequence[int], offset: int = 0) -> "View":
        kept = (stride if size > 1 else 0 for size, stride in zip(shape, strides, strict=True))
        return cls(tuple(shape), tuple(kept), offset)

    @classmethod
    def dense(cls, shape: Sequence[int]) -> "View":
        return cls.of(shape, [math.prod(shape[axis + 1 :]) for axis in range(len(shape))])

    @property
    def reach(self) -> tuple[int, int]:
        """The lowest and the highest element that it touches."""
        spans = [(size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True)]
        below = sum(span for span in spans if span < 0)
        above = sum(span for span in spans if span > 0)
        return self.offset + below, self.offset + above

    def at(self, position: Sequence[int]) -> int:
        return self.offset + sum(map(int.__mul__, position, self.strides))

    def broadcast(self, shape: Shape) -> "View":
        return View(shape, (0,) * (len(shape) - len(self.shape)) + self.strides, self.offset)

    def transposed(self, order: Sequence[int]) -> "View":
        shape = tuple(self.shape[axis] for axis in order)
        strides = tuple(self.strides[axis] for axis in order)
        return View(shape, strides, self.offset)

    def sliced(self, start: Sequence[int], shape: Shape, steps: Sequence[int] = ()) -> "View":
        strides = list(map(int.__mul__, self.strides, steps)) if steps else self.strides
        return View.of(shape, strides, self.at(start))

    def fixed(self, position: Sequence[int]) -> "View":
        """Without its last axes, which stay at this position."""
        kept = len(self.shape) - len(position)
        offset = self.at((0,) * kept + tuple(position))
        return View(self.shape[:kept], self.strides[:kept], offset)

    def runs(self) -> list[tuple[int, int]]:
        """The size and stride of each group of axes that one stride steps through."""
        runs: list[tuple[int, int]] = []
        for size, stride in zip(self.shape, self.strides, strict=True):
            if size > 1:
                joins = runs and runs[-1][1] == size * stride
                outer = runs.pop()[0] if joins else 1
                runs.append((outer * size, stride))
        return runs

    def reshaped(self, shape: Shape) -> "View | None":
        """`None` if the values would have to be copied."""
        return _reshaped(self, shape)


@functools.lru_cache(4096)
def _reshaped(view: View, shape: Shape) -> View | None:
    runs = view.runs()
    strides = []
    left, stride = 1, 0
    for size in reversed(shape):
        if left == 1 and size > 1:
            left, stride = runs.pop()
        if left % size:
            return None
        strides.append(stride)
        left, stride = left // size, stride * size
    return View.of(shape, strides[::-1], view.offset)


class Access(NamedTuple):
    buffer: Buffer
    view: View
    shifts: tuple["Access", ...] = ()
    """Tables of further offsets, for an irregular order, or a start that depends on data."""

    @property
    def parts(self) -> tuple["Access", ...]:
        return self, *self.shifts

    def moved(self, move: Callable[[View], View]) -> "Access":
        shifts = tuple(table.moved(move) for table in self.shifts)
        return Access(self.buffer, move(self.view), shifts)

    def can_reshape(self, shape: Shape) -> bool:
        return all(part.view.reshaped(shape) for part in self.parts)


def reshaping(shape: Shape) -> Callable[[View], View]:
    """For views that are known to allow it."""

    def move(view: View) -> View:
        reshaped = view.reshaped(shape)
        assert reshaped
        return reshaped

    return move


def constant_access(array: NDArray[Any], shape: Shape) -> Access:
    data = np.ascontiguousarray(array).reshape(-1)
    buffer = Buffer("constant", data.dtype, data.size, data)
    return Access(buffer, View.dense(array.shape).broadcast(shape))


def values_at(access: Access) -> NDArray[Any]:
    """Those of a constant, with size 1 along the axes that only repeat them."""
    shape, strides, offset = access.view
    data = access.buffer.data
    assert data is not None and not access.shifts
    compact = [size if stride else 1 for size, stride in zip(shape, strides, strict=True)]
    in_bytes = [stride * data.itemsize for stride in strides]
    return np.lib.stride_tricks.as_strided(data[offset:], compact, in_bytes, writeable=False)
