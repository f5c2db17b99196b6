"""Ops that read shapes, make tensors of a shape, or only change a shape."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from tfl2jax import limits
from tfl2jax.arrays import Array, Namespace, is_symbolic
from tfl2jax.errors import InputError
from tfl2jax.ops.facts import RESHAPES
from tfl2jax.ops.registry import moves, op
from tfl2jax.quant import Encoding


def sizes_of(shape: Array) -> list[int]:
    sizes: list[int] = shape.ravel().tolist()
    if any(isinstance(size, int) and size < 0 for size in sizes):
        raise InputError(f"the sizes {sizes} must not be negative")
    return sizes


@op("SHAPE", "shape any|string -> index", raw=True, ignores="out_type")
def shape_of(x: Array, *, out: Encoding) -> Array:
    return np.array(x.shape, object if any(map(jax.export.is_symbolic_dim, x.shape)) else out.dtype)


@op("RANK", "shape any|string -> int32", raw=True)
def rank_of(x: Array) -> Array:
    return np.array(x.ndim, np.int32)


@op("BROADCAST_ARGS", "static T, static T -> T", T="index")
def broadcast_shapes(a: Array, b: Array, *, out: Encoding) -> Array:
    shape = jnp.broadcast_shapes(sizes_of(a), sizes_of(b))
    return np.array(shape, object if is_symbolic(a, b) else out.dtype)


@moves("ZEROS_LIKE", "T -> T", symbolic=False)
def zeros_like(x: Array, *, out: Encoding, xp: Namespace) -> Array:
    return xp.full(x.shape, out.zero_point, x.dtype)


@moves("FILL", "static index, T -> T", strings=True)
def fill(shape: Array, value: Array, *, xp: Namespace) -> Array:
    return xp.broadcast_to(value.reshape(()), sizes_of(shape))


@op("RANGE", "static T, static T, static T -> T", T="float32 index")
def count_up(start: Array, limit: Array, delta: Array, *, out: Encoding) -> Array:
    if is_symbolic(start, limit, delta):
        return jnp.arange(start.item(), limit.item(), delta.item(), out.dtype)
    if delta == 0 or np.sign(limit - start) == -np.sign(delta):
        raise InputError(f"steps of {delta} do not lead from {start} to {limit}")
    limits.check_result([count := int(np.ceil(abs((limit - start) / delta)).item())], out.dtype)
    # Floats are added up one by one, so their rounding errors grow.
    steps = np.full(count, delta, out.dtype)
    steps[:1] = start
    return steps.cumsum(dtype=out.dtype)


@moves("RESHAPE", "T, static index? -> T", strings=True, facts=RESHAPES)
def reshape(
    x: Array, shape: Array | None, *, new_shape: Sequence[int] | None, xp: Namespace
) -> Array:
    if shape is not None and shape.ndim == 1:
        return xp.reshape(x, _stretched(x, shape.tolist()))
    # Old converters spell a scalar's shape as [0].
    return x.reshape(() if not new_shape or new_shape == (0,) else _stretched(x, new_shape))


def _stretched(x: Array, sizes: Sequence[int]) -> Sequence[int]:
    """Beside an empty axis a -1 could be anything. LiteRT works it out from the other axes."""
    if x.size != 0 or 0 not in sizes:
        return sizes
    held, named = (math.prod(n for n in each if n not in (0, -1)) for each in (x.shape, sizes))
    return [held // named if size == -1 else size for size in sizes]


@moves("SQUEEZE", "T -> T", strings=True, facts=RESHAPES)
def squeeze(x: Array, *, squeeze_dims: Sequence[int] | None) -> Array:
    if not squeeze_dims:
        return x.reshape([size for size in x.shape if size != 1])
    return x.squeeze(tuple({axis + x.ndim if axis < 0 else axis for axis in squeeze_dims}))


@moves("EXPAND_DIMS", "T, static index -> T", strings=True, facts=RESHAPES)
def expand_dims(x: Array, axis: Array, *, xp: Namespace) -> Array:
    return xp.expand_dims(x, axis.item())


@moves("BROADCAST_TO", "T, static index -> T", strings=True)
def broadcast_to(x: Array, shape: Array, *, xp: Namespace) -> Array:
    return xp.broadcast_to(x, sizes_of(shape))


@moves("TILE", "T, static index -> T", strings=True)
def tile(x: Array, multiples: Array, *, xp: Namespace) -> Array:
    if multiples.size != x.ndim:
        raise InputError("it needs one multiple for each axis")
    return xp.tile(x, sizes_of(multiples))
