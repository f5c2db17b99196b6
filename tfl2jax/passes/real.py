"""The differentiable form of a quantized graph: the same ops, on real values."""

import math
from dataclasses import replace

import numpy as np

from tfl2jax.ir import Graph, Node, Tensor, frozen
from tfl2jax.ops import find_rule
from tfl2jax.quant import Encoding


def to_real(graph: Graph) -> Graph:
    encodings = real_encodings(graph)
    tensors = (
        _dequantized(tensor, encodings[index]) if index in encodings else tensor
        for index, tensor in enumerate(graph.tensors)
    )
    nodes = (_real_node(graph, node) for node in graph.nodes)
    return replace(graph, tensors=tuple(tensors), nodes=tuple(nodes))


def real_encodings(graph: Graph) -> dict[int, Encoding]:
    """How to read each tensor that stands for real values."""
    encodings = {
        index: Encoding.of(tensor)
        for index, tensor in enumerate(graph.tensors)
        if tensor.is_quantized and tensor.dtype.itemsize <= 2
    }
    for node in graph.nodes:
        slots = rule.slots(node) if (rule := find_rule(graph, node)) else []
        for bias in (index for slot, index in slots if slot.role == "bias"):
            scale = math.prod(
                encodings[i].scale for i in node.operands if i in encodings and i != bias
            )
            axis = 0 if np.ndim(scale) else None
            encodings.setdefault(bias, Encoding(graph.tensors[bias].dtype, scale, axis=axis))
    return encodings


def _dequantized(tensor: Tensor, encoding: Encoding) -> Tensor:
    data = None if tensor.data is None else frozen(encoding.dequantize(tensor.data))
    return replace(tensor, type="float32", data=data, quantization=None)


def _real_node(graph: Graph, node: Node) -> Node:
    if node.op in ("QUANTIZE", "DEQUANTIZE"):
        return replace(node, op="CAST")
    if node.options.get("fused_activation_function") != "NONE" or not node.outputs:
        return node
    # Converters drop a ReLU that the output's range already implies.
    result = graph.tensors[node.outputs[0]]
    if not result.is_quantized or (out := Encoding.of(result)).axis is not None:
        return node
    lowest, highest = out.limits()
    if out.zero_point != lowest:
        return node
    ends_at_six = abs((highest - lowest) * out.scale - 6) < out.scale / 2
    activation = "RELU6" if ends_at_six else "RELU"
    return replace(node, options={**node.options, "fused_activation_function": activation})
