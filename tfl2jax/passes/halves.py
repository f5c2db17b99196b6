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
    wide = widened(graph)
    rules = {
        node: None if find_rule(graph, node) else find_rule(wide, node) for node in graph.nodes
    }
    # The state of a recurrent op stays wide from call to call.
    kept = {i for node, rule in rules.items() if rule for i in rule.with_role(node, "state")}
    tensors = (wide.tensors[i] if i in kept else x for i, x in enumerate(graph.tensors))
    new = Builder(graph := replace(graph, tensors=tuple(tensors)))

    def is_half(index: int) -> bool:
        return graph.tensors[index].type in HALVES

    for node in graph.nodes:
        if not rules[node]:
            new.add(node)
            continue
        inputs = tuple(
            new.dequantized(i, node.index) if i is not None and is_half(i) else i
            for i in node.inputs
        )
        outputs = tuple(new.float_twin(i) if is_half(i) else i for i in node.outputs)
        new.add(replace(node, inputs=inputs, outputs=outputs))
        for exact, index in zip(outputs, node.outputs, strict=True):
            if exact != index:
                new.add(Node("CAST", (exact,), (index,), index=node.index))
    return new.graph()


def widened(graph: Graph) -> Graph:
    tensors = (replace(x, type="float32") if x.type in HALVES else x for x in graph.tensors)
    return replace(graph, tensors=tuple(tensors))
