"""Sends a bound call its way: traced, direct, or in chunks."""

import functools
import operator
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from tfl2jax.arrays import Array, is_traced
from tfl2jax.calling import arguments, batching, datasets
from tfl2jax.calling.binding import Call, Mode, bind
from tfl2jax.calling.state import checked_state
from tfl2jax.model import weights
from tfl2jax.model.memo import MOST_SHAPES
from tfl2jax.model.plan import Evaluation, Plan
from tfl2jax.ops.variables import State
from tfl2jax.runtime import buffers, chunks, resident
from tfl2jax.runtime.direct import Direct
from tfl2jax.runtime.programs import Program
from tfl2jax.runtime.traced import Traced


class Runner:
    """A plan with its weights."""

    def __init__(self, plan: Plan, leaves: Sequence[Array]):
        self.plan, self.leaves = plan, leaves
        self.has_traced_leaves = is_traced(*leaves)
        self.direct = Direct(plan, leaves)
        self._checks_ranges = any(plan.is_real_edge)
        self._shortcuts: dict[Any, Program | None] = {}
        """By the kinds of arguments that have passed every check as they were."""

    def run(self, call: Call) -> Evaluation:
        if not self._is_direct(call):
            return self._traced(call)
        if call.mode is Mode.ONCE:
            # A program may still read its arguments after it has returned.
            evaluation = self.direct.call(call.state, list(map(weights.snapshot, call.inputs)))
        elif on_device := resident.run(self.direct, call):
            evaluation = on_device
        elif call.mode is Mode.SCANNED:
            evaluation = self._scan(call)
        else:
            batch = datasets.as_calls(call.inputs)
            evaluation = Evaluation(chunks.map_batch(self.direct, batch), None, None)
        return evaluation._replace(results=self.direct.on_device(evaluation.results))

    def once(
        self, state: State | None, positional: Sequence[Any], named: Mapping[str, Any]
    ) -> Evaluation:
        """A plain call, or with a state a step. One like an earlier one goes to its program."""
        plan, values, program = self.plan, positional, None
        of_state = None if state is None else (tuple(state), arguments.kinds_of(state.values()))
        if not (named or self._checks_ranges):  # Arrays of the right types need no converting.
            program = self._shortcuts.get((arguments.kinds_of(values), of_state))
        if not program:
            values = arguments.converted(plan, positional, named)
            kinds = arguments.kinds_of(values), of_state
            if not (program := self._shortcuts.get(kinds)):
                return self._first_of_its_kind(state, values, kinds)
        inputs = list(map(weights.snapshot, values))
        return _passing_on(state, program(state if plan.stateful else None, inputs))

    def _first_of_its_kind(
        self, state: State | None, values: Sequence[Array | None], kinds: Hashable
    ) -> Evaluation:
        checked = None if state is None else checked_state(self.plan, state)
        call = bind(self.plan, values, checked if self.plan.stateful else None)
        evaluation = self.run(call)
        if self._went_as_given(state, values, call):
            if len(self._shortcuts) >= MOST_SHAPES:
                self._shortcuts.clear()
            self._shortcuts[kinds] = self.direct.shortcut(call.state, call.inputs)
        return _passing_on(checked, evaluation)

    def _went_as_given(self, state: State | None, values: Sequence[Any], call: Call) -> bool:
        """Whether arguments of these kinds reach one program as they are, whatever they hold."""
        blank = self.plan.blank_state
        return (
            call.mode is Mode.ONCE
            and self._is_direct(call)
            and arguments.kinds_of(values) is not None
            and all(map(operator.is_, values, call.inputs))
            and all(
                isinstance(x, jax.Array) and not is_traced(x) and x.dtype == blank[key].dtype
                for key, x in (state or {}).items()
            )
        )

    def initial_state(self) -> State:
        return {
            key: x if is_traced(x) else buffers.put(x, self.direct.device)
            for key, x in self.plan.initial_state(self.leaves).items()
        }

    @functools.cached_property
    def _traced(self) -> Traced:
        return Traced(self.plan, self.leaves)

    def _is_direct(self, call: Call) -> bool:
        """Otherwise the caller's transformation, or the placement of their arrays, decides."""
        arrays = (x for x in jax.tree.leaves((call.state, call.inputs)) if isinstance(x, jax.Array))
        return not self.has_traced_leaves and all(map(self._is_here, arrays))

    def _is_here(self, x: jax.Array) -> bool:
        return not is_traced(x) and (not x.committed or x.devices() == {self.direct.device})

    def _scan(self, call: Call) -> Evaluation:
        steps = jax.tree.map(np.asarray, list(call.inputs))
        evaluation = chunks.scan(self.direct, call.state or {}, steps)
        if not call.lacks_batch_axis:
            return evaluation
        results = batching.drop_batch_axes(self.plan, batching.one_of(steps), evaluation.results)
        return evaluation._replace(results=results)


def _passing_on(state: State | None, evaluation: Evaluation) -> Evaluation:
    """An entry point without state leaves that of the file's others as it was."""
    if state and evaluation.state is None:
        return evaluation._replace(state=dict(state))
    return evaluation
