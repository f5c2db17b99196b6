"""Gathers and scatters.

An index out of range is a fault. Where faults cannot be raised, a gather gives NaN or the zero
point for it, and a scatter drops it.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from numpy.lib.array_utils import normalize_axis_index

from tfl2jax.arrays import Array, Namespace, is_text, is_traced, namespace
from tfl2jax.errors import InputError
from tfl2jax.ops.facts import Batching, Facts
from tfl2jax.ops.registry import Require, moves, op
from tfl2jax.ops.shapes import sizes_of
from tfl2jax.quant import Blocks, Encoding, Quantized, floats

_INDEX = "int16|index"


def _checked(indices: Array, sizes: Sequence[int], require: Require) -> tuple[Array, Array]:
    """Flat int32 indices for coordinates along the last axis, and which of them are in range."""
    xp = namespace(indices, *sizes)
    flat: Array = np.int32(0)
    inside: Array = np.True_ if sizes else np.ones(indices.shape[:-1], bool)
    for axis, size in enumerate(sizes):
        index = indices[..., axis]
        index = index.astype(np.int32) if index.dtype.itemsize < 4 else index
        inside = inside & (index >= 0) & (index < size)
        flat = flat * size + index.astype(np.int32)
    require(inside, f"an index out of range for the sizes {list(sizes)}")
    return xp.where(inside, flat, np.int32(0)), inside


def _take(x: Array, flat: Array, inside: Array, axis: int, out: Encoding) -> Array:
    xp = namespace(x, flat)
    taken = np.take(x, flat, axis) if xp is np else jnp.take(x, flat, axis, mode="clip")
    if not is_traced(inside):
        return taken
    fill = np.nan if jnp.issubdtype(taken.dtype, jnp.inexact) else np.max(out.zero_point)
    inside = inside.reshape(inside.shape + (1,) * (x.ndim - axis - 1))
    return jnp.where(inside, taken, np.asarray(fill, taken.dtype))


def _reads_a_table(batch: Batching) -> bool:
    return batch.node.inputs[0] not in batch.batched and not batch.node.options["batch_dims"]


@moves("GATHER", f"T, {_INDEX} -> T", strings=True, facts=Facts(_reads_a_table))
def gather(
    x: Array, indices: Array, *, axis: int, batch_dims: int, out: Encoding, require: Require
) -> Array:
    axis = normalize_axis_index(axis, x.ndim)
    batch_dims += indices.ndim if batch_dims < 0 else 0

    def take(x: Array, flat: Array, inside: Array) -> Array:
        return _take(x, flat, inside, axis - batch_dims, out)

    def on_host(inner: Callable[..., Array]) -> Callable[..., Array]:
        return lambda *stacks: np.array(list(map(inner, *stacks)), object)

    for _ in range(batch_dims):
        take = (on_host if is_text(x) else jax.vmap)(take)
    return take(x, *_checked(indices[..., None], [x.shape[axis]], require))


@moves("GATHER_ND", f"T, {_INDEX} -> T", strings=True)
def gather_points(x: Array, indices: Array, *, out: Encoding, require: Require) -> Array:
    depth = indices.shape[-1]
    if depth > x.ndim:
        raise InputError("its indices have more coordinates than its operand has axes")
    rows = x.reshape(math.prod(x.shape[:depth]), *x.shape[depth:])
    return _take(rows, *_checked(indices, x.shape[:depth], require), 0, out)


@moves("EMBEDDING_LOOKUP", "int32, T -> T")
def look_up_rows(ids: Array, table: Array, *, out: Encoding, require: Require) -> Array:
    return gather(table, ids, axis=0, batch_dims=0, out=out, require=require)


@op(
    "EMBEDDING_LOOKUP",
    "int32, float16 -> float32",
    ignores="unpacks",
    when=lambda _, node: "unpacks" in node.options,
)
def look_up_half_rows(ids: Array, table: Array, *, out: Encoding, require: Require) -> Array:
    return look_up_rows(ids, table, out=out, require=require).astype(out.dtype)


@op("EMBEDDING_LOOKUP", "int32, qint8|quint8|qint4|qint2@0 -> float32|float16", ignores="unpacks")
@op("EMBEDDING_LOOKUP", "int32, bint8|bint4|bint2|buint4 -> float32|float16")
def look_up_real_rows(
    ids: Array, table: Quantized | Blocks, *, out: Encoding, require: Require
) -> Array:
    """Dequantizes only the rows that are taken."""
    flat, inside = _checked(ids[..., None], table.shape[:1], require)

    def rows(values: Array) -> Array:
        return namespace(values, flat).take(values, flat, axis=0, mode="clip")

    if isinstance(table, Quantized):
        each = len(table.codes), *[1] * (table.codes.ndim - 1)
        scales, offsets = (np.resize(np.float32(v), each) for v in (table.scale, table.zero_point))
        real = (rows(table.codes).astype(np.float32) - rows(offsets)) * rows(scales)
    else:
        zero_points = None if table.zero_points is None else rows(table.zero_points)
        real = replace(
            table, codes=rows(table.codes), scales=rows(table.scales), zero_points=zero_points
        ).real
    inside = inside.reshape(ids.shape + (1,) * (len(table.shape) - 1))
    return namespace(real).where(inside, real, np.float32(np.nan)).astype(out.dtype)


@moves("HASHTABLE_LOOKUP", "int32, int32, T -> T, uint8", symbolic=False)
def look_up_keys(wanted: Array, keys: Array, values: Array) -> tuple[Array, Array]:
    places = jnp.searchsorted(keys, wanted).clip(0, len(keys) - 1)
    hits = jnp.asarray(keys)[places] == wanted
    mask = hits.reshape(-1, *[1] * (values.ndim - 1))
    return jnp.where(mask, jnp.asarray(values)[places], values.dtype.type(0)), hits.astype(np.uint8)


@moves("ONE_HOT", "index, static int32, T, T -> T", symbolic=False)
def one_hot(
    indices: Array, depth: Array, on: Array, off: Array, *, axis: int, xp: Namespace
) -> Array:
    is_hot = indices[..., None] == np.arange(depth.item(), dtype=indices.dtype)
    return xp.moveaxis(xp.where(is_hot, on.reshape(()), off.reshape(())), -1, axis)


def scatter(base: Array, indices: Array, updates: Array, how: str, require: Require) -> Array:
    depth = indices.shape[-1]
    flat, inside = _checked(indices, base.shape[:depth], require)
    rows = jnp.reshape(base, (math.prod(base.shape[:depth]), *base.shape[depth:]))
    places = rows.at[jnp.where(inside, flat, rows.shape[0])]
    return getattr(places, how)(updates, mode="drop").reshape(base.shape)


@moves("SCATTER_ND", "index, T, static index -> T", symbolic=False)
def scatter_points(
    indices: Array, updates: Array, shape: Array, *, out: Encoding, require: Require
) -> Array:
    """Codes add up as distances from the output's zero point, and wrap round."""
    zero = np.asarray(out.zero_point, updates.dtype)
    how, terms = ("max", updates) if updates.dtype == bool else ("add", updates - zero)
    return scatter(jnp.full(sizes_of(shape), zero), indices, terms, how, require)


@moves(
    "SPARSE_TO_DENSE", "index, static index, T, T -> T", symbolic=False, ignores="validate_indices"
)
def sparse_to_dense(
    indices: Array, shape: Array, values: Array, default: Array, *, require: Require
) -> Array:
    points = indices if indices.ndim == 2 else indices.reshape(-1, 1)
    return scatter(jnp.full(sizes_of(shape), default.reshape(())), points, values, "set", require)


_SEGMENTED = "T, int32, static int32 -> T"


@op("UNSORTED_SEGMENT_SUM", _SEGMENTED, T="float32 int32", how="add")
@op("UNSORTED_SEGMENT_PROD", _SEGMENTED, T="float32 int32", how="multiply")
@op("UNSORTED_SEGMENT_MAX", _SEGMENTED, T="float32 int32", how="max")
@op("UNSORTED_SEGMENT_MIN", _SEGMENTED, T="float32 int32", how="min")
def reduce_segments(x: Array, ids: Array, count: Array, *, how: str, require: Require) -> Array:
    """A negative id belongs to no segment."""
    segments, (lowest, highest) = count.item(), floats.finite_extremes(x.dtype)
    require(ids < segments, f"an index out of range for {segments} segments")
    start = {"add": 0, "multiply": 1, "max": lowest, "min": highest}[how]
    if how in ("max", "min"):
        x = floats.without_nan(x, start)
    base = jnp.full((segments, *x.shape[ids.ndim :]), start, x.dtype)
    return getattr(base.at[jnp.where(ids < 0, segments, ids)], how)(x, mode="drop")


@moves("STABLEHLO_GATHER", "T, index -> T", symbolic=False, ignores="indices_are_sorted")
def gather_slices(
    x: Array,
    indices: Array,
    *,
    offset_dims: tuple[int, ...] | None,
    collapsed_slice_dims: tuple[int, ...] | None,
    start_index_map: tuple[int, ...] | None,
    index_vector_dim: int,
    slice_sizes: tuple[int, ...] | None,
) -> Array:
    """A slice that would not fit is moved until it does."""
    axes = (axes or () for axes in (offset_dims, collapsed_slice_dims, start_index_map))
    vectors = index_vectors(indices, index_vector_dim)
    return lax.gather(x, vectors, lax.GatherDimensionNumbers(*axes), slice_sizes or (), mode="clip")


def index_vectors(indices: Array, axis: int) -> Array:
    """StableHLO's indices as JAX takes them: in int32, with their coordinates last."""
    narrow = indices.clip(-(2**31), 2**31 - 1).astype(np.int32)
    return narrow[..., None] if axis == indices.ndim else jnp.moveaxis(narrow, axis, -1)
