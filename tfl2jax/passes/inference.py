"""Works out the shapes that a file does not store."""

from collections.abc import Callable, Sequence
from typing import Any

import jax

from tfl2jax.errors import Error
from tfl2jax.ir import Graph, Shape, Tensor

ShapesFor = Callable[[Sequence[int], Sequence[Any]], list[tuple[int, ...]]]
"""The shapes of some tensors, given the shape and type of each input."""


def infer_shapes(graph: Graph, shapes_for: ShapesFor) -> dict[int, Shape]:
    """A size is free if it changes when the inputs' free sizes double."""
    written = (index for node in graph.nodes for index in node.outputs)
    computed = [index for index in written if graph.tensors[index].type != "resource"]
    inputs = [graph.tensors[index] for index in graph.inputs]

    def like(tensor: Tensor, factor: int) -> Any:
        shape = [n * factor if i in tensor.free_axes else n for i, n in enumerate(tensor.shape)]
        return None if tensor.is_constant else jax.ShapeDtypeStruct(shape, tensor.dtype)

    def shapes_at(factor: int) -> list[tuple[int, ...]] | None:
        try:
            return shapes_for(computed, [like(tensor, factor) for tensor in inputs])
        except Error:  # The shapes depend on a value, or the graph pins this size.
            return None

    if (plain := shapes_at(1)) is None:
        return {}
    doubled = (any(tensor.free_axes for tensor in inputs) and shapes_at(2)) or plain
    return {
        index: tuple(a if a == b else None for a, b in zip(one, other, strict=False))
        for index, one, other in zip(computed, plain, doubled, strict=True)
    }
