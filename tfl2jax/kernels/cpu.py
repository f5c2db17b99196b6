"""Strategies that steer round XLA:CPU's slow paths. docs/performance.md has the measurements."""

import jax.numpy as jnp
import numpy as np
from jax import lax

from tfl2jax.arrays import Array, is_traced, namespace
from tfl2jax.kernels import portable
from tfl2jax.kernels.portable import Factor, Finish, Kernels, add_bias, fold_zero_point
from tfl2jax.kernels.windows import Window

_WIDE_ENOUGH = 32
"""With fewer output channels, products and loops leave most of a vector register idle."""

_DEEP_ENOUGH = 16
"""With fewer input channels, patches and a matrix product beat XLA's convolution."""


class CpuKernels(Kernels):
    def materialize(self, x: Array) -> Array:
        """A computation that is fused into a pad, a slice or a loop's output loses its vectors."""
        return lax.optimization_barrier(x) if is_traced(x) else x

    def convolve(
        self, x: Factor, w: Factor, bias: Array | None, window: Window, finish: Finish
    ) -> Array:
        shape, outputs = x.values.shape, w.values.shape[0]
        if not _is_plain_image(x.values) or w.values.shape[-1] != shape[-1]:
            return super().convolve(x, w, bias, window, finish)
        x, w = x.signed(), portable.outputs_last(w.signed())
        height, width = window.positions(x.values)
        fold = _fold_for(window, shape[-1], outputs, width)
        sums = self._convolve_folded(x, w, window, fold)
        result = finish(add_bias(sums, fold_zero_point(x, w, bias)))
        if fold == 1:
            return result
        return self.materialize(result).reshape(
            shape[0], height, -(-width // fold) * fold, outputs
        )[:, :, :width]

    def _convolve_folded(self, x: Factor, w: Factor, window: Window, fold: int) -> Array:
        """Computes `fold` neighbouring pixels at a time, as that many times the channels."""
        batch, _, columns, depth = x.values.shape
        (height, width), (rows, (left, _)) = window.positions(x.values), window.pads(x.values)
        steps, stride = -(-width // fold), window.strides[1] * fold
        w = _fold_filter(w, fold, window.strides[1])
        window = Window(w.values.shape[:2], (window.strides[0], stride), window.dilations)
        span = window.spans[1]
        if (
            window.size[0] == 1
            and span <= stride
            or depth < _DEEP_ENOUGH
            and span == window.size[1]
        ):
            blocks = steps + (span - 1) // stride
            padded = self._padded(x, (rows, (left, blocks * stride - columns - left)))
            padded = padded.reshape(*padded.shape[:2], blocks, stride * depth)
            pieces = [
                row[:, :, block : block + steps, : min(span - start, stride) * depth]
                for row in window.along(padded, 0, height)
                for block, start in enumerate(range(0, span, stride))
            ]
            flat = Factor(w.values.reshape(-1, w.values.shape[-1]), w.zero_point)
            return self._product(jnp.concatenate(pieces, axis=-1), flat)
        pads = (rows, (left, (steps - 1) * stride + span - columns - left))
        if np.any(x.zero_point):
            values, pads = self._padded(x, pads), ((0, 0), (0, 0))
        else:
            values = self.materialize(x.values)
        return self._product(values, w, lambda x, w: portable.slide(x, w, window, pads))


def _is_plain_image(x: Array) -> bool:
    """Whether the strategy can be chosen from the sizes, which an export may leave symbolic."""
    return x.ndim == 4 and all(isinstance(size, int) for size in x.shape[1:])


def _fold_for(window: Window, depth: int, outputs: int, width: int) -> int:
    if window.dilations[1] > 1:
        return 1
    if window.size == (1, 1):
        return 2 if depth <= 24 and outputs <= 48 and width % 2 == 0 else 1
    wanted = _WIDE_ENOUGH if depth >= _DEEP_ENOUGH else 2 * _WIDE_ENOUGH
    fold = 1
    while fold * outputs < wanted and fold < (8 if depth >= _DEEP_ENOUGH else 4) and fold < width:
        fold *= 2
    return fold


def _fold_filter(w: Factor, fold: int, stride: int) -> Factor:
    """Sets `fold` copies of a filter side by side, each shifted one stride further."""
    if fold == 1:
        return w
    xp, (rows, _, depth, outputs) = namespace(w.values), w.values.shape

    def nothing(steps: int) -> Array:
        zero = np.asarray(w.zero_point, w.values.dtype)
        return np.broadcast_to(zero, (rows, steps * stride, depth, outputs))

    copies = [
        xp.concatenate([nothing(step), w.values, nothing(fold - 1 - step)], axis=1)
        for step in range(fold)
    ]
    return Factor(xp.concatenate(copies, axis=-1), w.zero_point)
