"""Reads a file's hash tables at load. Only the first import into each counts, as in LiteRT."""

import functools
from dataclasses import replace
from typing import Any

from numpy.typing import NDArray

from tfl2jax.ir import Graph, Module
from tfl2jax.ops import rules_for
from tfl2jax.ops.text import Tables, table_handle


def with_tables(module: Module) -> Module:
    tables = _imported(module)

    def attached(graph: Graph) -> Graph:
        nodes, tensors = list(graph.nodes), list(graph.tensors)
        for place, node in enumerate(nodes):
            if any("tables" in rule.keywords for rule in rules_for(node)):
                nodes[place] = replace(node, options={**node.options, "tables": tables})
                for index in node.outputs if tables is None else ():
                    feature = "values from a hash table that is not filled with constants"
                    tensors[index] = replace(tensors[index], unknown_feature=feature)
        return replace(graph, nodes=tuple(nodes), tensors=tuple(tensors))

    has_any = any(node.op == "HASHTABLE" for graph in module.graphs for node in graph.nodes)
    return module.mapped(attached) if has_any else module


def _imported(module: Module) -> Tables | None:
    """Nothing if any of them depends on a call."""
    tables: dict[str, Any] = {}
    # Initializers run first, and converters put them after the graphs that call them.
    for graph in reversed(module.graphs):
        makers = (node for node in graph.nodes if node.op == "HASHTABLE")
        handles = {index: table_handle(node=node) for node in makers for index in node.outputs}
        for node in (node for node in graph.nodes if node.op == "HASHTABLE_IMPORT"):
            handle = handles.get(next(node.operands, -1))
            stored = [graph.tensors[index].data for index in node.operands][1:]
            columns = [x for x in stored if x is not None]
            if not handle or len(columns) != 2:
                return None
            tables.setdefault(handle, functools.cache(functools.partial(_as_dict, *columns)))
    return tables


def _as_dict(keys: NDArray[Any], values: NDArray[Any]) -> dict[Any, Any]:
    """Of equal keys, the first counts."""
    return dict(zip(keys.ravel().tolist()[::-1], values.ravel().tolist()[::-1], strict=True))
