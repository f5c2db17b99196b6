"""Finds the results that are functions of one 8-bit code, so that a single table gives them."""

from tfl2jax.ir import Graph, Node, Tensor
from tfl2jax.profiles import Profile
from tfl2jax.quant import Encoding


def sources(graph: Graph, profile: Profile) -> dict[Node, int]:
    """For each such node, the tensor that indexes its table. A swish is two nodes and one table."""
    found: dict[Node, int] = {}
    source_of: dict[int, int] = {}
    for node in graph.nodes:
        rule = profile.rule_for(graph, node)
        if not (rule and rule.facts.is_pointwise) or "require" in rule.keywords:
            continue
        operands = list(node.operands)
        roots = {source_of.get(index, index) for index in operands}
        extends = any(index in source_of for index in operands)
        if len(roots) != 1 or not (extends or rule.facts.tabulated):
            continue
        if all(_is_fixed_code(graph.tensors[index]) for index in (*operands, *node.outputs)):
            found[node] = source_of[node.outputs[0]] = roots.pop()
    return found


def _is_fixed_code(tensor: Tensor) -> bool:
    """A variable may change between the two nodes that read it."""
    has_one_scale = tensor.is_quantized and Encoding.of(tensor).axis is None
    return has_one_scale and tensor.type in ("int8", "uint8") and not tensor.is_variable
