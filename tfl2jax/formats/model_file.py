"""A model as it was read: its bytes, and where its constants lie in them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from tfl2jax.formats.bundles import Bundle
from tfl2jax.formats.flatbuffer import Bytes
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
    data: Bytes
    """The flatbuffer, and whatever follows it."""
    extents: Mapping[TensorId, Extent]
    external: Mapping[int, Bytes]
    """The contents of the external buffers, by id."""
    compressed: frozenset[TensorId]
    """The constants that were expanded, so that their extents hold something else."""
    bundle: Bundle | None = None
    member: str = ""
    """Its name in the bundle."""

    @property
    def whole(self) -> bytes:
        """The bytes that were read."""
        return self.bundle.data if self.bundle else bytes(self.data)
