"""Finds the tensors whose values set shapes, and so must be known while tracing."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from tfl2jax.ir import Graph
from tfl2jax.ops import find_rule


def static_tensors(graph: Graph, also: Iterable[int] = ()) -> set[int]:
    """The static operands, and every tensor whose value they are computed from."""
    pending, sources = list(also), {}
    for node in graph.nodes:
        rule = find_rule(graph, node)
        pending += rule.with_role(node, "static") if rule else []
        if not (rule and rule.with_role(node, "shape")):
            sources.update(dict.fromkeys(node.outputs, node))
    found = set()
    while pending:
        found.add(index := pending.pop())
        if source := sources.pop(index, None):
            pending += source.operands
    return found


def may_be_static(shape: Sequence[Any], dtype: np.dtype[Any]) -> bool:
    """Whether a value looks like sizes or a switch. For data, a program a value would be absurd."""
    size = math.prod(shape)
    is_index = dtype.kind == "b" or (dtype.kind == "i" and dtype.itemsize >= 4)
    return isinstance(size, int) and not dtype.hasobject and size <= (32 if is_index else 1)
