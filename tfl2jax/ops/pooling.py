"""Pooling. On quantized tensors it works on the bare codes, and ignores the output's scale."""

import math

import jax.numpy as jnp
import numpy as np
from jax import lax

from tfl2jax.arrays import Array, extremes
from tfl2jax.kernels import Kernels, Window
from tfl2jax.ops.facts import PER_SAMPLE
from tfl2jax.ops.registry import op
from tfl2jax.ops.schemes import may_be_empty
from tfl2jax.quant import Output, floats
from tfl2jax.quant.rounding import uniform


def _cells_inside(x: Array, window: Window) -> Array:
    """How many of each window's cells are not padding, shaped to divide the pooled sums."""
    if window.padding == "VALID":
        return np.int32(math.prod(window.size))
    counts, xp = [], np if all(isinstance(size, int) for size in x.shape[1:]) else jnp
    axes = x.shape[1:-1], window.positions(x), window.pads(x), window.size, window.strides
    for size, positions, (before, _), cells, stride in zip(*axes, strict=True):
        start = xp.arange(positions, dtype=np.int32) * stride - before
        counts.append(xp.minimum(start + cells, size) - xp.maximum(start, 0))
    inside = xp.outer(*counts)[..., None]
    return uniform(inside) if xp is np else inside


def _per_cell(sums: Array, x: Array, window: Window) -> Array:
    return floats.quotient(sums, _cells_inside(x, window).astype(np.float32))


@op("AVERAGE_POOL_2D", "float32 -> float32", facts=PER_SAMPLE)
@may_be_empty
def average_pool(x: Array, *, window: Window, kernels: Kernels, to: Output) -> Array:
    sums = kernels.pool(x, window, lax.add, np.float32(0))
    return to.saturate(_per_cell(sums, x, window))


@op("AVERAGE_POOL_2D", "T -> T", T="int8 uint8 int16", raw=True, facts=PER_SAMPLE)
@may_be_empty
def average_pool_of_codes(x: Array, *, window: Window, kernels: Kernels, to: Output) -> Array:
    sums, cells = kernels.pool(x, window, lax.add, np.int32(0)), _cells_inside(x, window)
    means = jnp.sign(sums) * ((abs(sums) + cells // 2) // cells)
    return to.clamp(means.astype(to.encoding.dtype))


@op("MAX_POOL_2D", "T -> T", T="float int8 uint8 int16", raw=True, facts=PER_SAMPLE)
@may_be_empty
def max_pool(x: Array, *, window: Window, kernels: Kernels, to: Output) -> Array:
    lowest = extremes(x.dtype)[0]
    largest = kernels.pool(floats.without_nan(x, lowest), window, lax.max, lowest)
    return to.saturate(largest) if floats.is_float(x) else to.clamp(largest)


@op("L2_POOL_2D", "float32 -> float32", facts=PER_SAMPLE)
@may_be_empty
def l2_pool(x: Array, *, window: Window, kernels: Kernels, to: Output) -> Array:
    squares = kernels.pool(x * x, window, lax.add, np.float32(0))
    return to.saturate(jnp.sqrt(_per_cell(squares, x, window)))
