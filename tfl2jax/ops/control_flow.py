"""Ops that run other subgraphs."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import jax
import numpy as np
from jax import lax

from tfl2jax import limits
from tfl2jax.arrays import Array, is_text, is_traced, varying_like
from tfl2jax.errors import InputError, LimitError, ValueNeededError
from tfl2jax.ir import Graph
from tfl2jax.ops.facts import Facts
from tfl2jax.ops.registry import Require, op
from tfl2jax.ops.variables import State

_ANY = "any|resource|string... -> any|resource|string..."
_ENDLESS = "a condition that never turns false"


class Subgraphs(Protocol):
    @property
    def limits_loops(self) -> bool: ...

    def __call__(self, graph: Graph, inputs: Sequence[Array | None], state: State) -> list[Array]:
        """Runs a subgraph, which updates `state` in place."""

    def graph(self, index: int) -> Graph: ...

    def narrowed(self, graph: Graph, outputs: Sequence[int]) -> Graph:
        """The part of a subgraph that computes some tensors."""

    def is_pure(self, *graphs: Graph) -> bool:
        """Whether these subgraphs leave the state alone, and do not read it."""

    def computes_strings(self, *graphs: Graph) -> bool:
        """Whether these subgraphs can only run on the host."""

    def unchecked(self) -> "Subgraphs":
        """The same, but without checks of traced values, which need the state."""


@op(
    "STABLEHLO_COMPOSITE",
    _ANY,
    raw=True,
    ignores="name composite_attributes composite_attributes_format version",
    facts=Facts(inlines=True),
)
def composite(
    *operands: Array, decomposition_subgraph_index: int, call: Subgraphs, state: State
) -> list[Array]:
    return call(call.graph(decomposition_subgraph_index), operands, state)


@op("STABLEHLO_CASE", f"int32, {_ANY}", raw=True)
def case(
    index: Array,
    *operands: Array,
    branch_subgraph_indices: Sequence[int],
    call: Subgraphs,
    state: State,
) -> list[Array]:
    """An index out of range picks the last branch."""
    branches, index = list(map(call.graph, branch_subgraph_indices)), index.reshape(())
    if not is_traced(index):
        return call(branches[int(index) if 0 <= index < len(branches) else -1], operands, state)

    def run(branch: Graph) -> tuple[list[Array], State]:
        results = call(branch, operands, variables := dict(state))
        return varying_like((results, variables), index, operands, state)

    index = lax.select(index < 0, np.int32(len(branches)), index)
    try:
        results, variables = lax.switch(index, [functools.partial(run, b) for b in branches])
    except (TypeError, InputError) as error:
        raise ValueNeededError("the branch taken decides the shapes") from error
    state.update(variables)
    return list(results)


@op("IF", f"bool, {_ANY}", raw=True)
def if_else(
    condition: Array,
    *operands: Array,
    then_subgraph_index: int,
    else_subgraph_index: int,
    call: Subgraphs,
    state: State,
) -> list[Array]:
    branches, index = (else_subgraph_index, then_subgraph_index), condition.astype(np.int32)
    return case(index, *operands, branch_subgraph_indices=branches, call=call, state=state)


@op("WHILE", _ANY, raw=True)
def while_loop(
    *operands: Array,
    cond_subgraph_index: int,
    body_subgraph_index: int,
    call: Subgraphs,
    state: State,
    require: Require,
) -> list[Array]:
    """A `scan` if its length is known, which gives it gradients. Unrolled only if shapes change."""
    loop = _Loop(call, call.graph(cond_subgraph_index), call.graph(body_subgraph_index), operands)
    start = loop.start(state)
    if call.computes_strings(loop.condition, loop.body) or is_text(*start[0].values()):
        values, variables = loop.unrolled(start)
        state.update(variables)
        return loop.inputs(values)
    carried = varying_like(start, operands, state)
    count: Any = loop.count()
    if count is not None and count > limits.ITERATIONS:
        require(np.bool_(not call.limits_loops), _ENDLESS)
        count = None
    try:
        if count is None:
            count, (values, variables) = loop.until_false(carried, call.limits_loops)
        else:
            last, _ = lax.scan(lambda carry, _: (loop.alike(carry), None), carried, length=count)
            values, variables = last
    except ValueNeededError:
        values, variables = loop.unrolled(start)
    state.update(variables)
    if call.limits_loops and count is not None:
        require(count <= limits.ITERATIONS, _ENDLESS)
    return loop.inputs(values)


Carry = tuple[Mapping[int, Array], State]


@dataclass(frozen=True)
class _Loop:
    call: Subgraphs
    condition: Graph
    body: Graph
    operands: Sequence[Array]

    @functools.cached_property
    def changing(self) -> list[int]:
        """What the body only hands on stays out of the carry, so that a known value stays known."""
        return [i for i, tensor in enumerate(self.body.inputs) if self.body.outputs[i] != tensor]

    def start(self, state: State) -> Carry:
        return {i: self.operands[i] for i in self.changing}, dict(state)

    def inputs(self, values: Mapping[int, Array]) -> list[Array]:
        return [values.get(i, operand) for i, operand in enumerate(self.operands)]

    def goes_on(self, carry: Carry) -> Array:
        return self.call(self.condition, self.inputs(carry[0]), dict(carry[1]))[0].reshape(())

    def step(self, carry: Carry) -> Carry:
        results = self.call(self.body, self.inputs(carry[0]), variables := dict(carry[1]))
        return {i: results[i] for i in self.changing}, variables

    def alike(self, carry: Carry) -> Carry:
        """A step that may be compiled once for all iterations."""
        stepped = self.step(carry)
        if jax.tree.map(np.shape, stepped) != jax.tree.map(np.shape, carry):
            raise ValueNeededError("the number of iterations decides the shapes")
        return stepped

    def until_false(self, start: Carry, is_limited: bool) -> tuple[Array, Carry]:
        """The number of iterations, which may be one past the limit, and the last carry."""

        def goes_on(counted: tuple[Array, Carry]) -> Array:
            count, carry = counted
            return self.goes_on(carry) & (count <= limits.ITERATIONS if is_limited else True)

        return lax.while_loop(
            goes_on, lambda counted: (counted[0] + 1, self.alike(counted[1])), (np.int32(0), start)
        )

    def unrolled(self, carry: Carry) -> Carry:
        for _ in range(limits.UNROLLED_ITERATIONS):
            if is_traced(goes_on := self.goes_on(carry)):
                raise ValueNeededError("the number of iterations decides the shapes")
            if not goes_on:
                return carry
            carry = self.step(carry)
        raise LimitError(
            f"its shapes change, so it may loop at most {limits.UNROLLED_ITERATIONS:,} times."
        )

    def count(self) -> int | None:
        """The number of iterations, if the part of the loop that decides it is known."""
        deciding: set[int] = set()
        body, more = self.call.narrowed(self.body, ()), _inputs_read(self.condition)
        while more - deciding:
            deciding |= more
            body = self.call.narrowed(self.body, [self.body.outputs[i] for i in deciding])
            more = _inputs_read(body)
        known = [x if i in deciding else None for i, x in enumerate(self.operands)]
        if is_traced(*known) or not self.call.is_pure(self.condition, body):
            return None
        outputs = [
            (self.body.outputs if i in deciding else body.inputs)[i] for i in range(len(known))
        ]
        counter = _Loop(
            self.call.unchecked(), self.condition, replace(body, outputs=tuple(outputs)), known
        )
        try:
            with jax.ensure_compile_time_eval():
                count, _ = counter.until_false(counter.start({}), is_limited=True)
        except ValueNeededError:
            return None
        return None if is_traced(count) else int(count)


def _inputs_read(graph: Graph) -> set[int]:
    read = {*graph.outputs, *(index for node in graph.nodes for index in node.operands)}
    return {place for place, index in enumerate(graph.inputs) if index in read}
