"""Checks the state that a caller passes to `step` or `scan`."""

from typing import Any

import jax

from tfl2jax.arrays import Array
from tfl2jax.calling import arguments, batching
from tfl2jax.errors import InputError
from tfl2jax.model import weights
from tfl2jax.model.plan import Plan
from tfl2jax.model.specs import TensorSpec
from tfl2jax.ops.variables import State


def checked_state(plan: Plan, state: Any) -> State:
    """The caller's state, provided that it is one of this model's."""
    check_keys(plan, state)
    return {key: _checked_entry(plan, key, value) for key, value in state.items()}


def check_keys(plan: Plan, state: Any) -> None:
    blank = plan.blank_state
    if not isinstance(state, dict) or state.keys() != blank.keys():
        raise InputError(
            f"The first argument must be this model's state, a dict of {len(blank)} arrays. Start "
            "with state = model.init_state(), and pass on the state that each step returns."
        )


def _checked_entry(plan: Plan, key: str, value: Any) -> Array:
    blank = plan.blank_state[key]
    is_plain = isinstance(value, jax.Array) and value.dtype == blank.dtype
    if not is_plain:
        spec = TensorSpec(key, -1, blank.shape, blank.dtype, None, None, None, None, key)
        value = weights.snapshot(arguments.as_type(spec, value))
    if value.shape == blank.shape and value.ndim:
        return value  # The usual case needs no trace.
    shapes = plan.state_shapes[key]
    if plan.settings.strict_shapes and not any(batching.fits(value.shape, s) for s in shapes):
        raise InputError(
            f"The state {key!r} has the shape {list(shapes[0])}, but got {list(value.shape)}. "
            "For several streams at once, use jax.vmap."
        )
    return value
