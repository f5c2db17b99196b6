"""Finds the longest runs of nodes that generated code covers, while a graph is evaluated.

A node joins the open region if its traced rule is covered. The region is only closed, and called,
when a node that is not covered needs one of its results. Until then those are placeholders, among
the values of the tensors and in the state.
"""

from collections import ChainMap
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

import jax

from tfl2jax import folding
from tfl2jax.arrays import Array, is_symbolic, is_traced
from tfl2jax.codegen import Region, Value
from tfl2jax.ir import Graph, Node
from tfl2jax.kernels import Kernels
from tfl2jax.ops.variables import FAULT, State
from tfl2jax.passes.fusion import Task

_SHAPING_ROLES = "static", "data", "shape"
_MOST_COMPARED = 16

Apply = Callable[[Task, Mapping[int, Array], Kernels, State], list[Array]]
"""Traces a rule by itself. The state is only there for it to report a check."""


class Partition:
    def __init__(
        self,
        graph: Graph,
        tasks: Sequence[Task],
        values: dict[int, Any],
        state: State,
        region: Region | None,
    ):
        self._graph, self._values, self._state, self._region = graph, values, state, region
        self._deferred: set[int] = set()
        self._names: list[str] = []
        self._last_reader = {i: place for place, task in enumerate(tasks) for i in _reads(task)}
        self._last_reader |= dict.fromkeys(graph.outputs, len(tasks))

    def defer(self, task: Task, apply: Apply) -> Sequence[Value] | None:
        """Placeholders for the results of a pure node, if the region takes it."""
        node, rule = task
        values, region = self._values, self._region
        operands = [values[index] for index in node.operands]
        unknown = [index for index in _with_scales(self._graph, node) if _is_unknown(values[index])]
        shaping = {index for slot, index in rule.slots(node) if slot.role in _SHAPING_ROLES}
        if not (region and unknown) or shaping.intersection(unknown) or is_symbolic(*operands):
            return None

        may_check = FAULT in self._state and rule.takes_any("require", "call")
        fault = [self._state[FAULT]] if may_check else []

        def function(*traced: Array) -> list[Array]:
            known = ChainMap(dict(zip(unknown, traced, strict=False)), values)
            state = {FAULT: traced[-1]} if may_check else {}
            results = apply(task, known, region.kernels, state)
            return [*results, *(x for x in state.values() if x is not traced[-1])]

        # A check's number is part of its trace.
        key = None if may_check else _identity(self._graph, task, values, unknown)
        results = region.take(function, [*(values[index] for index in unknown), *fault], key)
        if results is None:
            return None
        if len(results) > len(node.outputs) + len(rule.with_role(node, "state")):
            self._state[FAULT] = results.pop()
        folding.check_growth(operands, results)
        self._names.append(f"{rule.op}_{node.index}")
        return results

    def record(self, tensors: Sequence[int], results: Sequence[Any]) -> None:
        self._values.update(zip(tensors, results, strict=True))
        self._deferred.update(i for i in tensors if isinstance(self._values[i], Value))

    def close_before(self, place: int, task: Task) -> None:
        may_read_state = task.rule.takes_any("state", "require") and _placeholders(self._state)
        reads_any = may_read_state or not self._deferred.isdisjoint(_reads(task))
        if reads_any and not task.rule.facts.hands_on:
            self.close(place)

    def close(self, place: int) -> None:
        """Replaces the placeholders that the tasks from this one on may read."""
        if not (self._region and self._names):
            return
        read = sorted(i for i in self._deferred if self._last_reader.get(i, -1) >= place)
        tensors, variables = {i: self._values[i] for i in read}, _placeholders(self._state)
        needed = list(dict.fromkeys([*tensors.values(), *variables.values()]))
        with jax.named_scope(f"{self._names[0]}_to_{self._names[-1]}"):
            arrays = dict(zip(needed, self._region.run(needed), strict=True))
        self._values.update((index, arrays[x]) for index, x in tensors.items())
        self._state.update((key, arrays[x]) for key, x in variables.items())
        self._deferred.clear()
        self._names.clear()


def _with_scales(graph: Graph, node: Node) -> Iterable[int]:
    """Its operands, and the tensors that hold the scales and zero points of their blocks."""
    blocks = filter(None, (graph.tensors[index].block_quantization for index in node.operands))
    more = (i for each in blocks for i in (each.scales, each.zero_points) if i is not None)
    return dict.fromkeys([*node.operands, *more])


def _identity(
    graph: Graph, task: Task, values: Mapping[int, Any], unknown: Sequence[int]
) -> Hashable:
    """All that a node's trace depends on, unless it has weights. Layers repeat most such nodes."""
    node, rule = task
    tensors = [graph.tensors[index] for index in (*node.operands, *node.outputs)]
    known = [values[index] for index in node.operands if index not in unknown]
    if (
        node.op.startswith("CUSTOM")
        or rule.takes_any("graph", "node", "call")
        or any(tensor.sparsity or tensor.block_quantization for tensor in tensors)
        or any(x.size > _MOST_COMPARED for x in known)
    ):
        return None
    return (
        rule,
        tuple(node.options.items()),
        tuple(unknown.index(i) if i in unknown else "known" * (i is not None) for i in node.inputs),
        tuple((values[index].shape, values[index].dtype) for index in node.operands),
        tuple((tensor.type, tensor.quantization) for tensor in tensors),
        tuple(x.tobytes() for x in known),
    )


def _placeholders(state: Mapping[str, Any]) -> dict[str, Value]:
    return {key: x for key, x in state.items() if isinstance(x, Value)}


def _is_unknown(x: Any) -> bool:
    return isinstance(x, Value) or is_traced(x)


def _reads(task: Task) -> list[int]:
    """A placeholder will do where only the shape counts."""
    return [index for slot, index in task.rule.slots(task.node) if slot.role != "shape"]
