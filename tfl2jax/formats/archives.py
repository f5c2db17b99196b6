"""Zip archives: a bundle that holds a model, and the files that are appended to one."""

import contextlib
import copy
import io
import logging
import struct
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from tfl2jax import limits
from tfl2jax.errors import FormatError, LimitError, listing
from tfl2jax.formats import lookalikes
from tfl2jax.formats.dialects import dialect_of

_LOG = logging.getLogger(__name__)
_DAMAGE = zipfile.BadZipFile, zlib.error, EOFError, OSError, OverflowError, RuntimeError, ValueError
_MEMBER_ALIGNMENT = 16
_LOCAL_HEADER_BYTES = 30
_PADDING_FIELD = 0xD935
"""The id of the extra field with which Android's tools align a member."""


class Bundle(NamedTuple):
    data: bytes
    member: str
    """The name of the model in it."""

    def model(self) -> bytes:
        with _opened(self.data) as archive:
            return archive.read(self.member)

    def with_model(self, model: bytes) -> bytes:
        return repacked(self.data, self.data[: self.data.index(b"PK")], {self.member: model})

    def surroundings(self) -> Iterator[bytes]:
        """What it holds beside the model."""
        with _opened(self.data) as archive:
            yield archive.comment
            for entry in archive.infolist():
                yield entry.filename.encode()
                yield b"" if entry.filename == self.member else archive.read(entry)


@contextlib.contextmanager
def _opened(data: bytes | bytearray) -> Iterator[zipfile.ZipFile]:
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            members = archive.infolist()
            size, limit = sum(m.file_size for m in members), limits.UNSTORED_BYTES + 4 * len(data)
            limits.check(size, limit, "its zip archive unpacks to {} bytes")
            # Python unpacks the other methods whole, whatever size the archive has promised.
            if {m.compress_type for m in members} - {zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED}:
                raise FormatError("its zip archive uses a method other than deflate. Unpack it.")
            yield archive
    except _DAMAGE as error:
        raise FormatError(
            f"its zip archive is truncated, corrupt or encrypted: {str(error)!r}"
        ) from None


def only_model(bundle: bytes) -> Bundle:
    """The model inside a bundle, such as one of MediaPipe's `.task` files."""
    with _opened(bundle) as archive:
        names = archive.namelist()
        models = [name for name in names if dialect_of(archive.open(name).read(8))]
        # A bundle within the bundle holds further models.
        choices = models + [name for name in names if name.endswith(".task")]
        if len(choices) == len(models) == 1:
            return Bundle(bundle, models[0])
    if not choices:
        raise FormatError(f"it is not a TFLite or Circle model. {lookalikes.describe_zip(names)}")
    raise FormatError(
        f"it is a bundle of {listing(names, 32)}. Choose a model with "
        f"tfl2jax.load(zipfile.ZipFile(path).read({choices[0]!r}))."
    )


def appended_files(data: bytes) -> dict[str, bytes]:
    """A model runs without them, so damage is only logged."""
    try:
        with _opened(data) as archive:
            return {name: archive.read(name) for name in archive.namelist()}
    except LimitError:
        raise
    except FormatError as error:
        if b"PK\x05\x06" in data[-22:]:
            _LOG.warning("Leaving out the model's appended files, because %s", error)
        return {}


def with_appended(data: bytes, files: Mapping[str, bytes]) -> bytes:
    if not files:
        return data
    stream = io.BytesIO(data)
    with zipfile.ZipFile(stream, "a") as archive:
        for name, content in files.items():
            archive.writestr(zipfile.ZipInfo(name), content)
    return stream.getvalue()


def appended_start(data: bytes | bytearray) -> int:
    """Where the appended files begin; at the end, if there are none that can be read."""
    with contextlib.suppress(FormatError), _opened(data) as archive:
        if archive.testzip() is None:
            return min((entry.header_offset for entry in archive.infolist()), default=len(data))
    return len(data)


def repacked(data: bytes, front: bytes, contents: Mapping[str, bytes]) -> bytes:
    """The archive in `data` behind other bytes, and with other contents for some members."""
    stream = io.BytesIO()
    stream.write(front)
    with _opened(data) as old, zipfile.ZipFile(stream, "w") as new:
        new.comment = old.comment
        for entry in old.infolist():
            content = contents[entry.filename] if entry.filename in contents else old.read(entry)
            new.writestr(_aligned(entry, stream.tell()), content)
    return stream.getvalue()


def _aligned(entry: zipfile.ZipInfo, position: int) -> zipfile.ZipInfo:
    """Runtimes use a member that is not compressed in place."""
    entry = copy.copy(entry)
    start = position + _LOCAL_HEADER_BYTES + len(entry.filename.encode()) + len(entry.extra)
    if entry.compress_type == zipfile.ZIP_STORED and start % _MEMBER_ALIGNMENT:
        size = -(start + 4) % _MEMBER_ALIGNMENT
        entry.extra += struct.pack("<HH", _PADDING_FIELD, size) + bytes(size)
    return entry
