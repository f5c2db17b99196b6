"""Finds out which state each node reads and writes."""

from typing import NamedTuple

from tfl2jax.ir import Graph, Module, Node
from tfl2jax.ops.variables import variable_name


class Access(NamedTuple):
    reads: frozenset[str] = frozenset()
    writes: frozenset[str] = frozenset()


def accesses(module: Module, graph: Graph) -> dict[Node, Access]:
    """Where a handle comes from another subgraph, it counts as any variable."""
    names = _handles(graph)
    every = frozenset(name for other in module.graphs for name in _handles(other).values())

    def access(node: Node) -> Access:
        if node.op == "CALL_ONCE":
            return Access()
        ops = {node.op, *(n.op for inner in module.reachable([node]) for n in inner.nodes)}
        handle = None if any(True for _ in node.subgraphs) else next(node.operands, None)
        touched = frozenset([names[handle]]) if handle in names else every
        return Access(
            reads=touched if "READ_VARIABLE" in ops else frozenset(),
            writes=touched if "ASSIGN_VARIABLE" in ops else frozenset(),
        )

    return {node: access(node) for node in graph.nodes}


def is_stateful(module: Module, graph: Graph) -> bool:
    return any(access.reads or access.writes for access in accesses(module, graph).values())


def initializers(module: Module) -> tuple[int, ...]:
    """The subgraphs that set the variables up. All signatures share them."""
    calls = (node for graph in module.graphs for node in graph.nodes if node.op == "CALL_ONCE")
    return tuple(dict.fromkeys(index for node in calls for index in node.subgraphs))


def _handles(graph: Graph) -> dict[int, str]:
    return {
        tensor: variable_name(
            container=node.options["container"], shared_name=node.options["shared_name"]
        )
        for node in graph.nodes
        if node.op == "VAR_HANDLE"
        for tensor in node.outputs
    }
