"""Decides which nodes run, and in what order."""

import heapq
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tfl2jax import limits
from tfl2jax.errors import FormatError
from tfl2jax.ir import Graph, Module, Node, frozen
from tfl2jax.passes import state


def schedule(module: Module, graph: Graph, *, keep_all_state: bool = True) -> Graph:
    """The graph with only the nodes that its outputs or its state need, operands first."""
    return sort(prune(module, graph, keep_all_state))


def with_subgraphs(
    module: Module, graph: Graph, extra: Sequence[int]
) -> tuple[Module, list[Graph]]:
    """Schedules the subgraphs that a graph and some others may run. Returns those too."""
    graphs, used = list(module.graphs), {}
    pending = [*extra, *(index for node in graph.nodes for index in node.subgraphs)]
    while pending:
        if (index := pending.pop()) not in used:
            graphs[index] = used[index] = schedule(module, graphs[index])
            pending += [inner for node in graphs[index].nodes for inner in node.subgraphs]
    return replace(module, graphs=tuple(graphs)), list(used.values())


def narrowed(module: Module, graph: Graph, outputs: Sequence[int]) -> Graph:
    """The part of a scheduled graph that computes some tensors."""
    return prune(module, replace(graph, outputs=tuple(outputs)), keep_all_state=False)


def starting_at(module: Module, graph: Graph, inputs: Sequence[int]) -> Graph:
    """These tensors are the inputs, followed by those of its own that it still needs."""
    first = tuple(dict.fromkeys(inputs))
    # A node may have other results that are still wanted.
    unused = {index: len(graph.tensors) + place for place, index in enumerate(first)}
    nodes = (replace(n, outputs=tuple(unused.get(i, i) for i in n.outputs)) for n in graph.nodes)
    tensors = *graph.tensors, *(graph.tensors[index] for index in first)
    cut = prune(module, replace(graph, tensors=tensors, nodes=tuple(nodes)), keep_all_state=False)
    read = {*cut.outputs, *(index for node in cut.nodes for index in node.operands)}
    return replace(cut, inputs=(*first, *(i for i in graph.inputs if i in read - {*first})))


def prune(module: Module, graph: Graph, keep_all_state: bool) -> Graph:
    writers: dict[int | str, list[Node]] = defaultdict(list)
    access = state.accesses(module, graph)
    for node in graph.nodes:
        written: list[int | str] = [*node.outputs, *access[node].writes]
        for target in written:
            writers[target].append(node)
    pending: list[int | str] = list(graph.outputs)
    if keep_all_state:
        pending += [name for name in writers if isinstance(name, str)]
    needed = set()
    while pending:
        for node in writers.pop(pending.pop(), ()):
            needed.add(node)
            pending += [*node.operands, *access[node].reads]
    return replace(graph, nodes=tuple(node for node in graph.nodes if node in needed))


def sort(graph: Graph) -> Graph:
    """Keeps the file's order where it is valid, since reads and writes of state depend on it."""
    graph = _fill_empty_constants(graph)
    given = {
        i
        for i, t in enumerate(graph.tensors)
        if t.is_constant or t.is_variable or t.unknown_feature
    }
    given.update(graph.inputs)
    waits_for = [set(node.operands) - given for node in graph.nodes]
    readers = defaultdict(list)
    for position, tensors in enumerate(waits_for):
        for tensor in tensors:
            readers[tensor].append(position)
    ready, ordered = [position for position, tensors in enumerate(waits_for) if not tensors], []
    while ready:
        ordered.append(node := graph.nodes[heapq.heappop(ready)])
        given.update(node.outputs)
        for tensor in node.outputs:
            for position in readers.pop(tensor, ()):
                waits_for[position].remove(tensor)
                if not waits_for[position]:
                    heapq.heappush(ready, position)
    if missing := {*readers, *graph.outputs} - given:
        never_written = missing.difference(*(node.outputs for node in graph.nodes))
        name = graph.tensors[min(never_written or missing)].name
        fault = "is read but never written" if never_written else "depends on a cycle"
        raise FormatError(f"tensor {name!r} of subgraph {graph.index} {fault}. Export it again.")
    return replace(graph, nodes=tuple(ordered))


def _fill_empty_constants(graph: Graph) -> Graph:
    """A constant without elements has no buffer to show that it is one."""
    computed = {*graph.inputs, *(index for node in graph.nodes for index in node.outputs)}
    tensors = list(graph.tensors)
    for index, tensor in enumerate(graph.tensors):
        if 0 in tensor.shape and index not in computed:
            limits.check_result(tensor.shape, tensor.dtype)
            tensors[index] = replace(tensor, data=frozen(np.empty(tensor.shape, tensor.dtype)))
    return replace(graph, tensors=tuple(tensors))
