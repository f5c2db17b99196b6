"""Sends a bound call its way: traced, direct, or in chunks."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from tfl2jax.arrays import Array, is_traced
from tfl2jax.calling import arguments, batching, datasets
from tfl2jax.calling.binding import Call, Mode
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

    def repeat(self, positional: Sequence[Any]) -> list[Array] | None:
        """The results, if arguments of these kinds have been remembered."""
        program = self._shortcuts.get(arguments.kinds_of(positional))
        return program(None, list(map(weights.snapshot, positional))).results if program else None

    def remember(self, positional: Sequence[Any], call: Call) -> None:
        """After a call has run, lets later ones like it go straight to its program."""
        is_plain = call.mode is Mode.ONCE and self._is_direct(call)
        if is_plain and arguments.need_no_checks(self.plan, positional, call.inputs):
            if len(self._shortcuts) >= MOST_SHAPES:
                self._shortcuts.clear()
            self._shortcuts[arguments.kinds_of(positional)] = self.direct.shortcut(call.inputs)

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
