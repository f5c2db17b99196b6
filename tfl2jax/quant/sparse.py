"""Sparse constants, which store only some blocks of their values."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tfl2jax.arrays import Array, namespace
from tfl2jax.ir import Tensor


def positions(tensor: Tensor) -> NDArray[Any]:
    """Each stored value's index in the flattened tensor. Raises if the structure is unsound."""
    assert tensor.sparsity
    order, levels, rank = tensor.sparsity.traversal_order, tensor.sparsity.levels, len(tensor.shape)
    if sorted(order) != list(range(rank + len(tensor.sparsity.block_map))):
        raise ValueError("its traversal order is not one of its axes")
    coordinates: dict[int, NDArray[Any]] = {}
    count = 1
    for axis, level in zip(order, levels, strict=True):
        if level.segments is None or level.indices is None:
            if not 0 <= count * level.dense_size <= math.prod(tensor.shape):
                raise ValueError("it has more entries than its shape")
            repeats, own = np.full(count, level.dense_size), np.tile(range(level.dense_size), count)
        else:
            repeats, own = np.diff(level.segments.astype(int)), level.indices.astype(int)
        if len(repeats) != count or abs(repeats).sum() != len(own):
            raise ValueError("its segments do not match its indices")
        coordinates = {**{a: np.repeat(c, repeats) for a, c in coordinates.items()}, axis: own}
        count = len(own)
    for block, axis in enumerate(tensor.sparsity.block_map, rank):
        size = levels[order.index(block)].dense_size
        coordinates[axis] = coordinates[axis] * size + coordinates[block]
    return np.asarray(np.ravel_multi_index([coordinates[a] for a in range(rank)], tensor.shape))


def densify(values: Array, tensor: Tensor) -> Array:
    xp = namespace(values)
    dense = xp.zeros(math.prod(tensor.shape), values.dtype)
    if xp is np:
        dense[positions(tensor)] = values
    else:
        dense = dense.at[positions(tensor).astype(np.int32)].set(values)
    return dense.reshape(tensor.shape)
