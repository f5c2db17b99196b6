"""Makes variable tensors of what a custom op's kernel keeps to itself between calls."""

from dataclasses import replace

from tfl2jax import limits
from tfl2jax.errors import FormatError
from tfl2jax.ir import Graph, Node, Tensor
from tfl2jax.ops import rules_for


def with_hidden_state(graph: Graph) -> Graph:
    tensors, nodes = list(graph.tensors), []
    for node in graph.nodes:
        added = _variables(graph, node)
        indices = range(len(tensors), len(tensors) + len(added))
        nodes.append(replace(node, inputs=(*node.inputs, *indices)) if added else node)
        tensors += added
    size = sum(limits.size_in_bytes(x.shape, x.dtype) for x in tensors[len(graph.tensors) :])
    limits.check(size, limits.UNSTORED_BYTES, "its ops keep {} bytes between calls")
    return replace(graph, tensors=tuple(tensors), nodes=tuple(nodes))


def _variables(graph: Graph, node: Node) -> list[Tensor]:
    describe = next((rule.facts.hidden_state for rule in rules_for(node)), None)
    if not describe:
        return []
    try:
        kept = describe(graph.tensors[next(node.operands)], node.options)
        if not all(isinstance(size, int) and size >= 0 for _, shape in kept for size in shape):
            raise ValueError
    except (ArithmeticError, LookupError, StopIteration, TypeError, ValueError):
        raise FormatError(f"the options of {graph.locate(node)} do not fit it.") from None
    name = node.op.partition(":")[2]
    return [Tensor(name, type, shape, has_rank=True, is_variable=True) for type, shape in kept]
