"""Many calls on arrays that lie on an accelerator, as one program that leaves them there."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax import lax

from tfl2jax.arrays import Array
from tfl2jax.calling import batching
from tfl2jax.calling.binding import Call, Mode
from tfl2jax.model.memo import abstract
from tfl2jax.model.plan import Evaluation
from tfl2jax.runtime.direct import Direct
from tfl2jax.runtime.programs import Loop


def run(direct: Direct, call: Call) -> Evaluation | None:
    """Nothing where the host has a part in it: it holds an input, or must settle a shape."""
    plan, arrays = direct.plan, jax.tree.leaves(call.inputs)
    is_on_device = all(isinstance(x, jax.Array) and len(x) for x in arrays)
    if plan.settings.backend.id == "CpuAcc" or any(plan.is_static) or not is_on_device:
        return None
    are_steps = call.mode is Mode.SCANNED
    state = (call.state or {}) if are_steps else None
    sample = batching.one_of(call.inputs)
    if not are_steps:
        sample = jax.tree.map(lambda x: x.update(shape=(1, *x.shape)), sample)
    loops = direct.loops(state, sample)
    if not loops:
        return None
    loop = loops[0]
    drops_axes = call.lacks_batch_axis or not are_steps

    def whole(constants: Sequence[Array], state: Any, inputs: Any) -> Evaluation:
        evaluation = (_scanned if are_steps else _mapped)(loop, constants, state, inputs)
        results = evaluation.results
        if drops_axes:
            results = batching.drop_batch_axes(plan, sample, results)
        return evaluation._replace(results=results)

    shapes = abstract((state, list(call.inputs)))
    key = drops_axes, jax.tree.structure(shapes), *jax.tree.leaves(shapes)
    compile = functools.partial(loop.trace.compile, whole, shapes, direct.device)
    evaluation: Evaluation = direct.memo.get(run, key, compile)(state, list(call.inputs))
    loop.report(evaluation.fault, first=0)
    return evaluation


def _mapped(loop: Loop, constants: Sequence[Array], state: None, inputs: Any) -> Evaluation:
    call = functools.partial(loop.trace.replay, constants, state)
    calls = jax.tree.map(lambda x: x[:, None], inputs)
    evaluation: Evaluation = lax.map(call, calls, batch_size=loop.tile)
    return evaluation


def _scanned(loop: Loop, constants: Sequence[Array], state: Any, inputs: Any) -> Evaluation:
    def step(state: Any, inputs: Any) -> tuple[Any, Evaluation]:
        evaluation = loop.trace.replay(constants, state, inputs)
        return evaluation.state, evaluation._replace(state=None)

    last, stacks = lax.scan(step, state, inputs)
    return stacks._replace(state=last)
