"""Seeded inputs for a model."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from tfl2jax.api.model import Model, plan_of
from tfl2jax.calling.datasets import Samples
from tfl2jax.errors import InputError, ValueNeededError
from tfl2jax.ir import code_range
from tfl2jax.model.specs import TensorSpec
from tfl2jax.testing import probes

_LENGTHS = 8, 32, 128, 224, 480, 512, 2048, 8192, 16000, 32768, 48000, 2**18
"""Free sizes to try: powers of two, and those that the frames of pictures and sound divide."""
_MOST_VALUES = 2**22
_WORDS = np.array([b"", b"a", b"the", b"good", b"not so good", "caf\xe9".encode()], object)


def seeded_for(model: Model, count: int, seed: int = 0) -> list[NDArray[Any]]:
    """Like `seeded`, with the smallest free sizes that every layer can take."""
    if any(None in spec.shape for spec in model.inputs):
        candidates = ((batch or n, n) for batch in (1, None) for n in _LENGTHS)
        shapes = (tuple(_shape(spec, *sizes) for spec in model.inputs) for sizes in candidates)
        for shape in dict.fromkeys(shapes):
            if _takes(model, shape):
                specs = [replace(s, shape=n) for s, n in zip(model.inputs, shape, strict=True)]
                return seeded(specs, count, seed)
    return seeded(model.inputs, count, seed)


def _shape(spec: TensorSpec, batch: int = 1, length: int = _LENGTHS[0]) -> tuple[int, ...]:
    sizes = enumerate(spec.shape)
    return tuple(n if n is not None else length if axis else batch for axis, n in sizes)


def _takes(model: Model, shapes: Sequence[tuple[int, ...]]) -> bool:
    """Whether inputs of these shapes fit, and leave no tensor empty. Nothing is computed."""
    pairs = list(zip(shapes, model.inputs, strict=True))
    if any(None in spec.shape and math.prod(shape) > _MOST_VALUES for shape, spec in pairs):
        return False
    if plan_of(model).has_strings:
        return True
    graph = plan_of(model).graph
    own = len(plan_of(model).blueprint.stored.graphs[graph.index].tensors)
    inner = [i for i in probes.observable(graph) if i < own and 0 not in graph.tensors[i].shape]
    probed = model.select(inner) if inner else model
    inputs = [jax.ShapeDtypeStruct(shape, spec.dtype) for shape, spec in pairs]
    try:
        outputs, _ = jax.eval_shape(probed.step, probed.init_state(), *inputs)
    except ValueNeededError:
        return True
    except InputError:
        return False
    return all(x.size for x in jax.tree.leaves(outputs))


def seeded(specs: Sequence[TensorSpec], count: int, seed: int = 0) -> list[NDArray[Any]]:
    """`[count, *shape]` for each input. A free size becomes 1 on axis 0, and 8 elsewhere."""
    generator = np.random.default_rng(seed)

    def draw(spec: TensorSpec) -> NDArray[Any]:
        shape = count, *_shape(spec)
        if spec.dtype.hasobject:
            return np.asarray(generator.choice(_WORDS, shape))
        if spec.dtype.kind not in "iub":
            low, high = spec.real_range or (-1, 1)
            low, high = max(low, -1e30), min(high, 1e30)
            return (generator.random(shape, np.float32) * (high - low) + low).astype(spec.dtype)
        # A wide integer without a scale is most often an index or a count, so it stays small.
        is_code = spec.dtype.kind != "b" and (spec.quantization or spec.dtype.itemsize == 1)
        lowest, highest = code_range(spec.dtype) if is_code else (0, 1)
        return generator.integers(lowest, highest, shape, spec.dtype, endpoint=True)

    return list(map(draw, specs))


def first_call(model: Model, arrays: Sequence[Any]) -> list[Any]:
    """The inputs of one call, from samples along axis 0."""
    return (
        [x if x is None else x[0, ...] for x in Samples(plan_of(model), arrays).read(0, 1)]
        if arrays
        else []
    )
