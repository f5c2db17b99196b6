"""Resizing. Positions are worked out on the host, with the rounding of LiteRT's kernels."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from tfl2jax import limits
from tfl2jax.arrays import Array, is_traced
from tfl2jax.errors import InputError
from tfl2jax.kernels import Finish, Kernels, unchanged
from tfl2jax.ops.facts import PER_SAMPLE
from tfl2jax.ops.registry import moves, op
from tfl2jax.quant import Conventions
from tfl2jax.quant.encoding import MultiplyAdd, in_two_steps, unfused
from tfl2jax.quant.fixed_point import round_away, shift_right
from tfl2jax.quant.floats import quotient


class Axis(NamedTuple):
    axis: int
    size: Any
    new_size: Any
    align_corners: bool
    half_pixel_centers: bool

    @property
    def xp(self) -> Any:
        return jnp if any(map(jax.export.is_symbolic_dim, (self.size, self.new_size))) else np

    @property
    def spans(self) -> tuple[Array, Array]:
        """The two lengths whose ratio is the scale."""
        size, new_size = (self.xp.asarray(n, np.int32) for n in (self.size, self.new_size))
        aligned = ((new_size > 1) & self.align_corners).astype(np.int32)
        return size - aligned, new_size - aligned

    def centres(self, offset: float = 0, multiply_add: MultiplyAdd = in_two_steps) -> Array:
        """In float32, where each new pixel lies among the old ones."""
        old, new = (span.astype(np.float32) for span in self.spans)
        pixels = self.xp.arange(self.new_size, dtype=np.float32)
        pixels = pixels + np.float32(0.5 * self.half_pixel_centers)
        return multiply_add(pixels, quotient(old, new), np.float32(offset))

    def take(self, x: Array, indices: Array) -> Array:
        return jnp.take(x, self.inside(indices), self.axis, mode="clip")

    def inside(self, indices: Array) -> Array:
        return indices.astype(np.int32).clip(0, self.size - 1)

    def along(self, vector: Array) -> Array:
        return vector.reshape(-1, *[1] * (3 - self.axis))

    def float_neighbours(
        self, multiply_add: MultiplyAdd = in_two_steps
    ) -> tuple[Array, Array, Array]:
        """The pixels before and after each new one, and the weight of the second."""
        position = self.centres(-0.5 * self.half_pixel_centers, multiply_add)
        before, after = self.inside(self.xp.floor(position)), self.inside(self.xp.ceil(position))
        return before, after, self.along(position - before.astype(np.float32))

    def fixed_neighbours(self) -> tuple[Array, Array, Array]:
        """The same, with weights in 1024ths."""
        old, new = self.spans
        step = (1024 * old + new // 2) // new
        position = self.xp.arange(self.new_size, dtype=np.int32) * step
        position = position + (step // 2 - 512 if self.half_pixel_centers else 0)
        before, after = self.inside(position // 1024), self.inside((position + 1023) // 1024)
        return before, after, self.along(position - 1024 * before)


def axes_of(x: Array, size: Array, *options: bool) -> Iterator[Axis]:
    """Width first: it gathers short runs, which is cheaper while there are few rows."""
    height, width = size.ravel().tolist()
    if x.ndim != 4 or any(isinstance(n, int) and n < 1 for n in (height, width, *x.shape[1:3])):
        raise InputError(f"it needs an image, and a positive size: {[height, width]}")
    # The tables of positions come first, and are larger than a picture of one row.
    for shape in ((height, width), (16, height), (16, width)):
        limits.check_result(shape, np.dtype(np.float32))
    yield Axis(2, x.shape[2], width, *options)
    yield Axis(1, x.shape[1], height, *options)


@moves("RESIZE_NEAREST_NEIGHBOR", "T, static int32 -> T", symbolic=False, facts=PER_SAMPLE)
def resize_nearest(
    x: Array, size: Array, *, align_corners: bool, half_pixel_centers: bool
) -> Array:
    for axis in axes_of(x, size, align_corners, half_pixel_centers):
        x = axis.take(x, round_away(axis.centres()) if align_corners else axis.centres())
    return x


@op("RESIZE_BILINEAR", "T, static int32 -> T", T="float32", facts=PER_SAMPLE)
def resize_bilinear(
    x: Array, size: Array, *, align_corners: bool, half_pixel_centers: bool, kernels: Kernels
) -> Array:
    across, down = axes_of(x, size, align_corners, half_pixel_centers)
    return _interpolated(x, across, down, kernels, unchanged)


def _interpolated(x: Array, across: Axis, down: Axis, kernels: Kernels, finish: Finish) -> Array:
    def along(axis: Axis, x: Array) -> Array:
        (before, after, weight), x = axis.float_neighbours(), kernels.materialize(x)
        weight = weight.reshape(-1, 1)
        return axis.take(x, before) * (1 - weight) + axis.take(x, after) * weight

    # Whole rows at a time, since few channels would leave the vectors empty.
    (batch, height, _, depth), width = x.shape, across.new_size
    rows = finish(along(down, along(across, x).reshape(batch, height, width * depth)))
    return kernels.materialize(rows).reshape(batch, down.new_size, width, depth)


def _nearest_byte(real: Array) -> Array:
    return (real + 0.5).astype(np.uint8)


@op("RESIZE_BILINEAR", "T, static int32 -> T", T="uint8", raw=True, facts=PER_SAMPLE)
def resize_bilinear_unsigned(
    x: Array,
    size: Array,
    *,
    align_corners: bool,
    half_pixel_centers: bool,
    joins_weights: bool = False,
    conventions: Conventions,
    kernels: Kernels,
) -> Array:
    """In float32, whose rounding makes the order of the four terms matter.

    The optimized kernel multiplies each term's two weights first, and goes row by row.
    """
    across, down = axes_of(x, size, align_corners, half_pixel_centers)
    *columns, right = across.float_neighbours(conventions.multiply_add)
    *rows, lower = down.float_neighbours(conventions.multiply_add)
    if not is_traced(right, lower) and not any(np.any(256 * w % 1) for w in (right, lower)):
        # With such short weights nothing is rounded, so one axis may follow the other.
        return _interpolated(x.astype(np.float32), across, down, kernels, _nearest_byte)
    x, terms = kernels.materialize(x), []
    (batch, height, _, depth), lower = x.shape, lower[..., 0]
    for column, by_column in zip(columns, (1 - right, right), strict=True):
        widened = kernels.materialize(across.take(x, column).reshape(batch, height, -1))
        for row, by_row in zip(rows, (1 - lower, lower), strict=True):
            corner, along = down.take(widened, row).astype(np.float32), by_column.repeat(depth)
            if joins_weights:
                terms.append((corner, unfused(by_row * along)))
            else:
                terms.append((unfused(corner * by_row), along))
    first, second, *rest = terms[::2] + terms[1::2] if joins_weights else terms
    real = unfused(second[0] * second[1])
    for factors in (first, *rest):
        real = conventions.multiply_add(*factors, real)
    resized = kernels.materialize(_nearest_byte(real))
    return resized.reshape(batch, down.new_size, across.new_size, depth)


@op("RESIZE_BILINEAR", "T, static int32 -> T", T="int8 int16", raw=True, facts=PER_SAMPLE)
def resize_bilinear_signed(
    x: Array, size: Array, *, align_corners: bool, half_pixel_centers: bool, kernels: Kernels
) -> Array:
    def resized(values: Array) -> Array:
        for axis in axes_of(values, size, align_corners, half_pixel_centers):
            (before, after, weight), values = axis.fixed_neighbours(), kernels.materialize(values)
            first, second = (axis.take(values, i).astype(np.int32) for i in (before, after))
            values = first * (1024 - weight) + second * weight
        return values

    if x.dtype == np.int8:
        return shift_right(resized(x), 20).astype(x.dtype)
    # The sum needs 36 bits, so each byte is resized by itself.
    low = resized(x & 255)
    high = resized(x >> 8) + (low >> 8)
    is_tie_below_zero = (high < 0) & ((low & 255) == 0)
    return ((high + 2**11 - is_tie_below_zero.astype(np.int32)) >> 12).astype(x.dtype)
