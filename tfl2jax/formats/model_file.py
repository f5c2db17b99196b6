"""A model as it was read: its bytes, and where its constants lie in them."""

import hashlib
from collections.abc import Collection, Iterator, Mapping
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

    def digest(self, leaving_out: Collection[TensorId]) -> bytes:
        """Tells files apart by everything but the values of some constants."""
        needed = {extent for at, extent in self.extents.items() if at not in leaving_out}
        digest = hashlib.sha256()
        for part in self._parts(set(self.extents.values()) - needed):
            digest.update(len(part).to_bytes(8))
            digest.update(part)
        return digest.digest()

    def _parts(self, skipped: Collection[Extent]) -> Iterator[bytes | memoryview]:
        data, position = memoryview(self.data), 0
        for extent in sorted(extent for extent in skipped if not extent.external):
            yield data[position : extent.start]
            position = max(position, extent.start + extent.size)
        yield data[position:]
        yield from self.module.metadata.values()  # One may share its buffer with a constant.
        for identifier, content in self.external.items():
            yield b"" if Extent(0, len(content), identifier) in skipped else content
        if self.bundle:
            yield from self.bundle.surroundings()
