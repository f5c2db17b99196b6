"""Ops that find the largest values. Among equal ones, the first wins."""

import jax.numpy as jnp
import numpy as np
from jax import lax
from numpy.lib.array_utils import normalize_axis_index

from tfl2jax.arrays import Array
from tfl2jax.ops.registry import op
from tfl2jax.quant import Encoding

_ORDERED = "float integer bool"


def first_largest(x: Array, axis: int, *, largest: bool = True) -> Array:
    """Two plain reductions, which XLA:CPU vectorizes; its own `argmax` it does not."""
    is_best = x == (x.max if largest else x.min)(axis, keepdims=True)
    index = lax.broadcasted_iota(np.int32, x.shape, axis)
    return jnp.where(is_best | (x != x), index, x.shape[axis] - 1).min(axis)


@op(
    "ARG_MAX", "T, static index -> index", T=_ORDERED, raw=True, ignores="output_type", largest=True
)
@op(
    "ARG_MIN",
    "T, static index -> index",
    T=_ORDERED,
    raw=True,
    ignores="output_type",
    largest=False,
)
def position_of_extremum(x: Array, axis: Array, *, largest: bool, out: Encoding) -> Array:
    along = normalize_axis_index(axis.item(), x.ndim)
    return first_largest(x, along, largest=largest).astype(out.dtype)


@op("TOPK_V2", "T, static int16|int32 -> T, int16|int32", T="float integer", raw=True)
def top_k(x: Array, k: Array, *, outs: list[Encoding]) -> tuple[Array, Array]:
    values, indices = lax.top_k(x, k.item())
    return values, indices.astype(outs[1].dtype)


@op("BUCKETIZE", "float|index -> int32")
def bucketize(x: Array, *, boundaries: tuple[float, ...] | None) -> Array:
    values = x if x.dtype == np.float64 else x.astype(np.float32)
    edges = np.asarray(boundaries or (), values.dtype)
    return (~(values[..., None] < edges)).sum(axis=-1, dtype=np.int32)
