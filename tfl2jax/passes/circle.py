"""Gives Circle's quantized nodes the meaning that they have in ONE, where it differs from TFLite's.

Such a node dequantizes its operands, computes in float, and quantizes its results.
"""

from dataclasses import replace

from tfl2jax.ir import Graph, Node, Tensor
from tfl2jax.ops import find_rule
from tfl2jax.passes.builder import Builder
from tfl2jax.quant import Encoding

ALWAYS_IN_FLOAT = (
    "ATAN2 COS FLOOR INSTANCE_NORM L2_NORMALIZATION LOG_SOFTMAX POW RMS_NORM ROPE RSQRT SIN "
    "SOFTMAX SQRT SQUARE SQUARED_DIFFERENCE"
).split()
"""Upstream has no integer kernel for these, or one that assumes TFLite's output scale."""

IN_FLOAT_ON_INT16 = "ELU EXP GELU HARD_SWISH LOG LOGISTIC TANH".split()

IN_FLOAT_IF_RESCALING = (
    "AVERAGE_POOL_2D CONCATENATION MAXIMUM MAX_POOL_2D MINIMUM MIRROR_PAD PAD PADV2 REDUCE_MAX "
    "REDUCE_MIN RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR SELECT SELECT_V2"
).split()
"""On bare codes, these are only right where the output has the operands' quantization."""

_LAYERS = "BATCH_MATMUL CONV_2D DEPTHWISE_CONV_2D FULLY_CONNECTED GATHER TRANSPOSE_CONV".split()
_MAY_MIX_TYPES = "ADD DIV MUL SUB".split()


def with_float_islands(graph: Graph) -> Graph:
    new = Builder(graph)
    for node in graph.nodes:
        if not _computes_in_float(graph, node):
            new.add(node)
            continue
        inputs = tuple(
            new.dequantized(i, node.index)
            if i is not None and _holds_codes(graph.tensors[i])
            else i
            for i in node.inputs
        )
        outputs = tuple(
            new.float_twin(i) if _holds_codes(graph.tensors[i]) else i for i in node.outputs
        )
        new.add(replace(node, inputs=inputs, outputs=outputs))
        for real, index in zip(outputs, node.outputs, strict=True):
            if real != index:
                new.quantize(real, index, node.index)
    return new.graph()


def _holds_codes(tensor: Tensor) -> bool:
    return (tensor.is_quantized and tensor.dtype.itemsize <= 2) or bool(tensor.block_quantization)


def _computes_in_float(graph: Graph, node: Node) -> bool:
    inputs, outputs = graph.tensors_of(node)
    coded = [tensor for tensor in (*inputs, *outputs) if tensor and _holds_codes(tensor)]
    if not coded:
        return False
    if node.op in _LAYERS:  # Only the weights are quantized.
        return all(tensor.type == "float32" for tensor in outputs)
    if node.op in IN_FLOAT_IF_RESCALING:
        first = Encoding.of(coded[0])
        return any(t.type != coded[0].type or not Encoding.of(t).same_as(first) for t in coded)
    if node.op in _MAY_MIX_TYPES:
        return len({tensor.type for tensor in coded}) > 1 or find_rule(graph, node) is None
    return node.op in ALWAYS_IN_FLOAT or (node.op in IN_FLOAT_ON_INT16 and coded[0].type == "int16")
