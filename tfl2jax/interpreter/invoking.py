"""Runs a model as `invoke` does: as one call, whatever sizes the inputs have been given.

Only a batch that the graph cannot take as one call, which LiteRT refuses, is run sample by sample.
"""

import contextlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from numpy.typing import NDArray

from tfl2jax.api.model import Model, plan_of
from tfl2jax.errors import ValueNeededError
from tfl2jax.evaluate import NodeError
from tfl2jax.ir import DTYPES
from tfl2jax.ops.variables import State

Shapes = tuple[tuple[int, ...], ...]


class Allocation(NamedTuple):
    shapes: dict[int, tuple[int, ...]]
    """Of the computed tensors, by index. Empty if some depend on values."""
    samples: int | None = None
    """How many calls the inputs stand for, if the graph cannot take them as one."""


def computed_tensors(model: Model) -> list[int]:
    """The file's tensors that hold the numbers which a call computes."""
    plan = plan_of(model)
    stored = plan.blueprint.stored.graphs[plan.graph.index].tensors
    written = {index for node in plan.graph.nodes for index in node.outputs}
    return [i for i, tensor in enumerate(stored) if i in written and tensor.type in DTYPES]


def allocate(model: Model, shapes: Shapes) -> Allocation:
    """What follows from the inputs' shapes. Raises if the graph cannot take them."""
    try:
        return Allocation(_infer(model, shapes))
    except NodeError:
        if (count := batch_size(model, shapes)) is None:
            raise
    leads = _lead_with_batch(model)
    one = tuple((1, *s[1:]) if is_batch else s for s, is_batch in zip(shapes, leads, strict=True))
    stacked = {
        index: (count, *(shape[1:] if shape[:1] == (1,) else shape))
        for index, shape in _infer(model, one).items()
    }
    return Allocation(stacked, count)


def _infer(model: Model, shapes: Shapes) -> dict[int, tuple[int, ...]]:
    tensors = computed_tensors(model)
    inputs = list(map(jax.ShapeDtypeStruct, shapes, (spec.dtype for spec in model.inputs)))
    try:
        return dict(zip(tensors, plan_of(model).shapes(tensors, inputs), strict=True))
    except ValueNeededError:
        return {}


def _lead_with_batch(model: Model) -> list[bool]:
    return [spec.shape[:1] in ((1,), (None,)) for spec in model.inputs]


def batch_size(model: Model, shapes: Shapes) -> int | None:
    """The size that every input with a batch axis has there, if that can mean separate calls."""
    sizes = {
        shape[0] if len(shape) == len(spec.shape) else 1
        for shape, spec, leads in zip(shapes, model.inputs, _lead_with_batch(model), strict=True)
        if leads
    }
    return None if model.stateful or len(sizes) != 1 or 1 in sizes else sizes.pop()


def run(
    model: Model, state: State, inputs: Sequence[NDArray[Any]], samples: int | None
) -> tuple[dict[int, Any], State]:
    """The outputs by tensor index, with all their 64 bits, and the state afterwards."""
    plan = plan_of(model)
    with jax.enable_x64(True) if plan.needs_64_bits else contextlib.nullcontext():
        if samples is not None:
            results = model.predict(*_stacked(model, inputs, samples), progress=False)
        elif _looks_like_a_batch(model, inputs):
            # A plain call might split the inputs, but a step of a scan takes them whole.
            steps, state = model.scan(state, *(x[None] for x in inputs))
            results = [np.asarray(x)[0] for x in jax.tree.leaves(steps)]
        elif model.stateful:
            results, state = model.step(state, *inputs)
        else:
            results = model(*inputs)
    values = results if isinstance(results, tuple | list) else [results]
    return {spec.index: x for spec, x in zip(plan.outputs, values, strict=True)}, state


def _stacked(model: Model, inputs: Sequence[NDArray[Any]], count: int) -> list[NDArray[Any]]:
    return [
        x[:, None] if is_batch else np.broadcast_to(x, (count, *x.shape))
        for x, is_batch in zip(inputs, _lead_with_batch(model), strict=True)
    ]


def _looks_like_a_batch(model: Model, inputs: Sequence[NDArray[Any]]) -> bool:
    if all(x.shape[:1] == (1,) for x in inputs):
        return False
    pairs = zip(inputs, _lead_with_batch(model), strict=True)
    has_many = any(is_batch and x.shape[:1] != (1,) for x, is_batch in pairs)
    ranks = zip(inputs, model.inputs, strict=True)
    return has_many and all(x.ndim >= len(spec.shape) for x, spec in ranks)
