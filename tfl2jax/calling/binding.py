"""From a call's values to checked inputs, statics and a mode."""

import enum
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tfl2jax.arrays import Array, is_traced
from tfl2jax.calling import batching
from tfl2jax.errors import InputError
from tfl2jax.model.plan import Plan
from tfl2jax.model.static import Input, Static
from tfl2jax.ops.variables import State


class Mode(enum.Enum):
    """What the leading axis of the inputs stands for."""

    ONCE = enum.auto()
    """It is the graph's own: there is one call."""
    MAPPED = enum.auto()
    """Independent calls, each on a batch of one."""
    SPLITTABLE = enum.auto()
    """A free batch whose samples do not mix, so that `ONCE` and `MAPPED` give the same."""
    SCANNED = enum.auto()
    """Steps, each from the state that the one before has left."""


class Call(NamedTuple):
    mode: Mode
    state: State | None
    inputs: Sequence[Input]
    lacks_batch_axis: bool = False
    """Whether the caller has left out the leading 1 of each step, which its outputs lose too."""


def bind(
    plan: Plan,
    values: Sequence[Array | None],
    state: State | None = None,
    *,
    are_steps: bool = False,
) -> Call:
    """From the values that `arguments.converted` gives."""
    if are_steps:
        return _as_steps(plan, state, values)
    inputs = [
        Static(x) if is_static and _is_concrete(x) else x
        for x, is_static in zip(values, plan.is_static, strict=True)
    ]
    mode = Mode.ONCE if _carries_batch(plan, state, inputs) else _mode(plan, inputs)
    if mode is not Mode.ONCE and state is not None:
        raise InputError("A step runs one stream. For several at once, use jax.vmap(model.step).")
    return Call(mode, state, inputs)


def _is_concrete(x: Array | None) -> bool:
    return x is not None and not is_traced(x)


def _carries_batch(plan: Plan, state: State | None, inputs: Sequence[Input]) -> bool:
    """Shapes are tried from the initial state, which says nothing about one of another size."""
    keys = (entry.key for entry in plan.settings.carry)
    is_resized = state and any(state[key].shape != plan.blank_state[key].shape for key in keys)
    return bool(is_resized) and batching.accepts_all(plan, inputs)


def _mode(plan: Plan, inputs: Sequence[Input]) -> Mode:
    if batching.is_splittable(plan, inputs):
        return Mode.SPLITTABLE
    return Mode.MAPPED if batching.is_mapped(plan, inputs) else Mode.ONCE


def _as_steps(plan: Plan, state: State | None, values: Sequence[Array | None]) -> Call:
    """Each input becomes `[steps, *the shape of one call]`."""
    steps, lacks_batch_axis = list(values), False
    for place, x in enumerate(values):
        if x is not None:
            shape = batching.sample_shape(plan, place, x.shape)
            steps[place] = x.reshape(x.shape[0], *shape)
            lacks_batch_axis |= len(shape) == x.ndim
    if len(lengths := {x.shape[0] for x in steps if x is not None}) != 1:
        raise InputError(f"scan needs inputs with one number of steps, but got {list(lengths)}.")
    return Call(Mode.SCANNED, state, steps, lacks_batch_axis)


def with_shared_statics(plan: Plan, steps: Sequence[Input]) -> list[Input]:
    """A concrete input that sets a shape, and is the same on every step, stays known."""

    def known_if_shared(x: Any) -> Input:
        is_shared = _is_concrete(x) and len(np.unique(x, axis=0)) == 1
        return Static(x[0]) if is_shared else x

    return [
        known_if_shared(x) if is_static else x
        for x, is_static in zip(steps, plan.is_static, strict=True)
    ]
