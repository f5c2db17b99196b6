"""The differentiable form of a quantized graph: the same ops, on real values."""

import functools
import itertools
import math
from dataclasses import replace

import numpy as np

from tfl2jax.arrays import Array
from tfl2jax.ir import Graph, Node, Tensor, frozen
from tfl2jax.ops import find_rule
from tfl2jax.passes import ranges
from tfl2jax.passes.builder import Builder
from tfl2jax.quant import Blocks, Encoding, sparse


def to_real(graph: Graph) -> Graph:
    encodings = real_encodings(graph)

    def real(index: int, tensor: Tensor) -> Tensor:
        if index not in encodings and not tensor.block_quantization:
            return tensor
        data = (
            None
            if tensor.data is None
            else frozen(real_values(graph, tensor, encodings.get(index)))
        )
        return Tensor(
            *(tensor.name, "float32", tensor.shape, tensor.free_axes, tensor.has_rank, data),
            is_variable=tensor.is_variable,
        )

    tensors = tuple(itertools.starmap(real, enumerate(graph.tensors)))
    return replace(graph, tensors=tensors, nodes=tuple(_real_node(graph, n) for n in graph.nodes))


def has_codes(graph: Graph) -> bool:
    has_blocks = any(tensor.block_quantization for tensor in graph.tensors)
    return (
        has_blocks
        or any(node.op == "FAKE_QUANT" for node in graph.nodes)
        or bool(real_encodings(graph))
    )


def real_encodings(graph: Graph) -> dict[int, Encoding]:
    """How to read each tensor that stands for real values. A wide one may be a mere index."""
    encodings = {
        index: Encoding.of(tensor)
        for index, tensor in enumerate(graph.tensors)
        if tensor.is_quantized and tensor.dtype.itemsize <= 2
    }
    for node in graph.nodes:
        slots = rule.slots(node) if (rule := find_rule(graph, node)) else []
        scaled = [index for slot, index in slots if slot.takes_as_quantized(graph.tensors[index])]
        for index in (*scaled, *(node.outputs if node.op == "QUANTIZE" else ())):
            encodings[index] = Encoding.of(graph.tensors[index])
    for use in ranges.bias_uses(graph):
        scale = math.prod(encodings[index].scale for index in use.factors)
        axis = 0 if np.ndim(scale) else None
        encodings.setdefault(use.bias, Encoding(graph.tensors[use.bias].dtype, scale, axis=axis))
    return encodings


def real_values(graph: Graph, tensor: Tensor, encoding: Encoding | None) -> Array:
    codes = sparse.densify(tensor.data, tensor) if tensor.sparsity else tensor.data
    if encoding:
        return encoding.dequantize(codes)
    return Blocks.of(tensor, codes, dict(enumerate(t.data for t in graph.tensors))).real


def _real_node(graph: Graph, node: Node) -> Node:
    if node.op in ("QUANTIZE", "DEQUANTIZE"):
        return replace(node, op="CAST", options={})
    if node.options.get("fused_activation_function") != "NONE" or len(node.outputs) != 1:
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


def to_fake_quantized(graph: Graph) -> Graph:
    """The real form, with each tensor that was quantized rounded to what its codes can hold."""
    encodings, real = real_encodings(graph), Builder(to_real(graph))
    written = {index for node in graph.nodes for index in node.outputs}
    for index, sharers in ranges.scale_sharers(graph).items():
        if len(sharers) == 1 and graph.tensors[index].is_constant:
            encodings[index] = ranges.Widening(**vars(encodings[index]))

    @functools.cache
    def rounded(index: int) -> int:
        if index not in encodings or index in written or graph.tensors[index].is_variable:
            return index
        real.add(
            Node(
                "FAKE_QUANT",
                (index,),
                (twin := real.float_twin(index),),
                {"encoding": encodings[index]},
            )
        )
        return twin

    for node in real.original.nodes:
        inputs = tuple(index if index is None else rounded(index) for index in node.inputs)
        outputs = tuple(real.float_twin(i) if i in encodings else i for i in node.outputs)
        real.add(replace(node, inputs=inputs, outputs=outputs))
        for exact, index in zip(outputs, node.outputs, strict=True):
            if exact != index:
                real.add(
                    Node(
                        "FAKE_QUANT",
                        (exact,),
                        (index,),
                        {"encoding": encodings[index]},
                        index=node.index,
                    )
                )
    return real.graph()
