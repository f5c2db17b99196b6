"""Runs a model over a sequence of steps."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from tfl2jax.arrays import Array, is_traced
from tfl2jax.errors import InputError
from tfl2jax.model import arguments, batching, prediction, weights
from tfl2jax.model.datasets import Batch
from tfl2jax.model.plan import Plan
from tfl2jax.model.runner import Runner
from tfl2jax.model.specs import TensorSpec
from tfl2jax.model.static import Input, Static
from tfl2jax.ops.variables import State


def checked_state(plan: Plan, state: Any) -> State:
    """The caller's state, provided that it is one of this model's."""
    blank = plan.blank_state
    if not isinstance(state, dict) or state.keys() != blank.keys():
        raise InputError(
            f"The first argument must be this model's state, a dict of {len(blank)} arrays. Start "
            "with state = model.init_state(), and pass on the state that each step returns."
        )
    return {key: _checked_entry(plan, key, value) for key, value in state.items()}


def _checked_entry(plan: Plan, key: str, value: Any) -> Array:
    blank = plan.blank_state[key]
    is_plain = isinstance(value, jax.Array) and value.dtype == blank.dtype
    if not is_plain:
        spec = TensorSpec(key, -1, blank.shape, blank.dtype, None, None, None, None, key)
        value = weights.unchanging(arguments.as_type(spec, value))
    if value.shape == blank.shape and value.ndim:
        return value  # The usual case needs no trace.
    shapes = plan.state_shapes[key]
    if plan.settings.strict_shapes and not any(batching.fits(value.shape, s) for s in shapes):
        raise InputError(
            f"The state {key!r} has the shape {list(shapes[0])}, but got {list(value.shape)}. "
            "For several streams at once, use jax.vmap."
        )
    return value


def as_steps(plan: Plan, values: Sequence[Any]) -> tuple[Batch, bool]:
    """`[T, *shape]` for each input, and whether the caller has left out their leading 1."""
    steps: list[Any] = [None] * len(values)
    is_short = False
    for place, value in enumerate(values):
        if value is not None:
            x = arguments.convert(plan, place, value)
            shape = batching.sample_shape(plan, place, x.shape)
            steps[place], is_short = x.reshape(x.shape[0], *shape), is_short or len(shape) == x.ndim
    if len(lengths := {x.shape[0] for x in steps if x is not None}) != 1:
        raise InputError(f"scan needs inputs with one number of steps, but got {list(lengths)}.")
    return steps, is_short


def shared_statics(plan: Plan, steps: Batch) -> list[Input]:
    """A concrete input that sets a shape, and is the same on every step, stays known."""
    return [
        Static(x[0])
        if is_static and x is not None and not is_traced(x) and len(np.unique(x, axis=0)) == 1
        else x
        for x, is_static in zip(steps, plan.is_static, strict=True)
    ]


def scan(runner: Runner, state: State, steps: Batch) -> tuple[prediction.Arrays, State]:
    plan, done = runner.plan, 0
    parts: list[prediction.Arrays] = []
    for stretch in prediction.with_equal_statics(plan, jax.tree.map(np.asarray, steps)):
        sample, start = prediction.first_sample(plan, stretch), 0
        while start < prediction.count_of(stretch) or not parts:
            stream = runner.stream(state, sample)
            share = prediction.sliced(stretch, start, start + (stream.capacity if stream else 1))
            count, inputs = prediction.count_of(share), prediction.with_statics(sample, share)
            if stream:
                with jax.enable_x64(plan.needs_64_bits):
                    results, after, faults = stream(count, state, inputs)
                prediction.raise_first_fault(faults, stream.faults, "step", done)
            elif not count:
                results, after = prediction.no_results(plan), state
            else:
                results, after, _ = runner.call(state, jax.tree.map(lambda x: x[0], inputs))
                results = [np.asarray(x)[None] for x in results]
            parts.append(results)
            state, start, done = after or {}, start + count, done + count
    outputs = prediction.concatenate(plan, parts) if plan.outputs else []
    return prediction.narrowed_on_host(plan, outputs), state
