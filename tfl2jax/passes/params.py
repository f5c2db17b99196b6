"""Separates a model's weights from its graphs."""

from collections import defaultdict
from collections.abc import Hashable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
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


def find_copies(
    module: Module, params: Mapping[TensorId, NDArray[Any]], buffers: Mapping[TensorId, Hashable]
) -> dict[TensorId, TensorId]:
    """For each param that is an earlier one over again, that one.

    Each signature has a tensor of its own for a weight, and all have one buffer. Converters also
    give one buffer to constants that are merely equal, which only their values can tell apart.
    """
    sharers = defaultdict(list)
    for at in params:
        if at in buffers:
            sharers[buffers[at], module[at].type, module[at].quantization].append(at)
    return {
        at: owner
        for owner, *others in sharers.values()
        if any(at.graph != owner.graph for at in others) and _is_distinctive(params[owner])
        for at in others
        if np.array_equal(params[at].reshape(-1), params[owner].reshape(-1))
    }


def _is_distinctive(values: NDArray[Any]) -> bool:
    """Scalars, zeros, and vectors of one value, such as a norm's ones, are equal by chance."""
    if values.size < 2:
        return False
    first, is_matrix = values.flat[0], values.squeeze().ndim > 1
    return bool((values != first).any() or (is_matrix and first != 0))


def without_params(module: Module, params: dict[TensorId, NDArray[Any]]) -> Module:
    def strip(graph: Graph) -> Graph:
        tensors = (
            replace(tensor, data=None, is_param=True) if (graph.index, index) in params else tensor
            for index, tensor in enumerate(graph.tensors)
        )
        return replace(graph, tensors=tuple(tensors))

    return module.mapped(strip)
