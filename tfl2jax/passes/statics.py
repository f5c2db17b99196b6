"""Finds the tensors whose values set shapes, and so must be known while tracing."""

from tfl2jax.ir import Graph
from tfl2jax.ops import find_rule


def static_tensors(graph: Graph) -> set[int]:
    """The static operands, and everything that they are computed from."""
    writers = {index: node for node in graph.nodes for index in node.outputs}
    pending = [
        index
        for node in graph.nodes
        if (rule := find_rule(graph, node))
        for slot, index in rule.slots(node)
        if slot.role == "static"
    ]
    found = set()
    while pending:
        found.add(index := pending.pop())
        if node := writers.pop(index, None):
            pending += node.operands
    return found
