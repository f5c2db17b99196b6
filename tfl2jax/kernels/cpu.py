"""Strategies that steer round XLA:CPU's slow paths. docs/architecture.md lists them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from tfl2jax.arrays import Array, is_traced, namespace
from tfl2jax.kernels import portable, windows
from tfl2jax.kernels.portable import Factor, Finish, Kernels, add_bias, fold_zero_point, total
from tfl2jax.kernels.windows import Window

_DEEP_ENOUGH = 16
"""With fewer input channels, patches and a matrix product beat XLA's convolution."""

_FEWEST_INT8_OUTPUTS = 32
"""With fewer output channels, XLA's int8 convolution is ten times slower."""

_BYTES_PER_STEP = 4
"""An int8 product takes this many terms at a time, and is slow on what is left over."""

_FEW_POSITIONS = 49
"""On so small a picture, XLA's convolution reads the whole filter for a handful of pixels."""

_LARGE_MATRIX_BYTES = 2**22
"""Such weights keep the file's own layout, since turning them round takes time and a copy."""

_WIDE_WINDOW = 8
"""The float patches of a wider one take longer to store than to multiply."""

_TINY_PRODUCT = 2**17
"""Up to so many terms, plain int32 code is done before XLA's int8 library has started."""


class Strategy(NamedTuple):
    fold: int
    """How many neighbouring pixels to compute at a time, as that many times the channels."""
    by_patches: bool
    """Whether to gather patches for a matrix product, instead of using XLA's convolution."""


@dataclass(frozen=True)
class CpuKernels(Kernels):
    lanes: int = 8
    """How many 32-bit values a vector register holds."""

    def materialize(self, x: Array) -> Array:
        """A computation that is fused into a pad, a slice or a loop's output loses its vectors."""
        return lax.optimization_barrier(x) if is_traced(x) else x

    def dot(self, x: Array, w: Array) -> Array:
        rows = math.prod(x.shape[:-1])
        is_tiny = (
            self.sees_all_axes and rows == 1 and isinstance(w.size, int) and w.size <= _TINY_PRODUCT
        )
        if x.dtype == np.int8 and is_tiny:
            return super().dot(x.astype(np.int32), w.astype(np.int32))
        if not is_traced(w) and w.nbytes >= _LARGE_MATRIX_BYTES:
            return self._contract(lax.dot_general, x, w.T, (((x.ndim - 1,), (1,)), ((), ())))
        return super().dot(x, w)

    def padded(self, x: Factor, pads: windows.Pads) -> Array:
        """Whatever computes `x` writes straight into the padded array, which saves a pass."""
        values, amounts = x.values, [amount for pair in pads for amount in pair]
        if not (is_traced(values) and _is_plain_image(values) and any(amounts)):
            return super().padded(x, pads)
        if values.shape[-1] >= _DEEP_ENOUGH and not is_traced(x.zero_point):
            return self.materialize(windows.pad(values, pads, x.zero_point))
        # XLA's pad tests every pixel, which short pixels cannot afford. The barrier keeps it from
        # turning this update into one.
        (top, bottom), (left, right) = np.maximum(pads, 0).tolist()
        values = windows.pad(values, tuple(np.minimum(pads, 0).tolist()), x.zero_point)
        batch, height, width, depth = values.shape
        shape = batch, top + height + bottom, left + width + right, depth
        row = lax.optimization_barrier(jnp.full(shape[2:], x.zero_point, values.dtype))
        blank = jnp.broadcast_to(row, shape)
        return self.materialize(
            lax.dynamic_update_slice(blank, values, list(np.int32([0, top, left, 0])))
        )

    def _weighted_sum(self, taps: Sequence[Array], w: Factor) -> Array:
        """Twice as many int16 products fit a vector, and two of them still fit int16."""
        if w.is_float or w.is_offset or is_traced(w.values) or w.values.min() == -128:
            return super()._weighted_sum(taps, w)
        if not taps[0].dtype == w.values.dtype == np.int8:
            return super()._weighted_sum(taps, w)
        products = [
            tap.astype(np.int16) * row
            for tap, row in zip(taps, w.values.astype(np.int16), strict=True)
        ]
        pairs = (total(products[at : at + 2]) for at in range(0, len(products), 2))
        return total(pair.astype(np.int32) for pair in pairs)

    def depthwise(
        self, x: Factor, w: Factor, bias: Array | None, window: Window, finish: Finish
    ) -> Array:
        if x.values.shape[-1] > 1:
            return super().depthwise(x, w, bias, window, finish)
        ordinary = Factor(w.values.swapaxes(0, -1), w.zero_point)
        return self.convolve(x, ordinary, bias, window, finish)

    def convolve(
        self, x: Factor, w: Factor, bias: Array | None, window: Window, finish: Finish
    ) -> Array:
        shape, outputs = x.values.shape, w.values.shape[0]
        if not _is_plain_image(x.values) or w.values.shape[-1] != shape[-1]:
            return super().convolve(x, w, bias, window, finish)
        x, w = x.signed(), portable.outputs_last(w.signed())
        height, width = window.positions(x.values)
        fold, by_patches = self.strategy(window, shape[-1], outputs, (height, width), x.is_float)
        compute = self._by_patches if by_patches else self._by_sliding
        sums = compute(x, _fold_filter(w, fold, window.strides[1]), window, fold)
        result = finish(add_bias(sums, fold_zero_point(x, w, bias)))
        if fold == 1:
            return result
        unfolded = shape[0], height, sums.shape[2] * fold, outputs
        return self.materialize(result).reshape(unfolded)[:, :, :width]

    def strategy(
        self, window: Window, depth: int, outputs: int, positions: Sequence[int], is_float: bool
    ) -> Strategy:
        height, width = positions
        if window.dilations[1] > 1:
            return Strategy(1, by_patches=False)
        if height * width <= _FEW_POSITIONS:
            return Strategy(1, by_patches=True)
        if window.size == (1, 1):
            # Folding multiplies by zeros, which only pays where products are very cheap.
            is_small = depth <= 24 and outputs <= self.lanes and width % 2 == 0 and not is_float
            return Strategy(2 if is_small else 1, by_patches=True)
        by_patches = depth < _DEEP_ENOUGH and not (
            is_float and (outputs >= 64 or window.size[1] > _WIDE_WINDOW)
        )
        if by_patches:
            wanted, most = (2 if is_float else 3) * self.lanes, 4
        else:
            wanted, most = 2 * self.lanes if is_float else _FEWEST_INT8_OUTPUTS, 8
        fold = 1
        while fold * outputs < wanted and fold < min(most, width):
            fold *= 2
        return Strategy(fold, by_patches)

    def _by_patches(self, x: Factor, w: Factor, window: Window, fold: int) -> Array:
        """Views each row as blocks of one stride, so that a patch is a few long runs of bytes."""
        (height, width), (rows, (left, _)) = window.positions(x.values), window.pads(x.values)
        (_, span, depth, outputs), columns = w.values.shape, x.values.shape[2]
        steps, stride = -(-width // fold), window.strides[1] * fold
        run, block = span * depth, stride * depth
        if not x.is_float and window.size != (1, 1):
            run += -run % _BYTES_PER_STEP
        blocks = steps + (run - 1) // block
        padded = self.padded(x, (rows, (left, blocks * stride - columns - left)))
        padded = padded.reshape(*padded.shape[:2], blocks, block)
        pieces = [
            row[:, :, index : index + steps, : min(run - start, block)]
            for row in window.along(padded, 0, height)
            for index, start in enumerate(range(0, run, block))
        ]
        runs = Factor(w.values.reshape(-1, span * depth, outputs), w.zero_point)
        filters = _extended(runs, 0, run - span * depth).reshape(-1, outputs)
        return self._product(jnp.concatenate(pieces, axis=-1), Factor(filters, w.zero_point))

    def _by_sliding(self, x: Factor, w: Factor, window: Window, fold: int) -> Array:
        (_, width), (rows, (left, _)) = window.positions(x.values), window.pads(x.values)
        strides = window.strides[0], window.strides[1] * fold
        folded = Window(w.values.shape[:2], strides, window.dilations)
        needed = (-(-width // fold) - 1) * strides[1] + folded.spans[1]
        pads = rows, (left, needed - x.values.shape[2] - left)
        if x.is_offset:
            values, pads = self.padded(x, pads), ((0, 0), (0, 0))
        else:
            values = self.materialize(x.values)
        return portable.with_column_of_ones(lambda w: self.slide(values, w, folded, pads), w)


def _is_plain_image(x: Array) -> bool:
    """Whether the strategy can be chosen from the sizes, which an export may leave symbolic."""
    return x.ndim == 4 and all(isinstance(size, int) for size in x.shape[1:])


def _fold_filter(w: Factor, fold: int, stride: int) -> Factor:
    """Sets `fold` copies of a filter side by side, each shifted one stride further."""
    if fold == 1:
        return w
    copies = [_extended(w, step * stride, (fold - 1 - step) * stride) for step in range(fold)]
    zero_point = np.tile(w.zero_point, fold) if np.ndim(w.zero_point) else w.zero_point
    return Factor(namespace(w.values).concatenate(copies, axis=-1), zero_point)


def _extended(w: Factor, before: int, after: int) -> Array:
    """A filter's values, with weights of zero on both ends of axis 1."""
    if before == after == 0:
        return w.values
    rows, _, *rest = w.values.shape
    zero = np.asarray(w.zero_point, w.values.dtype)
    front, back = (np.broadcast_to(zero, (rows, count, *rest)) for count in (before, after))
    return namespace(w.values).concatenate([front, w.values, back], axis=1)
