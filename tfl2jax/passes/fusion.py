"""Pairs each node with its rule, and makes fusions and barriers nodes of their own."""

import functools
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tfl2jax.arrays import Array
from tfl2jax.ir import Graph, Node
from tfl2jax.kernels import PORTABLE, Kernels
from tfl2jax.ops import Rule
from tfl2jax.ops.registry import op
from tfl2jax.passes import lookups, storage
from tfl2jax.profiles import Profile
from tfl2jax.quant import tables

ON_HOST = {"xp": np, "kernels": PORTABLE}
Table = Callable[[], Array]
"""It is built when its node runs, so that an error names that node."""


class Task(NamedTuple):
    node: Node
    rule: Rule


_RULES: dict[str, list[Rule]] = defaultdict(list)
"""Of the nodes that no file has."""


@op("LOOK_UP", "any -> any", raw=True, registry=_RULES)
def _look_up(codes: Array, *, table: Table, kernels: Kernels) -> Array:
    return tables.at_codes(table(), kernels.materialize(codes), codes.dtype)


@op("STORE", "any -> any", raw=True, symbolic=True, registry=_RULES)
def _store(x: Array, *, kernels: Kernels) -> Array:
    return kernels.materialize(x)


(_LOOK_UP,), (_STORE,) = _RULES.values()


def tasks(graph: Graph, profile: Profile) -> list[Task]:
    sources, stored = lookups.sources(graph, profile), storage.worth_storing(graph)
    tabulated: dict[int, Table] = {}
    found = []
    for node in graph.nodes:
        rule = profile.rule_for(graph, node)
        assert rule, "the support pass has seen this node"
        if node in sources:
            fill = functools.partial(_tabulate, graph, Task(node, rule), sources[node], tabulated)
            tabulated[node.outputs[0]] = table = functools.cache(fill)
            look_up = replace(node, inputs=(sources[node],), options={"table": table})
            found.append(Task(look_up, replace(_LOOK_UP, op=rule.op)))
        else:
            found.append(Task(node, rule))
        for index in stored.intersection(node.outputs):
            found.append(Task(Node("STORE", (index,), (index,), index=node.index), _STORE))
    return found


def _tabulate(graph: Graph, task: Task, source: int, earlier: Mapping[int, Table]) -> Array:
    """Applies a rule to every code that there is, or to the tables of the nodes before it."""
    every = tables.every_code(graph.tensors[source].dtype)
    operands = {i: every if i == source else earlier[i]() for i in task.node.operands}
    return task.rule.apply(graph, task.node, operands, ON_HOST)[0]
