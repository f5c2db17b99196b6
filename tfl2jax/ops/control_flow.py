"""Ops that run other subgraphs."""

from collections.abc import Sequence
from typing import Protocol

from jax import lax

from tfl2jax.arrays import Array
from tfl2jax.ir import Graph
from tfl2jax.ops.registry import op

State = dict[str, Array]


class Subgraphs(Protocol):
    def __call__(self, index: int, inputs: Sequence[Array], state: State) -> list[Array]:
        """Runs a subgraph, which updates `state` in place."""

    def graph(self, index: int) -> Graph: ...


@op("WHILE", "any|resource... -> any|resource...", raw=True)
def while_loop(
    *operands: Array,
    cond_subgraph_index: int,
    body_subgraph_index: int,
    call: Subgraphs,
    state: State,
) -> list[Array]:
    body = call.graph(body_subgraph_index)
    # What the body only hands on stays out of the carry, so that a known value stays known.
    changing = [i for i, tensor in enumerate(body.inputs) if body.outputs[i] != tensor]
    Carry = tuple[dict[int, Array], State]

    def merged(carried: dict[int, Array]) -> list[Array]:
        return [carried.get(i, operand) for i, operand in enumerate(operands)]

    def goes_on(carry: Carry) -> Array:
        return call(cond_subgraph_index, merged(carry[0]), dict(carry[1]))[0].reshape(())

    def step(carry: Carry) -> Carry:
        variables = dict(carry[1])
        results = call(body_subgraph_index, merged(carry[0]), variables)
        return {i: results[i] for i in changing}, variables

    carried, variables = lax.while_loop(goes_on, step, ({i: operands[i] for i in changing}, state))
    state.update(variables)
    return merged(carried)
