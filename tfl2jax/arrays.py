"""Values are NumPy arrays while they are known, and JAX's once they depend on an input."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

T = TypeVar("T")

_ALIGNMENT = 64

Array: TypeAlias = jax.Array | Any
"""JAX's or NumPy's. Uses are checked against JAX's interface, which NumPy's arrays also have."""

Namespace: TypeAlias = ModuleType
"""`numpy` or `jax.numpy`."""


def is_traced(*values: object) -> bool:
    return any(isinstance(value, jax.core.Tracer) for value in values)


def is_symbolic(*values: object) -> bool:
    """Under `jax.export`, a shape with unknown sizes is a NumPy array of objects."""
    return any(_holds_objects(value) and not is_text(value) for value in values)


def is_text(*values: Any) -> bool:
    """Strings are NumPy arrays of `bytes` objects, which never reach JAX."""
    return any(_holds_objects(x) and (not x.size or isinstance(x.flat[0], bytes)) for x in values)


def _holds_objects(value: object) -> bool:
    return isinstance(value, np.ndarray) and value.dtype == object


def namespace(*values: object) -> Namespace:
    """NumPy where it will do. Under `jit`, `jax.numpy` would turn a known value into a tracer."""
    return jnp if any(isinstance(value, jax.Array) for value in values) else np


def traced_once(function: Callable[..., T]) -> Callable[..., T]:
    """For a few steps that most ops repeat: JAX then records one call, which is much quicker."""
    jitted = jax.jit(function)
    return lambda *values: (jitted if is_traced(*values) else function)(*values)


def aligned_empty(shape: Sequence[int], dtype: np.dtype[Any]) -> NDArray[Any]:
    """XLA:CPU uses such an array in place, where it would copy any other."""
    if dtype.hasobject:
        return np.empty(shape, dtype)
    memory = np.empty(math.prod(shape) * dtype.itemsize + _ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, memory, -memory.ctypes.data % _ALIGNMENT)


def aligned_copy(array: NDArray[Any]) -> NDArray[Any]:
    """It is read-only, as is its memory."""
    copy: Any = aligned_empty(array.shape, array.dtype)
    copy[...] = array
    copy.flags.writeable = copy.base.flags.writeable = False
    return np.asarray(copy)


def extremes(dtype: np.dtype[Any]) -> tuple[Any, Any]:
    """The values that no other of this type is below, and above."""
    if jnp.issubdtype(dtype, jnp.floating):
        return dtype.type(-np.inf), dtype.type(np.inf)
    return dtype.type(jnp.iinfo(dtype).min), dtype.type(jnp.iinfo(dtype).max)


def varying_like(values: T, *sources: Any) -> T:
    """Under `shard_map`, a carry or a branch's result must start out as varied as it may become."""
    if not jax.sharding.get_abstract_mesh().manual_axes:
        return values
    nothing = [x.ravel()[:0].any() for x in jax.tree.leaves(sources) if is_traced(x)]
    varied = functools.reduce(operator.or_, nothing, np.False_)
    return jax.tree.map(lambda x: jnp.where(varied, x, x), values) if nothing else values
