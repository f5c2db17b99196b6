"""Finds the results that a compiler would compute several times over unless they are stored."""

import math
from collections import Counter

from tfl2jax.ir import Graph
from tfl2jax.ops import find_rule


def worth_storing(graph: Graph) -> set[int]:
    """Those with several readers, and those that a reader spreads over a larger result.

    Otherwise each layer of a residual network computes the whole chain of sums again. The sizes
    are the file's, which are good enough for a hint.
    """
    sizes = [math.prod(tensor.shape) for tensor in graph.tensors]
    readings = Counter[int]()
    fixed = {index for index, tensor in enumerate(graph.tensors) if tensor.is_constant}
    for node in graph.nodes:
        if fixed.issuperset(node.operands):
            fixed.update(node.outputs)
        largest = max((sizes[index] for index in node.outputs), default=0)
        rule = find_rule(graph, node)
        multiplies_bytes = rule is not None and rule.facts.multiplies_bytes
        for index in set(node.operands):
            by_bytes = multiplies_bytes and graph.tensors[index].type == "int16"
            readings[index] += 1 + (by_bytes or largest >= 8 * sizes[index])
    return {index for index, count in readings.items() if count > 1} - fixed
