"""Attaches the caller's functions to custom ops."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from tfl2jax.errors import OptionError
from tfl2jax.ir import Graph, Node

CustomOps = Mapping[str, Callable[..., Any]]


def with_functions(graph: Graph, functions: CustomOps) -> Graph:
    def attach(node: Node) -> Node:
        kind, _, name = node.op.partition(":")
        if kind != "CUSTOM" or name not in functions:
            return node
        if not callable(function := functions[name]):
            raise OptionError(f"custom_ops[{name!r}] must be a function, not {function!r:.40}.")
        parameters = inspect.signature(function).parameters
        takes_all = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
        keywords = {key: x for key, x in node.options.items() if takes_all or key in parameters}
        return replace(node, options={"function": function, "keywords": keywords})

    return replace(graph, nodes=tuple(map(attach, graph.nodes)))
