"""Separates a model's weights from its graphs."""

from dataclasses import replace
from typing import Any

from numpy.typing import NDArray

from tfl2jax.ir import DTYPES, Graph, Module, Tensor, TensorId
from tfl2jax.passes.statics import static_tensors


def find_params(module: Module) -> dict[TensorId, NDArray[Any]]:
    """The constants that stand for real values, except those that set a shape."""
    params = {}
    for graph in module.graphs:
        static = static_tensors(graph)
        for index, tensor in enumerate(graph.tensors):
            if tensor.data is not None and index not in static and _is_real(tensor):
                params[TensorId(graph.index, index)] = tensor.data
    return params


def _is_real(tensor: Tensor) -> bool:
    if tensor.type not in DTYPES:
        return False
    is_integer = "int" in tensor.type or tensor.type == "bool"
    return not is_integer or tensor.is_quantized or tensor.block_quantization is not None


def without_params(module: Module, params: dict[TensorId, NDArray[Any]]) -> Module:
    def strip(graph: Graph) -> Graph:
        tensors = (
            replace(tensor, data=None, is_param=True) if (graph.index, index) in params else tensor
            for index, tensor in enumerate(graph.tensors)
        )
        return replace(graph, tensors=tuple(tensors))

    return module.mapped(strip)
