"""StableHLO's general reductions over windows, and its scatter."""

from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np
from jax import lax

from tfl2jax.arrays import Array
from tfl2jax.errors import InputError
from tfl2jax.ops.control_flow import Subgraphs
from tfl2jax.ops.indexing import index_vectors
from tfl2jax.ops.registry import op

Sizes = tuple[int, ...] | None

_REDUCERS: dict[str, Callable[[Array, Array], Array]] = {
    "ADD": jnp.add,
    "MUL": jnp.multiply,
    "MINIMUM": jnp.minimum,
    "MAXIMUM": jnp.maximum,
    "ALL": jnp.logical_and,
    "ANY": jnp.logical_or,
}
_SCATTERS: dict[tuple[str, ...], Callable[..., Array]] = {
    (): lax.scatter,
    ("STABLEHLO_ADD",): lax.scatter_add,
    ("STABLEHLO_MULTIPLY",): lax.scatter_mul,
    ("STABLEHLO_MINIMUM",): lax.scatter_min,
    ("STABLEHLO_MAXIMUM",): lax.scatter_max,
}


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
    def combine(a: Array, b: Array) -> Array:
        return call.unchecked()(call.graph(body_subgraph_index), [a, b], {})[0].reshape(())

    ones, edges = (1,) * x.ndim, np.reshape(padding or (0, 0) * x.ndim, (-1, 2)).tolist()
    pads = [(a, b, step - 1) for (a, b), step in zip(edges, base_dilations or ones, strict=True)]
    window = window_dimensions, window_strides or ones, window_dilations or ones
    return _reduce(lax.pad(x, start.reshape(()), pads), start, combine, *window)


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
    ops = tuple(node.op for node in call.graph(update_computation_subgraph_index).nodes)
    if ops not in _SCATTERS:
        raise InputError(f"it can replace, add, multiply or take an extremum, but not {ops}")
    axes = update_window_dims, inserted_window_dims, scatter_dims_to_operand_dims
    numbers = lax.ScatterDimensionNumbers(*(group or () for group in axes))
    return _SCATTERS[ops](
        x, index_vectors(indices, index_vector_dim), updates, numbers, mode="drop"
    )
