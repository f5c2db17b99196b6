"""Finds the results that are functions of one 8-bit code, so that a single table gives them."""

from tfl2jax.ir import Graph, Node, Tensor

_TABULATED = ("ELU", "EXP", "GELU", "HARD_SWISH", "LOGISTIC", "TANH")
_COMBINING = ("ADD", "MUL", "SUB")
"""In every arithmetic, these treat a value alike wherever in its tensor it lies."""


def sources(graph: Graph) -> dict[Node, int]:
    """For each such node, the tensor that indexes its table. A swish is two nodes and one table."""
    found: dict[Node, int] = {}
    source_of: dict[int, int] = {}
    for node in graph.nodes:
        operands = list(node.operands)
        roots = {source_of.get(index, index) for index in operands}
        extends = node.op in _COMBINING and any(index in source_of for index in operands)
        if len(roots) != 1 or not (extends or node.op in _TABULATED):
            continue
        if all(_is_fixed_code(graph.tensors[index]) for index in (*operands, *node.outputs)):
            found[node] = source_of[node.outputs[0]] = roots.pop()
    return found


def _is_fixed_code(tensor: Tensor) -> bool:
    """A variable may change between the two nodes that read it."""
    return tensor.is_quantized and tensor.type in ("int8", "uint8") and not tensor.is_variable
