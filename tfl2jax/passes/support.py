"""Finds everything in a graph that no rule computes, so that one error can list it all."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from tfl2jax.ir import DTYPES, Graph, Node, Tensor
from tfl2jax.ops import find_rule, rules_for
from tfl2jax.profiles import PROFILES, Profile, gap_in


class Problem(NamedTuple):
    op: str
    reason: str
    where: str


def problems(graphs: Iterable[Graph], profile: Profile) -> Iterator[Problem]:
    for graph in graphs:
        for node in graph.nodes:
            if reason := _reason(graph, node, profile):
                yield Problem(node.op, reason, graph.locate(node))


def report(found: Iterable[Problem]) -> str:
    """One line for each kind of problem."""
    groups: dict[tuple[str, str], list[Problem]] = {}
    for problem in found:
        groups.setdefault((problem.op, problem.reason), []).append(problem)
    return "\n".join(
        f"  - {first.where}{f' and {len(more)} more' if more else ''}: {first.reason}"
        for first, *more in groups.values()
    )


def advice(graphs: Sequence[Graph]) -> str:
    """The way forward, for graphs that the chosen arithmetic refuses."""
    working = [name for name, profile in PROFILES.items() if not any(problems(graphs, profile))]
    if not working:
        return "tfl2jax.inspect describes the file; outputs= and inputs= run its other parts."
    choices = " or ".join(f'arithmetic="{name}"' for name in working)
    return f"It loads with {choices}, whose integers may differ."


def _reason(graph: Graph, node: Node, profile: Profile) -> str | None:
    if not rules_for(node):
        return _why_absent(node.op)
    inputs, outputs = graph.tensors_of(node)
    for tensor in filter(None, (*inputs, *outputs)):
        if feature := tensor_feature(tensor):
            return f"tensor {tensor.name!r} {feature}"
    types = f"({', '.join(map(_describe, inputs))}) -> ({', '.join(map(_describe, outputs))})"
    if (rule := find_rule(graph, node)) is None:
        return f"it is not implemented for {types}"
    if objection := rule.objection(graph, node):
        return f"it has {objection}"
    if not profile.rule_for(graph, node):
        gap = gap_in(profile, graph, node)
        return f"its {profile.name!r} arithmetic is not modelled for {types}, {gap}"
    return None


def _why_absent(op: str) -> str:
    kind, _, name = op.partition(":")
    if kind != "CUSTOM":
        return "this op is not implemented"
    if name.startswith("edgetpu-custom-op"):
        return "it is a program compiled for the Edge TPU; load the file that it was compiled from"
    supply = f"supply it as a JAX function, with custom_ops={{{name!r}: function}}"
    if name.startswith("Flex"):
        return (
            f"it is a Flex op, which needs TensorFlow; convert without SELECT_TF_OPS, or {supply}"
        )
    return f"it is a custom op; {supply}"


def tensor_feature(tensor: Tensor) -> str | None:
    if tensor.type not in DTYPES and tensor.type not in ("resource", "string"):
        return f"has the type {tensor.type}, which tfl2jax does not compute with"
    if tensor.type == "string" and tensor.is_variable:
        return "is a variable that holds strings"
    if tensor.unknown_feature:
        return f"has {tensor.unknown_feature}"
    blocks = tensor.block_quantization
    if blocks and any(size != 1 for size in blocks.block_shape[:-1]):
        return "is quantized in blocks that span several rows"
    return None


def _describe(tensor: Tensor | None) -> str:
    if tensor is None:
        return "none"
    if not tensor.is_quantized or tensor.quantization is None:
        return tensor.type
    axis = tensor.quantization.axis
    return f"quantized {tensor.type}" + ("" if axis is None else f" along axis {axis}")
