"""Ops whose result's shape depends on their operands' values."""

import jax
import jax.numpy as jnp
import numpy as np

from tfl2jax.arrays import Array
from tfl2jax.ops.indexing import look_up_rows, scatter
from tfl2jax.ops.registry import Require, op
from tfl2jax.ops.shapes import sizes_of
from tfl2jax.quant import Encoding


@op("WHERE", "data any -> index", raw=True)
def nonzero(x: Array, *, out: Encoding) -> Array:
    return np.argwhere(x).astype(out.dtype)


@op("UNIQUE", "data T -> T, index", T="float integer", raw=True, ignores="idx_out_type")
def unique(x: Array, *, outs: list[Encoding]) -> tuple[Array, Array]:
    """In the order of first appearance."""
    _, firsts, places = np.unique(x, return_index=True, return_inverse=True, equal_nan=False)
    return x[np.sort(firsts)], firsts.argsort().argsort()[places].astype(outs[1].dtype)


@op("SEGMENT_SUM", "T, static int32 -> T", T="float32 int32")
def sum_segments(x: Array, ids: Array, *, require: Require) -> Array:
    require(ids >= 0, "an index out of range")
    return jax.ops.segment_sum(x, ids, int(ids.max(initial=-1)) + 1)


@op(
    "EMBEDDING_LOOKUP_SPARSE",
    "int32, int32, static int32, T, T -> T",
    T="float32",
    only={"combiner": ["SUM", "MEAN", "SQRTN"]},
)
def combine_rows(
    ids: Array,
    places: Array,
    shape: Array,
    weights: Array,
    table: Array,
    *,
    combiner: str,
    out: Encoding,
    require: Require,
) -> Array:
    buckets = sizes_of(shape)[:-1]

    def totals(values: Array) -> Array:
        base = jnp.zeros((*buckets, *values.shape[1:]), np.float32)
        return scatter(base, places[:, :-1], values, "add", require)

    weights = weights.reshape(-1, *[1] * (table.ndim - 1))
    sums = totals(weights * look_up_rows(ids, table, out=out, require=require))
    if combiner == "SUM":
        return sums
    norms = totals(weights) if combiner == "MEAN" else jnp.sqrt(totals(weights * weights))
    return jnp.where(totals(jnp.ones_like(weights)) > 0, sums / norms, 0)
