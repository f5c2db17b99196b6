"""Seeded inputs for a model."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tfl2jax.ir import code_range
from tfl2jax.model.datasets import Samples
from tfl2jax.model.model import Model
from tfl2jax.model.specs import TensorSpec


def seeded(specs: Sequence[TensorSpec], count: int, seed: int = 0) -> list[NDArray[Any]]:
    """`[count, *shape]` for each input. A free size becomes 1 on axis 0, and 8 elsewhere."""
    generator = np.random.default_rng(seed)

    def draw(spec: TensorSpec) -> NDArray[Any]:
        shape = (
            count,
            *(n if n is not None else 8 if axis else 1 for axis, n in enumerate(spec.shape)),
        )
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
        [x if x is None else x[0, ...] for x in Samples(model._plan, arrays).read(0, 1)]
        if arrays
        else []
    )
