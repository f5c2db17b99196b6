"""Finds the results that a compiler would compute several times over unless they are stored."""

import math
from collections import Counter

from tfl2jax.ir import Graph

_PRODUCTS = ("BATCH_MATMUL", "CONV_2D", "FULLY_CONNECTED", "TRANSPOSE_CONV")
"""They read an int16 operand once for each of its bytes."""


def worth_storing(graph: Graph) -> set[int]:
    """Those with several readers, and those that a reader spreads over a larger result.

    Otherwise each layer of a residual network computes the whole chain of sums again. The sizes
    are the file's, which are good enough for a hint.
    """
    sizes = [math.prod(tensor.shape) for tensor in graph.tensors]
    readings = Counter[int]()
    for node in graph.nodes:
        largest = max((sizes[index] for index in node.outputs), default=0)
        for index in set(node.operands):
            by_bytes = node.op in _PRODUCTS and graph.tensors[index].type == "int16"
            readings[index] += 1 + (by_bytes or largest >= 8 * sizes[index])
    return {index for index, count in readings.items() if count > 1}
