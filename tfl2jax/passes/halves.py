"""Computes in float32 the nodes on 16-bit floats that have no rule of their own.

Their operands are widened, and their results rounded once. LiteRT does the same on x86.
"""

from dataclasses import replace

from tfl2jax.ir import HALVES, Graph, Node
from tfl2jax.ops import find_rule
from tfl2jax.passes.builder import Builder


def with_float32_islands(graph: Graph) -> Graph:
    if not any(tensor.type in HALVES for tensor in graph.tensors):
        return graph
    new, widened = Builder(graph), _widened(graph)

    def is_half(index: int) -> bool:
        return graph.tensors[index].type in HALVES

    for node in graph.nodes:
        rule = None if find_rule(graph, node) else find_rule(widened, node)
        if not rule or any(map(is_half, rule.with_role(node, "state"))):
            new.add(node)
            continue
        inputs = tuple(
            new.dequantized(i, node.index) if i is not None and is_half(i) else i
            for i in node.inputs
        )
        outputs = tuple(new.float_twin(i) if is_half(i) else i for i in node.outputs)
        new.add(replace(node, inputs=inputs, outputs=outputs))
        for wide, index in zip(outputs, node.outputs, strict=True):
            if wide != index:
                new.add(Node("CAST", (wide,), (index,), index=node.index))
    return new.graph()


def _widened(graph: Graph) -> Graph:
    tensors = (replace(x, type="float32") if x.type in HALVES else x for x in graph.tensors)
    return replace(graph, tensors=tuple(tensors))
