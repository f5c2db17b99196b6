"""Finds the longest runs of nodes that generated code covers, while a graph is evaluated.

A node joins the open region if its traced rule is covered. The region is only closed, and called,
when a node that is not covered needs one of its results.
"""

from collections import ChainMap
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from tfl2jax import folding
from tfl2jax.arrays import Array, is_symbolic, is_traced
from tfl2jax.codegen import Region, Value
from tfl2jax.ir import Graph
from tfl2jax.passes.fusion import Task

_BEYOND_ITS_OPERANDS = frozenset(["call", "state", "require"])
"""A rule that asks for one of these needs the evaluator."""
_SHAPING_ROLES = "static", "data", "shape"


class Partition:
    def __init__(
        self, graph: Graph, tasks: Sequence[Task], values: dict[int, Any], region: Region | None
    ):
        self._graph = graph
        self._values = values
        self._region = region
        self._deferred: set[int] = set()
        self._names: list[str] = []
        self._last_reader = {i: place for place, task in enumerate(tasks) for i in _reads(task)}
        self._last_reader |= dict.fromkeys(graph.outputs, len(tasks))

    def defer(self, task: Task) -> Sequence[Value] | None:
        """Placeholders for the node's results, if the region takes it."""
        node, rule = task
        values, region = self._values, self._region
        unknown = [index for index in dict.fromkeys(node.operands) if _is_unknown(values[index])]
        if not (region and unknown and self._is_pure(task, unknown)):
            return None

        def apply(*operands: Array) -> list[Array]:
            known = ChainMap(dict(zip(unknown, operands, strict=True)), values)
            return rule.apply(self._graph, node, known, {"xp": jnp, "kernels": region.kernels})

        results = region.take(apply, [values[index] for index in unknown])
        if results is not None:
            folding.check_growth([values[index] for index in node.operands], results)
            self._deferred.update(node.outputs)
            self._names.append(f"{rule.op}_{node.index}")
        return results

    def _is_pure(self, task: Task, unknown: Sequence[int]) -> bool:
        """Whether its results only depend on the values of its operands, and it has no others."""
        node, rule = task
        shaping = {index for slot, index in rule.slots(node) if slot.role in _SHAPING_ROLES}
        tensors = [self._graph.tensors[index] for index in (*node.operands, *node.outputs)]
        return not (
            shaping.intersection(unknown)
            or _BEYOND_ITS_OPERANDS.intersection(rule.keywords)
            or any(tensor.is_variable for tensor in tensors)
            or is_symbolic(*map(self._values.get, node.operands))
        )

    def close_before(self, place: int, task: Task) -> None:
        if not self._deferred.isdisjoint(_reads(task)):
            self.close(place)

    def close(self, place: int) -> None:
        """Replaces the placeholders that the tasks from this one on will read."""
        if self._region and self._deferred:
            needed = sorted(i for i in self._deferred if self._last_reader.get(i, -1) >= place)
            with jax.named_scope(f"{self._names[0]}_to_{self._names[-1]}"):
                results = self._region.run([self._values[index] for index in needed])
            self._values.update(zip(needed, results, strict=True))
            self._deferred.clear()
            self._names.clear()


def _is_unknown(x: Any) -> bool:
    return isinstance(x, Value) or is_traced(x)


def _reads(task: Task) -> list[int]:
    """A placeholder will do where only the shape counts."""
    return [index for slot, index in task.rule.slots(task.node) if slot.role != "shape"]
