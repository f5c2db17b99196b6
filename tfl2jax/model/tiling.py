"""Makes the caller's `vmap` run a few samples at a time, so that they stay in a CPU's cache."""

import math
from collections.abc import Callable
from typing import Any

import jax
from jax import lax
from jax.custom_batching import custom_vmap

from tfl2jax.ir import Graph

_TILE_VALUES = 2**21
"""In the largest tensor, with wide ones counting twice. All cores share one tile here."""


def tiled_under_vmap(function: Callable[[Any], Any], graph: Graph) -> Callable[[Any], Any]:
    results = (graph.tensors[index] for node in graph.nodes for index in node.outputs)
    sizes = (math.prod(tensor.shape) * min(tensor.dtype.itemsize, 2) for tensor in results)
    tile = 1 << max((_TILE_VALUES // max([1, *sizes])).bit_length() - 1, 1)
    if tile > 128:
        return function
    batchable = custom_vmap(function)

    @batchable.def_vmap
    def in_tiles(count: Any, is_batched: list[Any], inputs: Any) -> tuple[Any, Any]:
        if isinstance(count, int) and count > tile and all(jax.tree.leaves(is_batched)):
            results = lax.map(function, inputs, batch_size=tile)
        else:
            axes = jax.tree.map(lambda flag: 0 if flag else None, tuple(is_batched))
            results = jax.vmap(function, axes, axis_size=count)(inputs)
        return results, jax.tree.map(lambda _: True, results)

    # `custom_vmap` cannot be transposed, so gradients take the plain way.
    differentiable = jax.custom_jvp(lambda inputs: batchable(inputs))
    differentiable.defjvp(lambda primals, tangents: jax.jvp(function, primals, tangents))
    return differentiable
