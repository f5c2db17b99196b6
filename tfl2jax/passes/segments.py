"""Cuts a graph where a shape depends on computed data, so that the host can look at it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import jax

from tfl2jax.ir import Graph, Module, Node
from tfl2jax.ops import find_rule
from tfl2jax.passes.statics import static_tensors

Cuts = Mapping[Node, bool]
"""The nodes that start a segment, and whether each has to run on the host, by itself."""


@jax.tree_util.register_static
@dataclass(frozen=True, eq=False)
class Segment:
    graph: Graph
    on_host: bool = False
    wants: frozenset[int] = frozenset()
    """The inputs whose values would help to trace it."""


def on_strings(module: Module, graph: Graph) -> list[Node]:
    """The nodes that only the host can run, also for what their subgraphs do."""

    def within(node: Node) -> bool:
        return any(any(map(g.touches_strings, g.nodes)) for g in module.reachable([node]))

    runs = (node for node in graph.nodes if node.op != "CALL_ONCE")
    return [node for node in runs if graph.touches_strings(node) or within(node)]


def with_cut(graph: Graph, cuts: Cuts, node: Node) -> Cuts:
    """The next thing to try for a node that needs a value: to fetch it, and then the host."""
    rule = find_rule(graph, node)
    return {**cuts, node: node in cuts or bool(rule and rule.with_role(node, "data"))}


def split(graph: Graph, cuts: Cuts) -> list[Segment]:
    runs: list[list[Node]] = []
    handles = [node for node in graph.nodes if _is_handle(graph, node)]
    for node in (node for node in graph.nodes if not _is_handle(graph, node)):
        if not runs or node in cuts or cuts.get(runs[-1][-1]):
            runs.append([])
        runs[-1].append(node)
    segments, live = [], set(graph.outputs)
    for nodes in reversed(runs):
        written = {index for node in nodes for index in node.outputs}
        read = {index for node in nodes for index in node.operands} - written
        read.difference_update(*(node.outputs for node in handles))  # No program can return one.
        inputs = tuple(i for i in sorted(read) if i in graph.inputs or not _is_given(graph, i))
        outputs = tuple(sorted(written & live))
        part = replace(graph, nodes=(*handles, *nodes), inputs=inputs, outputs=outputs)
        steering = nodes[0].operands if nodes[0] in cuts and list(nodes[0].subgraphs) else ()
        wants = frozenset(static_tensors(part, steering))
        segments.append(Segment(part, cuts.get(nodes[0], False), wants))
        live |= read
    outputs = tuple(index for index in graph.outputs if _is_given(graph, index))
    constants = Segment(replace(graph, nodes=(), inputs=(), outputs=outputs), on_host=True)
    return [constants] * bool(outputs) + segments[::-1]


def _is_handle(graph: Graph, node: Node) -> bool:
    return not node.inputs and [graph.tensors[i].type for i in node.outputs] == ["resource"]


def _is_given(graph: Graph, index: int) -> bool:
    tensor = graph.tensors[index]
    return index not in graph.inputs and (tensor.is_constant or tensor.is_variable)
