"""Zip archives: a bundle that holds a model, and the files that are appended to one."""

import contextlib
import copy
import io
import logging
import struct
import zipfile
import zlib
from collections.abc import Iterator, Mapping

from tfl2jax import limits
from tfl2jax.errors import FormatError, LimitError
from tfl2jax.formats.flatbuffer import Bytes, span

_LOG = logging.getLogger(__name__)
_DAMAGE = zipfile.BadZipFile, zlib.error, EOFError, OSError, OverflowError, RuntimeError, ValueError
_END_RECORD, _LONGEST_END = b"PK\x05\x06", 22 + 2**16
_MEMBER_ALIGNMENT = 16
_LOCAL_HEADER_BYTES = 30
_PADDING_FIELD = 0xD935
"""The id of the extra field with which Android's tools align a member."""


@contextlib.contextmanager
def _opened(data: Bytes) -> Iterator[zipfile.ZipFile]:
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


def members(data: Bytes) -> dict[str, Bytes]:
    """One that is not compressed is a view of the archive."""

    def content(entry: zipfile.ZipInfo) -> Bytes:
        if entry.compress_type != zipfile.ZIP_STORED:
            return archive.read(entry)
        archive.open(entry).close()  # This checks its header.
        lengths = struct.unpack_from("<HH", data, entry.header_offset + _LOCAL_HEADER_BYTES - 4)
        start = entry.header_offset + _LOCAL_HEADER_BYTES + sum(lengths)
        if zlib.crc32(view := span(data, start, entry.file_size)) != entry.CRC:
            raise zipfile.BadZipFile(f"Bad CRC-32 for file {entry.filename!r}")
        return view

    with _opened(data) as archive:
        return {entry.filename: content(entry) for entry in archive.infolist()}


def with_member(data: Bytes, name: str, content: bytes) -> bytes:
    """MediaPipe's zeros in front of the archive stay."""
    return repacked(data, bytes(data[:8]).partition(b"PK")[0], {name: content})


def comment(data: Bytes) -> bytes:
    with _opened(data) as archive:
        return archive.comment


def appended_files(data: Bytes) -> dict[str, bytes]:
    """A model runs without them, so damage is only logged."""
    if _END_RECORD not in (tail := bytes(data[-_LONGEST_END:])):
        return {}  # Opening a view would copy it.
    try:
        with _opened(data) as archive:
            return {name: archive.read(name) for name in archive.namelist()}
    except LimitError:
        raise
    except FormatError as error:
        if _END_RECORD in tail[-22:]:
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


def repacked(data: Bytes, front: bytes, contents: Mapping[str, bytes]) -> bytes:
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
