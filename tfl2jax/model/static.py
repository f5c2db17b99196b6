"""Inputs whose values set shapes."""

from typing import Any, TypeAlias

import jax
from numpy.typing import NDArray

from tfl2jax.arrays import Array
from tfl2jax.ir import frozen


@jax.tree_util.register_static
class Static:
    """A pytree without leaves: `jit` keys its cache on the value, and `vmap` passes it by."""

    def __init__(self, value: Array):
        self.value: NDArray[Any] = frozen(value)
        self.shape = self.value.shape
        self._key = self.value.dtype, self.shape, self.value.tobytes()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Static) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)


Input: TypeAlias = Array | Static | None
"""`None` leaves an input at the constant that the file gives it."""
