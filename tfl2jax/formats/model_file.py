"""A model as it was read: its bytes, and where its constants lie in them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from tfl2jax.formats import archives
from tfl2jax.ir import Module, TensorId


class Extent(NamedTuple):
    """Where a constant's bytes lie."""

    start: int
    size: int
    external: int = 0
    """The id of the external buffer that holds them, or 0 if the model itself does."""


@dataclass(frozen=True, eq=False)
class ModelFile:
    module: Module
    data: bytes
    """The flatbuffer, and whatever follows it."""
    extents: Mapping[TensorId, Extent]
    external: Mapping[int, bytes]
    """The contents of the external buffers, by id."""
    bundle: archives.Bundle | None = None

    @property
    def whole(self) -> bytes:
        """The bytes that were read."""
        return self.bundle.data if self.bundle else self.data
