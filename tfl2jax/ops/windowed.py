"""StableHLO's general reductions over windows, and its scatter."""

from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np
from jax import lax

from tfl2jax.arrays import Array, extremes, varying_like
from tfl2jax.ir import Graph
from tfl2jax.ops.control_flow import Subgraphs
from tfl2jax.ops.indexing import index_vectors
from tfl2jax.ops.registry import op
from tfl2jax.quant import floats

Sizes = tuple[int, ...] | None

_REDUCERS: dict[str, Callable[[Array, Array], Array]] = {
    "ADD": jnp.add,
    "MUL": jnp.multiply,
    "MINIMUM": lambda best, x: jnp.where(best <= x, best, x),
    "MAXIMUM": lambda best, x: jnp.where(best >= x, best, x),
    "ALL": jnp.logical_and,
    "ANY": jnp.logical_or,
}
_OPERATIONS = {
    "STABLEHLO_ADD": "ADD",
    "STABLEHLO_MULTIPLY": "MUL",
    "STABLEHLO_MINIMUM": "MINIMUM",
    "STABLEHLO_MAXIMUM": "MAXIMUM",
}


def _sole_operation(region: Graph) -> str:
    """LiteRT knows these regions by their one op, and has code of its own for each."""
    if len(region.nodes) != 1 or set(region.nodes[0].inputs) != set(region.inputs):
        return ""
    return _OPERATIONS.get(region.nodes[0].op, "")


def _as_function(region: Graph, call: Subgraphs) -> Callable[[Array, Array], Array]:
    return lambda a, b: call.unchecked()(region, [a, b], {})[0].reshape(())


def _reduce(
    x: Array, start: Array, combine: Callable[[Array, Array], Array], *window: Sequence[int]
) -> Array:
    size, strides, dilations = window
    return lax.reduce_window(
        x,
        start.reshape(()),
        lambda a, b: combine(a, b).astype(x.dtype),
        size,
        strides,
        window_dilation=dilations,
    )


@op(
    "REDUCE_WINDOW",
    "T, T, static int64, static int64, static int64 -> T",
    T="float integer bool",
    only={"reduce_function": list(_REDUCERS)},
)
def reduce_window(x: Array, start: Array, *window: Array, reduce_function: str) -> Array:
    return _reduce(x, start, _REDUCERS[reduce_function], *(sizes.tolist() for sizes in window))


@op("STABLEHLO_REDUCE_WINDOW", "T, T -> T", T="float integer bool")
def reduce_window_by_subgraph(
    x: Array,
    start: Array,
    *,
    window_dimensions: tuple[int, ...],
    window_strides: Sizes,
    base_dilations: Sizes,
    window_dilations: Sizes,
    padding: Sizes,
    body_subgraph_index: int,
    call: Subgraphs,
) -> Array:
    body = call.graph(body_subgraph_index)
    combine = _REDUCERS.get(_sole_operation(body), _as_function(body, call))
    ones, edges = (1,) * x.ndim, np.reshape(padding or (0, 0) * x.ndim, (-1, 2)).tolist()
    pads = [(a, b, step - 1) for (a, b), step in zip(edges, base_dilations or ones, strict=True)]
    window = window_dimensions, window_strides or ones, window_dilations or ones
    # XLA would fold the padding into the window and skip it, as if `start` changed nothing.
    padded = lax.optimization_barrier(lax.pad(x, start.reshape(()), pads))
    return _reduce(padded, start, combine, *window)


@op(
    "STABLEHLO_SCATTER",
    "T, index, T -> T",
    T="float integer bool",
    ignores="indices_are_sorted unique_indices",
)
def scatter_windows(
    x: Array,
    indices: Array,
    updates: Array,
    *,
    update_window_dims: Sizes,
    inserted_window_dims: Sizes,
    scatter_dims_to_operand_dims: Sizes,
    index_vector_dim: int,
    update_computation_subgraph_index: int,
    call: Subgraphs,
) -> Array:
    """Of a window that sticks out of `x`, the part that lies inside is applied."""
    vectors, window_axes = index_vectors(indices, index_vector_dim), update_window_dims or ()
    lead = [axis for axis in range(updates.ndim) if axis not in window_axes]
    spanned = [axis for axis in range(x.ndim) if axis not in (inserted_window_dims or ())]
    coordinates = [jnp.zeros(updates.shape, np.int32)] * x.ndim
    for axis, source in zip(spanned, window_axes, strict=True):
        coordinates[axis] = lax.broadcasted_iota(np.int32, updates.shape, source)
    for place, axis in enumerate(scatter_dims_to_operand_dims or ()):
        coordinates[axis] += lax.broadcast_in_dim(vectors[..., place], updates.shape, lead)
    places, inside = jnp.zeros(updates.shape, np.int32), jnp.ones(updates.shape, bool)
    for coordinate, size in zip(coordinates, x.shape, strict=True):
        places = places * size + coordinate
        inside &= (coordinate >= 0) & (coordinate < size)
    places, region = (
        jnp.where(inside, places, x.size),
        call.graph(update_computation_subgraph_index),
    )
    flat = _scattered(jnp.ravel(x), places.ravel(), jnp.ravel(updates), region, call)
    return flat.reshape(x.shape)


def _scattered(x: Array, places: Array, updates: Array, region: Graph, call: Subgraphs) -> Array:
    if not region.nodes:
        return x.at[places].set(updates, mode="drop")
    operation = _sole_operation(region) if x.dtype != bool else ""
    if operation in ("MINIMUM", "MAXIMUM"):
        updates = floats.without_nan(updates, extremes(x.dtype)[operation == "MINIMUM"])
    if operation:
        method = {"ADD": "add", "MUL": "multiply", "MINIMUM": "min", "MAXIMUM": "max"}[operation]
        return getattr(x.at[places], method)(updates, mode="drop")

    def apply_one(x: Array, entry: tuple[Array, Array]) -> tuple[Array, None]:
        place, update = entry
        combined = _as_function(region, call)(x[place], update)
        return x.at[place].set(combined, mode="drop"), None

    return lax.scan(apply_one, varying_like(x, places, updates), (places, updates))[0]
