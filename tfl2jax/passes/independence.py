"""Finds out whether a graph with a free batch treats each sample by itself."""

from collections.abc import Mapping

from tfl2jax.ir import Graph
from tfl2jax.ops import find_rule

Shapes = Mapping[int, tuple[int, ...]]

_KEEP_ORDER = frozenset(
    """
    ABS ADD ARG_MAX ARG_MIN AVERAGE_POOL_2D BATCH_MATMUL CAST CONCATENATION CONV_2D CONV_3D COS
    DEPTHWISE_CONV_2D DEPTH_TO_SPACE DEQUANTIZE DIV ELU EQUAL EXP EXPAND_DIMS FAKE_QUANT
    FULLY_CONNECTED GELU GREATER HARD_SWISH L2_NORMALIZATION LEAKY_RELU LESS LOG LOGISTIC
    LOG_SOFTMAX MAXIMUM MAX_POOL_2D MEAN MINIMUM MIRROR_PAD MUL NEG NOT_EQUAL PACK PAD PADV2 POW
    PRELU QUANTIZE REDUCE_MAX REDUCE_MIN RELU RELU6 RELU_0_TO_1 RELU_N1_TO_1 RESHAPE
    RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR RSQRT SELECT SELECT_V2 SIN SOFTMAX SPACE_TO_DEPTH SPLIT
    SPLIT_V SQRT SQUARE SQUARED_DIFFERENCE SQUEEZE SUB SUM TANH TRANSPOSE TRANSPOSE_CONV UNPACK
    """.split()
)
"""These cannot mix the entries of axis 0 without it showing in a shape."""


def are_independent(graph: Graph, of_one: Shapes, of_many: Shapes, count: int) -> bool:
    """From the shape of each input and computed tensor, for one sample and for `count`."""

    def leads_with_batch(index: int) -> bool:
        lead, *rest = of_one[index]
        return lead == 1 and bool(rest) and of_many[index] == (count, *rest)

    batched, sizes = set(graph.inputs), set[int]()
    for node in graph.nodes:
        rule = find_rule(graph, node)
        assert rule, "the support pass has seen this node"
        values = set(node.operands).difference(rule.with_role(node, "shape"))
        if not values & batched:
            if set(node.operands) & (batched | sizes):
                sizes.update(node.outputs)
            continue
        is_lookup = node.op == "GATHER" and node.inputs[0] not in batched
        is_ordered = node.op in _KEEP_ORDER or (is_lookup and not node.options["batch_dims"])
        if not is_ordered or (values & sizes).difference(rule.with_role(node, "static")):
            return False
        batched.update(node.outputs)
    return batched >= set(graph.outputs) and all(of_one[i] and leads_with_batch(i) for i in batched)
