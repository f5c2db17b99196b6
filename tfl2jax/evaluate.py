"""Evaluates a graph with JAX, node by node. It knows no op."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tfl2jax import folding
from tfl2jax.arrays import Array, is_symbolic, is_traced
from tfl2jax.codegen import Region, Value
from tfl2jax.errors import InputError, LimitError, UnsupportedError, ValueNeededError
from tfl2jax.ir import Graph, Module, Node, TensorId
from tfl2jax.kernels import Kernels
from tfl2jax.ops import Rule
from tfl2jax.ops.variables import FAULT, State, variable_key
from tfl2jax.partition import Partition
from tfl2jax.passes import fusion, schedule, segments
from tfl2jax.passes.fusion import Task
from tfl2jax.passes.state import stateful_nodes
from tfl2jax.profiles import Profile


class NodeError(InputError):
    """A node cannot take the operands that reach it."""


@dataclass(frozen=True)
class Evaluator:
    module: Module
    params: Mapping[TensorId, Array]
    profile: Profile
    kernels: Kernels
    faults: list[str] | None = None
    """Collects a message for each check of traced values. `None` leaves those checks out."""
    prints_results: bool = False
    limits_loops: bool = True
    """Only where a loop that is cut short can raise an error."""
    new_region: Callable[[], Region] | None = None
    """Without it, XLA compiles every rule."""
    budget: folding.Budget = field(default_factory=folding.Budget)

    def graph(self, index: int) -> Graph:
        return self.module.graphs[index]

    def narrowed(self, graph: Graph, outputs: Sequence[int]) -> Graph:
        return schedule.narrowed(self.module, graph, outputs)

    def is_pure(self, *graphs: Graph) -> bool:
        return not any(stateful_nodes(self.module, graph) for graph in graphs)

    def computes_strings(self, *graphs: Graph) -> bool:
        return any(segments.on_strings(self.module, graph) for graph in graphs)

    def unchecked(self) -> "Evaluator":
        return replace(self, faults=None, new_region=None)

    def __call__(self, graph: Graph, inputs: Sequence[Array | None], state: State) -> list[Array]:
        """The graph's outputs. An input that is `None` keeps the file's value."""
        values = {
            index: self.params.get(TensorId(graph.index, index), tensor.data)
            for index, tensor in enumerate(graph.tensors)
        }
        given = {i: x for i, x in zip(graph.inputs, inputs, strict=True) if x is not None}
        keys = {i: variable_key(graph, i) for i, t in enumerate(graph.tensors) if t.is_variable}
        values.update({i: state.get(key) for i, key in keys.items()} | given)
        tasks = fusion.tasks(graph, self.profile)
        partition = Partition(graph, tasks, values, state, self.new_region and self.new_region())
        by_itself = functools.partial(self._by_itself, graph)
        for place, task in enumerate(tasks):
            node, rule = task
            results: Sequence[Array] | None = None
            if self._only_reads_its_operands(task):
                with _blaming(graph, node, values):
                    results = partition.defer(task, by_itself)
            if results is None:
                partition.close_before(place, task)
                with jax.named_scope(f"{rule.op}_{node.index}"), _blaming(graph, node, values):
                    results = self._evaluate(rule, graph, node, values, state)
            written = *node.outputs, *rule.with_role(node, "state")
            partition.record(written, results)
            state.update((keys[index], values[index]) for index in written if index in keys)
            if self.prints_results and any(map(is_traced, results)) and node.inputs != node.outputs:
                jax.debug.callback(functools.partial(print, graph.locate(node), sep="\n"), *results)
        partition.close(len(tasks))
        return [_as_array(values[index], graph, index) for index in graph.outputs]

    def _only_reads_its_operands(self, task: Task) -> bool:
        if task.rule.facts.inlines:
            (graph,) = map(self.graph, task.node.subgraphs)
            return not self.module.reachable(graph.nodes) and self.is_pure(graph)
        return not task.rule.takes_any("call", "state")

    def _by_itself(
        self, graph: Graph, task: Task, values: Mapping[int, Array], kernels: Kernels, state: State
    ) -> list[Array]:
        services = replace(self, kernels=kernels, new_region=None)._services(
            graph, task.node, state
        )
        return task.rule.apply(graph, task.node, values, services)

    def _services(self, graph: Graph, node: Node, state: State) -> dict[str, Any]:
        require = functools.partial(self._require, graph, node, state)
        return {
            "xp": jnp,
            "kernels": self.kernels,
            "call": self,
            "state": state,
            "require": require,
        }

    def _evaluate(
        self, rule: Rule, graph: Graph, node: Node, values: dict[int, Array], state: State
    ) -> Sequence[Array]:
        static = rule.with_role(node, "static")
        for index in (*static, *rule.with_role(node, "data")):
            if is_traced(values[index]):
                raise ValueNeededError(f"the value of {graph.tensors[index].name!r} sets a shape")
        operands = [values[index] for index in node.operands]
        is_known = not is_traced(*operands)
        services = self._services(graph, node, state)
        if is_known and not is_symbolic(*operands):
            if self.budget.allows(rule, graph, node, values):
                # What is known stays known, because a later op may need it for a shape.
                with jax.ensure_compile_time_eval():
                    results = rule.apply(graph, node, values, services | fusion.ON_HOST)
                return [np.asarray(x) if _is_concrete(x) else x for x in results]
            values = values | folding.deferred(rule, node, values)
        elif rule.symbolic and is_known and not is_symbolic(*map(values.get, static)):
            results = rule.apply(graph, node, values, services | fusion.ON_HOST)
            return [_sizes(x, graph, index) for x, index in zip(results, node.outputs, strict=True)]
        if is_symbolic(*operands):
            dynamic = set(node.operands).difference(static)
            values = values | {index: _as_array(values[index], graph, index) for index in dynamic}
        results = rule.apply(graph, node, values, services)
        folding.check_growth(operands, results)
        return results

    def _require(self, graph: Graph, node: Node, state: State, holds: Array, fault: str) -> None:
        if not is_traced(holds):
            if not np.all(holds):
                raise NodeError(f"{graph.locate(node)} met {fault}.")
        elif self.faults is not None:
            self.faults.append(f"{graph.locate(node)} met {fault}.")
            is_first = (state[FAULT] == 0) & (jnp.sum(~holds, dtype=np.int32) > 0)
            state[FAULT] = jnp.where(is_first, np.int32(len(self.faults)), state[FAULT])


def _is_concrete(x: Any) -> bool:
    return not (is_traced(x) or isinstance(x, str | Value))


def _sizes(result: Any, graph: Graph, index: int) -> Array:
    """The result of shape arithmetic, as plain numbers if no symbolic size is left in it."""
    sizes = np.asarray(result, object)
    is_plain = not any(map(jax.export.is_symbolic_dim, sizes.flat))
    return sizes.astype(graph.tensors[index].dtype) if is_plain else sizes


def _as_array(value: Array, graph: Graph, index: int) -> Array:
    if not is_symbolic(value):
        return value
    dtype = graph.tensors[index].dtype
    return jnp.stack([jnp.asarray(size, dtype) for size in value.ravel()]).reshape(value.shape)


@contextlib.contextmanager
def _blaming(graph: Graph, node: Node, values: Mapping[int, Array]) -> Iterator[None]:
    """Makes whatever goes wrong in a rule name the node, and TFLite's broadcasting legal."""
    try:
        with np.errstate(all="ignore"), jax.numpy_rank_promotion("allow"):
            yield
    except ValueNeededError as error:
        if error.node is None:
            error.args = (
                f"In {graph.locate(node)}, {error}, and that is not known while JAX traces. Call "
                "the model directly, or keep the inputs that decide it concrete under your jit.",
            )
        error.node = node
        raise
    except LimitError as error:
        raise LimitError(f"In {graph.locate(node)}, {error}") from None
    except (NodeError, UnsupportedError):
        raise
    except Exception as error:  # JAX and NumPy refuse what does not fit in every way there is.
        operands = ", ".join(_describe(graph, index, values[index]) for index in node.operands)
        raise NodeError(f"{graph.locate(node)} cannot take {operands}: {error}") from error


def _describe(graph: Graph, index: int, value: Array) -> str:
    tensor = graph.tensors[index]
    if tensor.data is not None and tensor.data.size <= 8:
        return f"the constant {tensor.name!r} = {tensor.data.tolist()}"
    return f"{tensor.name!r} {list(np.shape(value))}"
