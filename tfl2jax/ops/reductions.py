"""Reductions over some axes."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from numpy.lib.array_utils import normalize_axis_index

from tfl2jax.arrays import Array, extremes, namespace
from tfl2jax.ir import Tensor
from tfl2jax.kernels import Kernels
from tfl2jax.ops.facts import PER_SAMPLE
from tfl2jax.ops.registry import op
from tfl2jax.quant import Encoding, Output, Quantized, fixed_point, floats, rounding


def resolve_axes(axes: Array, rank: int) -> tuple[int, ...]:
    """TFLite allows negative and repeated axes, and any axis of a scalar."""
    listed = axes.ravel().tolist() if rank else ()
    return tuple(sorted({normalize_axis_index(axis, rank) for axis in listed}))


def _count(shape: Sequence[int], axes: Sequence[int]) -> int:
    return math.prod(shape[axis] for axis in axes)


def rescales(inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> str | None:
    if Encoding.of(inputs[0]).same_as(Encoding.of(outputs[0])):
        return None
    return "an output whose scale or zero point differs from its input's"


@op("SUM", "T, static index -> T", T="float integer", symbolic=True, method="sum", facts=PER_SAMPLE)
@op(
    "REDUCE_PROD",
    "T, static index -> T",
    T="float integer",
    symbolic=True,
    method="prod",
    facts=PER_SAMPLE,
)
def accumulate(x: Array, axes: Array, *, keep_dims: bool, method: str) -> Array:
    return getattr(x, method)(resolve_axes(axes, x.ndim), dtype=x.dtype, keepdims=keep_dims)


_ORDERED = "float integer"


@op(
    "REDUCE_MAX",
    "T, static index -> T",
    T=_ORDERED,
    raw=True,
    unless=rescales,
    method="max",
    facts=PER_SAMPLE,
)
@op(
    "REDUCE_MIN",
    "T, static index -> T",
    T=_ORDERED,
    raw=True,
    unless=rescales,
    method="min",
    facts=PER_SAMPLE,
)
def extremum(x: Array, axes: Array, *, keep_dims: bool, method: str) -> Array:
    """LiteRT starts from a finite value, but from the first one if it reduces every axis."""
    resolved = resolve_axes(axes, x.ndim)
    if not floats.is_float(x) or len(resolved) < x.ndim or x.size == 0:
        start = floats.finite_extremes(x.dtype)[method == "min"]
        return extremum_from(start, x, resolved, keep_dims, method)
    best = extremum_from(extremes(x.dtype)[method == "min"], x, resolved, keep_dims, method)
    first = x[(0,) * x.ndim]
    return namespace(x).where(first == first, best, first)


def extremum_from(start: Any, x: Array, axes: Sequence[int], keep_dims: bool, method: str) -> Array:
    """It passes over NaN."""
    return getattr(floats.without_nan(x, start), method)(axes, keepdims=keep_dims, initial=start)


@op("MEAN", "T, static index -> T", T="float integer", facts=PER_SAMPLE)
def mean(x: Array, axes: Array, *, keep_dims: bool) -> Array:
    resolved = resolve_axes(axes, x.ndim)
    count = _count(x.shape, resolved)
    if floats.is_float(x):
        return floats.quotient(x.sum(resolved, keepdims=keep_dims), jnp.asarray(count, x.dtype))
    with jax.enable_x64(True):
        total = jnp.sum(x.astype(np.int64), resolved, keepdims=keep_dims)
        return lax.div(total, np.int64(max(count, 1))).astype(x.dtype)


def total_of_codes(x: Quantized, axes: Sequence[int], keep_dims: bool, kernels: Kernels) -> Array:
    total = kernels.reduce(x.codes, axes, lax.add, np.int32(0))
    return jnp.expand_dims(total, axes) if keep_dims else total


def _total_of_steps(x: Quantized, axes: Sequence[int], keep_dims: bool, kernels: Kernels) -> Array:
    offset = jnp.asarray(_count(x.shape, axes), np.int32) * x.zero_point
    return total_of_codes(x, axes, keep_dims, kernels) - offset


@op("SUM", "T, static index -> T", T="q", facts=PER_SAMPLE)
def sum_quantized(
    x: Quantized, axes: Array, *, keep_dims: bool, kernels: Kernels, to: Output
) -> Array:
    return to.codes(
        _total_of_steps(x, resolve_axes(axes, len(x.shape)), keep_dims, kernels), x.scale
    )


@op("MEAN", "T, static index -> T", T="q", facts=PER_SAMPLE)
def mean_quantized(
    x: Quantized,
    axes: Array,
    *,
    keep_dims: bool,
    rescale: Callable[..., Array] = rounding.twice_by,
    kernels: Kernels,
    out: Encoding,
) -> Array:
    resolved = resolve_axes(axes, len(x.shape))
    count = max(_count(x.shape, resolved), 1)
    # The division goes into the multiplier, after as long a shift as keeps it in range.
    mantissa, exponent = map(int, fixed_point.split_multiplier(x.scale / out.scale))
    shift = min(count.bit_length() - 1, 32, 31 + exponent)
    multiplier = np.int32((mantissa << shift) // count), np.int32(exponent - shift)
    total = _total_of_steps(x, resolved, keep_dims, kernels)
    return out.codes(rescale(total, *multiplier))


@op("REDUCE_PROD", "T, static index -> T", T="q", facts=PER_SAMPLE)
def product_quantized(x: Quantized, axes: Array, *, keep_dims: bool, out: Encoding) -> Array:
    resolved = resolve_axes(axes, len(x.shape))
    count = _count(x.shape, resolved)
    if count == 0:
        ones = jnp.ones(x.shape, np.float32).prod(resolved, keepdims=keep_dims)
        return out.quantize(ones, saturate=True)
    factors = jnp.moveaxis(x.steps, resolved, range(len(resolved)))
    factors = factors.reshape(count, *factors.shape[len(resolved) :])
    # Each step takes its share of the output's scale, which keeps the product in 32 bits.
    root = out.scale ** (1 / count)

    def step(product: Array, factor: Array) -> tuple[Array, None]:
        with jax.enable_x64(True):
            wide = product.astype(np.int64) * factor.astype(np.int64)
            return rounding.by_15_bits(wide, x.scale, root), None

    product, _ = lax.scan(step, factors[0], factors[1:])
    codes = out.codes(rounding.by_15_bits(product, x.scale, root))
    return jnp.expand_dims(codes, resolved) if keep_dims else codes


@op("REDUCE_ANY", "bool, static index -> bool", method="any", facts=PER_SAMPLE)
@op("REDUCE_ALL", "bool, static index -> bool", method="all", facts=PER_SAMPLE)
def quantify(x: Array, axes: Array, *, keep_dims: bool, method: str) -> Array:
    return getattr(x, method)(resolve_axes(axes, x.ndim), keepdims=keep_dims)


@op("CUMSUM", "T, static int32 -> T", T="float integer")
def running_sum(x: Array, axis: Array, *, exclusive: bool, reverse: bool) -> Array:
    along = normalize_axis_index(axis.item(), x.ndim)
    if exclusive:
        pads = [(0, 0, 0)] * x.ndim
        pads[along] = (-1, 1, 0) if reverse else (1, -1, 0)
        x = lax.pad(x, x.dtype.type(0), pads)
    return lax.cumsum(x, along, reverse)
