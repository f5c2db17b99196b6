"""Files that hold models and what goes with them: MediaPipe's `.task`, and `.litertlm`."""

import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import PurePosixPath
from types import ModuleType

from tfl2jax.errors import FormatError, UnknownNameError, listing, suggestion
from tfl2jax.formats import archives, litertlm, lookalikes
from tfl2jax.formats.dialects import dialect_of
from tfl2jax.formats.flatbuffer import Bytes

_DEEPEST = 2
"""So many bundles may lie around a model."""


@dataclass(frozen=True, eq=False)
class Bundle:
    data: bytes

    @functools.cached_property
    def members(self) -> Mapping[str, Bytes]:
        """Views of `data`, unless they are compressed. An inner bundle counts as a folder."""
        return dict(_members(self.data, _DEEPEST))

    @functools.cached_property
    def models(self) -> tuple[str, ...]:
        found = tuple(name for name, content in self.members.items() if dialect_of(content))
        if not found:
            described = lookalikes.describe_bundle(list(self.members))
            raise FormatError(f"it is not a TFLite or Circle model. {described}")
        return found

    def associated_files(self) -> dict[str, bytes]:
        parts = {name + suffix for name in self.models for suffix in ("", litertlm.WEIGHTS_SUFFIX)}
        return {name: bytes(x) for name, x in self.members.items() if name not in parts}

    def weights_of(self, model: str) -> Bytes | None:
        return self.members.get(model + litertlm.WEIGHTS_SUFFIX)

    def find(self, member: str | None) -> str:
        """A model's full name. Its folder, its extension and the letter case may be left out."""
        if member in self.models:
            return str(member)
        wanted = str(member).strip().casefold()
        found = [name for name in self.models if member is None or wanted in _spellings(name)]
        if len(found) == 1:
            return found[0]
        if not found:
            advice = suggestion(member, self.models)
            raise UnknownNameError(f"The bundle has no model {member!r}. {advice}")
        raise FormatError(
            f"it is a bundle of {listing(found, 32)}. Choose one, as in member={found[0]!r}."
        )

    def with_model(self, name: str, model: bytes) -> bytes:
        return _with_member(self.data, name, model)

    def surroundings(self, model: str) -> Iterator[Bytes]:
        """What it holds beside a model."""
        yield archives.comment(self.data) if lookalikes.is_zip(self.data) else b""
        for name, content in self.members.items():
            yield name.encode()
            yield b"" if name == model else content


def _spellings(name: str) -> tuple[str, ...]:
    path = PurePosixPath(name.casefold())
    return str(path), path.name, path.stem, path.name.removeprefix("tf_lite_")


def _format_of(data: Bytes) -> ModuleType:
    return archives if lookalikes.is_zip(data) else litertlm


def _members(data: Bytes, depth: int) -> Iterator[tuple[str, Bytes]]:
    for name, content in _format_of(data).members(data).items():
        if depth > 1 and name.endswith(".task") and lookalikes.is_zip(content):
            yield from ((f"{name}/{inner}", x) for inner, x in _members(content, depth - 1))
        elif not name.endswith("/"):
            yield name, content


def _with_member(data: Bytes, name: str, content: bytes) -> bytes:
    kind = _format_of(data)
    members = kind.members(data)
    if name not in members:
        outer = next(own for own in members if name.startswith(f"{own}/") and own.endswith(".task"))
        name, content = outer, _with_member(members[outer], name[len(outer) + 1 :], content)
    return bytes(kind.with_member(data, name, content))
