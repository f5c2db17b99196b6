"""Values are NumPy arrays while they are known, and JAX's once they depend on an input."""

from types import ModuleType
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

Array: TypeAlias = jax.Array | Any
"""JAX's or NumPy's. Uses are checked against JAX's interface, which NumPy's arrays also have."""

Namespace: TypeAlias = ModuleType
"""`numpy` or `jax.numpy`."""


def is_traced(*values: object) -> bool:
    return any(isinstance(value, jax.core.Tracer) for value in values)


def is_symbolic(*values: object) -> bool:
    """Under `jax.export`, a shape with unknown sizes is a NumPy array of objects."""
    return any(isinstance(value, np.ndarray) and value.dtype == object for value in values)


def namespace(*values: object) -> Namespace:
    """NumPy where it will do. Under `jit`, `jax.numpy` would turn a known value into a tracer."""
    return jnp if any(isinstance(value, jax.Array) for value in values) else np


def extremes(dtype: np.dtype[Any]) -> tuple[Any, Any]:
    """The values that no other of this type is below, and above."""
    if jnp.issubdtype(dtype, jnp.floating):
        return dtype.type(-np.inf), dtype.type(np.inf)
    return dtype.type(jnp.iinfo(dtype).min), dtype.type(jnp.iinfo(dtype).max)
