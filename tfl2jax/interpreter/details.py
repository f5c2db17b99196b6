"""Tensors and nodes in the forms that LiteRT gives them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tfl2jax.interpreter.errors import UsageError
from tfl2jax.ir import Graph, SparseLevel, Sparsity, Tensor
from tfl2jax.model.weights import snapshot

Details = dict[str, Any]

_STAND_INS = {
    "int2": np.int8,
    "int4": np.int8,
    "uint4": np.uint8,
    "float8_e4m3fn": np.int8,
    "float8_e5m2": np.int8,
    "string": np.bytes_,
}
"""For the types that NumPy lacks. A float is shown as its bits, and an integer as its value."""


def shown_type(tensor: Tensor) -> type[np.generic]:
    return _STAND_INS.get(tensor.type, tensor.dtype.type)


def held_type(tensor: Tensor) -> type[np.generic]:
    return np.object_ if tensor.type == "string" else shown_type(tensor)


def blank(tensor: Tensor, shape: Sequence[int]) -> NDArray[Any]:
    return np.full(shape, b"" if tensor.type == "string" else 0, held_type(tensor))


def shown_array(tensor: Tensor, value: Any) -> NDArray[Any]:
    """A writable copy, in the type that the tensor's details name."""
    array, shown = np.array(value, tensor.dtype, order="C"), held_type(tensor)
    return array.view(shown) if "float" in tensor.type else array.astype(shown, copy=False)


def own_array(tensor: Tensor, shown: NDArray[Any]) -> NDArray[Any]:
    """The inverse of `shown_array`, as a copy that nobody writes to."""
    if "float" in tensor.type or shown.dtype == tensor.dtype:
        return np.asarray(snapshot(shown if tensor.type == "string" else shown.view(tensor.dtype)))
    array = shown.astype(tensor.dtype)
    if array.dtype != shown.dtype and (array.astype(shown.dtype) != shown).any():
        raise UsageError(f"The tensor {tensor.name!r} holds values that do not fit {tensor.type}.")
    return array


def of_tensor(
    tensor: Tensor, index: int, shape: Sequence[int], *, compress_zero_points: bool
) -> Details:
    quantization, blocks = tensor.quantization, tensor.block_quantization
    scales, zero_points = map(np.ravel, quantization or ((), ()))
    if compress_zero_points and len(np.unique(zero_points)) == 1:
        zero_points = zero_points[:1]
    declared = [-1 if size is None else size for size in tensor.declared_shape]
    return {
        "name": tensor.name,
        "index": index,
        "shape": np.array(shape, np.int32),
        "shape_signature": np.array(declared if tensor.free_axes else shape, np.int32),
        "dtype": shown_type(tensor),
        "quantization": tuple(quantization) if quantization and len(scales) == 1 else (0.0, 0),
        "quantization_parameters": {
            "scales": scales.astype(np.float32),
            "zero_points": zero_points.astype(np.int32),
            "quantized_dimension": (quantization and quantization.axis) or 0,
            "block_size": blocks.block_size if blocks else 0,
        },
        "sparsity_parameters": _of_sparsity(tensor.sparsity) if tensor.sparsity else {},
    }


def _of_sparsity(sparsity: Sparsity) -> Details:
    details: Details = {"traversal_order": np.array(sparsity.traversal_order, np.int32)}
    if sparsity.block_map:
        details["block_map"] = np.array(sparsity.block_map, np.int32)
    return details | {"dim_metadata": list(map(_of_level, sparsity.levels))}


def _of_level(level: SparseLevel) -> Details:
    if level.segments is None:
        return {"format": 0, "dense_size": level.dense_size}
    return {
        "format": 1,
        "array_segments": np.array(level.segments, np.int32),
        "array_indices": np.array(level.indices, np.int32),
    }


def of_node(graph: Graph, index: int) -> Details:
    node = graph.nodes[index]
    return {
        "index": index,
        "op_name": node.op.removeprefix("CUSTOM:"),
        "inputs": np.array([-1 if i is None else i for i in node.inputs], np.int32),
        "outputs": np.array(node.outputs, np.int32),
        "operand_types": [shown_type(graph.tensors[i]) for i in node.operands],
        "result_types": [shown_type(graph.tensors[i]) for i in node.outputs],
    }
