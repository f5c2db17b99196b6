"""Ops that put values in another order."""

import math
import operator

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tfl2jax.arrays import Array, Namespace
from tfl2jax.kernels import Kernels
from tfl2jax.ops.facts import PER_SAMPLE
from tfl2jax.ops.padding import pad
from tfl2jax.ops.registry import Require, moves
from tfl2jax.quant import Encoding


@moves("TRANSPOSE", "T, static index -> T", facts=PER_SAMPLE)
def transpose(x: Array, order: Array) -> Array:
    return x.transpose(order.tolist())


@moves("REVERSE_V2", "T, static index -> T")
def reverse(x: Array, axes: Array, *, xp: Namespace) -> Array:
    return xp.flip(x, axes.ravel().tolist())


@moves("REVERSE_SEQUENCE", "T, index -> T", symbolic=False)
def reverse_sequence(
    x: Array, lengths: Array, *, seq_dim: int, batch_dim: int, require: Require
) -> Array:
    require(lengths <= x.shape[seq_dim], "a length that is longer than the sequence")
    step = lax.broadcasted_iota(np.int32, x.shape, seq_dim)
    length = lax.broadcast_in_dim(lengths.astype(np.int32), x.shape, (batch_dim,))
    return jnp.take_along_axis(x, jnp.where(step < length, length - 1 - step, step), seq_dim)


@moves("DEPTH_TO_SPACE", "T -> T", facts=PER_SAMPLE)
def depth_to_space(x: Array, *, block_size: int) -> Array:
    (batch, height, width, depth), n = x.shape, block_size
    blocks = x.reshape(batch, height, width, n, n, depth // n**2).swapaxes(2, 3)
    return blocks.reshape(batch, height * n, width * n, depth // n**2)


@moves("SPACE_TO_DEPTH", "T -> T", facts=PER_SAMPLE)
def space_to_depth(x: Array, *, block_size: int) -> Array:
    (batch, height, width, depth), n = x.shape, block_size
    blocks = x.reshape(batch, height // n, n, width // n, n, depth).swapaxes(2, 3)
    return blocks.reshape(batch, height // n, width // n, depth * n**2)


@moves("SPACE_TO_BATCH_ND", "T, static index, static index -> T")
def space_to_batch(
    x: Array, block: Array, paddings: Array, *, out: Encoding, kernels: Kernels, xp: Namespace
) -> Array:
    sizes, rank = block.tolist(), block.size
    x = pad(x, np.pad(paddings, ((1, x.ndim - 1 - rank), (0, 0))), out=out, kernels=kernels, xp=xp)
    counts, rest = list(map(operator.floordiv, x.shape[1:], sizes)), x.shape[1 + rank :]
    split = x.reshape(
        x.shape[0], *(n for pair in zip(counts, sizes, strict=True) for n in pair), *rest
    )
    in_front = xp.moveaxis(split, range(2, 2 * rank + 1, 2), range(rank))
    return in_front.reshape(math.prod(sizes) * x.shape[0], *counts, *rest)


@moves("BATCH_TO_SPACE_ND", "T, static index, static index -> T")
def batch_to_space(x: Array, block: Array, crops: Array, *, xp: Namespace) -> Array:
    sizes, rank = block.tolist(), block.size
    batch, spatial = x.shape[0] // math.prod(sizes), list(map(operator.mul, x.shape[1:], sizes))
    split = xp.moveaxis(
        x.reshape(*sizes, batch, *x.shape[1:]), range(rank), range(2, 2 * rank + 1, 2)
    )
    whole = split.reshape(batch, *spatial, *x.shape[1 + rank :])
    for axis, (size, (front, back)) in enumerate(zip(spatial, crops.tolist(), strict=True), 1):
        if isinstance(size - front - back, int):
            whole = whole[*[slice(None)] * axis, front : size - back]
        else:  # JAX cannot tell that a symbolic slice lies inside, or that the axis is not empty.
            kept = jnp.arange(jax.core.max_dim(size - front - back, 0), dtype=np.int32)
            longer = jnp.pad(whole, [(0, int(n == axis)) for n in range(whole.ndim)])
            whole = jnp.take(longer, kept + front, axis, mode="clip")
    return whole


@moves("MATRIX_DIAG", "T -> T")
def diagonal_matrix(x: Array, *, out: Encoding, xp: Namespace) -> Array:
    return xp.where(
        np.eye(x.shape[-1], dtype=bool), x[..., None], np.asarray(out.zero_point, x.dtype)
    )


@moves("MATRIX_SET_DIAG", "T, T -> T")
def set_diagonal(x: Array, diagonal: Array, *, xp: Namespace) -> Array:
    by_row = diagonal[..., np.minimum(np.arange(x.shape[-2]), min(x.shape[-2:]) - 1), None]
    return xp.where(np.eye(x.shape[-2], x.shape[-1], dtype=bool), by_row, x)
