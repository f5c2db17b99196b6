"""Evaluates a graph with JAX, node by node. It knows no op."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from tfl2jax.arrays import Array, is_traced
from tfl2jax.errors import InputError, UnsupportedError
from tfl2jax.ir import Graph, Module, Node, TensorId
from tfl2jax.kernels import PORTABLE, Kernels
from tfl2jax.ops import Rule, find_rule
from tfl2jax.ops.control_flow import State
from tfl2jax.quant import Profile


class NodeError(InputError):
    """A node cannot take the operands that reach it."""


@dataclass(frozen=True)
class Interpreter:
    module: Module
    params: Mapping[TensorId, Array]
    profile: Profile
    kernels: Kernels

    def graph(self, index: int) -> Graph:
        return self.module.graphs[index]

    def __call__(self, index: int, inputs: Sequence[Array], state: State) -> list[Array]:
        return self.run(self.graph(index), inputs, state)

    def run(self, graph: Graph, inputs: Sequence[Array | None], state: State) -> list[Array]:
        """The graph's outputs. An input that is `None` keeps the file's value."""
        values = {
            index: self.params.get(TensorId(graph.index, index), tensor.data)
            for index, tensor in enumerate(graph.tensors)
        }
        values.update((i, x) for i, x in zip(graph.inputs, inputs, strict=True) if x is not None)
        for node in graph.nodes:
            operands = [None if index is None else values[index] for index in node.inputs]
            with jax.named_scope(f"{node.op}_{node.index}"):
                results = self._evaluate(graph, node, operands, state)
            values.update(zip(node.outputs, results, strict=True))
        return [values[index] for index in graph.outputs]

    def _evaluate(
        self, graph: Graph, node: Node, operands: Sequence[Array], state: State
    ) -> Sequence[Array]:
        rule = find_rule(graph, node)
        assert rule, "the support pass has seen this node"
        _require_static_operands(rule, graph, node, operands)
        services = {"profile": self.profile, "call": self, "state": state}
        try:
            with np.errstate(all="ignore"), jax.numpy_rank_promotion("allow"):
                if is_traced(*operands):
                    services.update(xp=jnp, kernels=self.kernels)
                    return rule.apply(graph, node, operands, services)
                # What is known stays known, because a later op may need it for a shape.
                services.update(xp=np, kernels=PORTABLE)
                with jax.ensure_compile_time_eval():
                    return [_on_host(x) for x in rule.apply(graph, node, operands, services)]
        except NodeError:
            raise
        except (InputError, TypeError, ValueError, IndexError, ArithmeticError) as error:
            shapes = ", ".join(
                f"{graph.tensors[index].name!r} {list(np.shape(x))}"
                for index, x in zip(node.inputs, operands, strict=True)
                if index is not None
            )
            raise NodeError(f"{graph.locate(node)} cannot take {shapes}: {error}") from error


def _on_host(value: Array) -> Array:
    return value if is_traced(value) or isinstance(value, str) else np.asarray(value)


def _require_static_operands(
    rule: Rule, graph: Graph, node: Node, operands: Sequence[Array]
) -> None:
    values = dict(zip(node.inputs, operands, strict=True))
    for slot, index in rule.slots(node):
        if slot.role == "static" and is_traced(values[index]):
            raise UnsupportedError(
                f"{graph.locate(node)} takes a shape from the value of "
                f"{graph.tensors[index].name!r}, which is not known while JAX traces. Pass the "
                "inputs that decide it as concrete arrays, not through your own jit or vmap."
            )
