"""Moves arrays between the host and a device."""

import math
import threading
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from tfl2jax.arrays import Array, aligned_empty, is_text
from tfl2jax.errors import InputError
from tfl2jax.model.plan import Plan

_STAGING = threading.local()


def put(value: Array, device: Any) -> Array:
    """Puts a value on a device now, even inside a trace, with all its bits and uncommitted."""
    with jax.ensure_compile_time_eval(), jax.enable_x64(True), jax.default_device(device):
        return jax.device_put(value)


def staged(inputs: Any, used: int, capacity: int) -> Any:
    """Arrays of `capacity` samples, in which the last real one repeats up to `used`.

    They lie in memory that this thread uses again, so the call must end before the next begins.
    """
    arrays, structure = jax.tree.flatten(inputs)
    for place, samples in enumerate(arrays):
        if len(samples) < capacity:
            arrays[place] = room = _staging_area(place, capacity, samples)
            room[: len(samples)] = samples
            room[len(samples) : used] = samples[-1]
    return jax.tree.unflatten(structure, arrays)


def _staging_area(place: int, capacity: int, like: NDArray[Any]) -> NDArray[Any]:
    shape = capacity, *like.shape[1:]
    size = math.prod(shape) * like.itemsize
    areas = vars(_STAGING)
    if (memory := areas.get(str(place))) is None or len(memory) < size:
        memory = areas[str(place)] = aligned_empty([size], np.dtype(np.uint8))
    return np.ndarray(shape, like.dtype, memory)


def narrowed(plan: Plan, results: Sequence[Array]) -> list[Array]:
    """Concrete results in the types that JAX's 64-bit mode allows, provided that they fit."""

    def narrow(place: int, result: Array) -> Array:
        if (
            is_text(result)
            or (dtype := jax.dtypes.canonicalize_dtype(result.dtype)) == result.dtype
        ):
            return result
        if dtype.kind in "fc" or plan.graph.outputs[place] in plan.indices:
            with jax.enable_x64(True):
                return result.astype(dtype)
        host = np.asarray(result)
        if (host.astype(dtype) != host).any():
            raise InputError(
                f"The output {plan.outputs[place]} has values that do not fit {dtype}. Turn on "
                "JAX's 64-bit mode, with jax.config.update('jax_enable_x64', True), to receive "
                "them."
            )
        return host.astype(dtype)

    return [narrow(place, result) for place, result in enumerate(results)]
