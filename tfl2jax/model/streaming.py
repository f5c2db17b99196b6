"""Runs a model over a sequence of steps."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from tfl2jax.arrays import is_traced
from tfl2jax.errors import InputError
from tfl2jax.model import arguments, batching, prediction
from tfl2jax.model.datasets import Batch
from tfl2jax.model.plan import Plan
from tfl2jax.model.runner import Runner
from tfl2jax.model.static import Input, Static
from tfl2jax.ops.variables import State


def checked_state(state: Any, blank: State) -> State:
    """The caller's state, provided that it is one of this model's."""
    if not isinstance(state, dict) or state.keys() != blank.keys():
        raise InputError(
            f"The first argument must be this model's state, a dict of {len(blank)} arrays. Start "
            "with state = model.init_state(), and pass on the state that each step returns."
        )
    return {
        key: x if isinstance(x, jax.Array) else np.asarray(x, blank[key].dtype)
        for key, x in state.items()
    }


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
            else:
                results, after, _ = runner.call(state, jax.tree.map(lambda x: x[0], inputs))
                results = [np.asarray(x)[None] for x in results]
            parts.append(results)
            state, start, done = after or {}, start + count, done + count
    outputs = prediction.concatenate(plan, parts) if plan.outputs else []
    return prediction.narrowed_on_host(plan, outputs), state
