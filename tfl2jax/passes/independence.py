"""Finds out whether a graph with a free batch treats each sample by itself."""

from collections.abc import Mapping

from tfl2jax.ir import Graph, Node
from tfl2jax.ops import find_rule

Shapes = Mapping[int, tuple[int, ...]]

_KEEP_ORDER = frozenset(
    """
    ABS ADD ARG_MAX ARG_MIN AVERAGE_POOL_2D BATCH_MATMUL CAST CONCATENATION CONV_2D CONV_3D COS
    DEPTHWISE_CONV_2D DEPTH_TO_SPACE DEQUANTIZE DIV ELU EQUAL EXP EXPAND_DIMS FAKE_QUANT
    FULLY_CONNECTED GELU GREATER HARD_SWISH LEAKY_RELU LESS LOG LOGISTIC MAXIMUM MAX_POOL_2D MEAN
    MINIMUM MIRROR_PAD MUL NEG NOT_EQUAL PACK PAD PADV2 POW PRELU QUANTIZE REDUCE_MAX REDUCE_MIN
    RELU RELU6 RELU_0_TO_1 RELU_N1_TO_1 RESHAPE RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR RSQRT SELECT
    SELECT_V2 SIN SLICE SPACE_TO_DEPTH SPLIT SPLIT_V SQRT SQUARE SQUARED_DIFFERENCE SQUEEZE SUB SUM
    TANH TRANSPOSE TRANSPOSE_CONV UNPACK
    """.split()
)
"""These cannot mix the entries of axis 0 without it showing in a shape."""


def are_independent(graph: Graph, of_one: Shapes, of_many: Shapes, count: int) -> bool:
    """From the shape of each input and computed tensor, for one sample and for `count`."""

    def leads_with_batch(index: int) -> bool:
        return of_one[index][:1] == (1,) and of_many[index] == (count, *of_one[index][1:])

    if any(len(of_one[index]) < 2 for index in graph.inputs):
        return False  # A vector is one signal, and too cheap to cut up.
    batched, sizes = set(graph.inputs), set[int]()
    for node in graph.nodes:
        rule = find_rule(graph, node)
        assert rule, "the support pass has seen this node"
        values = set(node.operands).difference(rule.with_role(node, "shape"))
        if not values & batched:
            if set(node.operands) & (batched | sizes):
                sizes.update(node.outputs)
            continue
        takes_size = (values & sizes).difference(rule.with_role(node, "static"))
        if takes_size or not _keeps_order(graph, node, batched, of_one):
            return False
        batched.update(node.outputs)
    return batched >= set(graph.outputs) and all(map(leads_with_batch, batched))


def _keeps_order(graph: Graph, node: Node, batched: set[int], shapes: Shapes) -> bool:
    if node.op in ("L2_NORMALIZATION", "LOG_SOFTMAX", "SOFTMAX"):
        return len(shapes[node.outputs[0]]) > 1
    if node.op == "GATHER":
        return node.inputs[0] not in batched and not node.options["batch_dims"]
    if node.op == "STRIDED_SLICE":
        strides, options = graph.tensors[list(node.operands)[3]].data, node.options
        takes_all = options["begin_mask"] & options["end_mask"] & ~options["ellipsis_mask"] & 1
        return bool(takes_all) and strides is not None and strides[:1].tolist() == [1]
    return node.op in _KEEP_ORDER
