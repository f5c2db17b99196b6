"""Ops that find the largest values. Among equal ones, the first wins. NaN loses to any number."""

import jax.numpy as jnp
import numpy as np
from jax import lax
from numpy.lib.array_utils import normalize_axis_index

from tfl2jax.arrays import Array
from tfl2jax.ops.facts import PER_SAMPLE
from tfl2jax.ops.registry import op
from tfl2jax.quant import Encoding, floats

_ORDERED = "float integer bool"


def first_largest(x: Array, axis: int, *, largest: bool = True) -> Array:
    """Two plain reductions, which XLA:CPU vectorizes; its own `argmax` it does not."""
    numbers = floats.without_nan(x, -np.inf if largest else np.inf)
    is_best = x == (numbers.max if largest else numbers.min)(axis, keepdims=True)
    size = x.shape[axis]
    first = jnp.where(is_best, lax.broadcasted_iota(np.int32, x.shape, axis), size).min(axis)
    return jnp.where(first == size, 0, first)


def ranked(x: Array, count: int) -> tuple[Array, Array]:
    """The largest values of the last axis in order, and their indices."""
    if not floats.is_float(x):
        values, indices = lax.top_k(x, count)
        return values, indices
    # XLA goes by the bits: -0 is below 0, and a NaN is at the end that its sign points to.
    keys = floats.without_nan(jnp.where(x == 0, 0, x), np.copysign(np.nan, -1))
    _, indices = lax.top_k(keys, count)
    return jnp.take_along_axis(jnp.asarray(x), indices, -1, mode="promise_in_bounds"), indices


@op(
    "ARG_MAX",
    "T, static index -> index",
    T=_ORDERED,
    raw=True,
    ignores="output_type",
    largest=True,
    facts=PER_SAMPLE,
)
@op(
    "ARG_MIN",
    "T, static index -> index",
    T=_ORDERED,
    raw=True,
    ignores="output_type",
    largest=False,
    facts=PER_SAMPLE,
)
def position_of_extremum(x: Array, axis: Array, *, largest: bool, out: Encoding) -> Array:
    along = normalize_axis_index(axis.item(), x.ndim)
    if x.dtype == np.float32 and all(size == 1 for size in x.shape[along + 1 :]):
        x = _without_lost_lanes(x, along)
    return first_largest(x, along, largest=largest).astype(out.dtype)


def _without_lost_lanes(x: Array, axis: int) -> Array:
    """LiteRT searches a row in four lanes, and merges them in pairs.

    On x86 a lane of nothing but NaN then wins over those to its right.
    """
    size = x.shape[axis]
    if not isinstance(size, int) or size < 4:
        return x
    place = np.arange(size).reshape(size, *[1] * (x.ndim - 1 - axis))
    lane = np.where(place < size - size % 4, place % 4, -1)
    first, third = (
        jnp.isnan(lax.slice_in_dim(x, start, size - size % 4, 4, axis)).all(axis, keepdims=True)
        for start in (0, 2)
    )
    return jnp.where((first & (lane >= 0)) | (third & (lane == 3)), np.nan, x)


@op("TOPK_V2", "T, static int16|int32 -> T, int16|int32", T="float integer", raw=True)
def top_k(x: Array, k: Array, *, outs: list[Encoding]) -> tuple[Array, Array]:
    values, indices = ranked(x, k.item())
    return values, indices.astype(outs[1].dtype)


@op("BUCKETIZE", "float|index -> int32")
def bucketize(x: Array, *, boundaries: tuple[float, ...] | None) -> Array:
    values = x if x.dtype == np.float64 else x.astype(np.float32)
    edges = np.asarray(boundaries or (), values.dtype)
    return (~(values[..., None] < edges)).sum(axis=-1, dtype=np.int32)
