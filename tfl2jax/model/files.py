"""Opens what the caller names as a model, and writes files."""

import contextlib
import errno
import os
import stat
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, NamedTuple

from tfl2jax import formats
from tfl2jax.errors import FormatError, InputError, UnsupportedError
from tfl2jax.formats import lookalikes

Source = str | os.PathLike[str] | bytes | bytearray | memoryview
Writer = Callable[[IO[bytes]], object]


class Contents(NamedTuple):
    """Of a file, on which they no longer depend."""

    name: str
    """What to call it in messages."""
    data: bytes
    folder: Path | None

    def model(self, member: str | None = None) -> formats.ModelFile:
        with naming_file(self.name):
            return formats.read_file(self.data, self.folder, member)


def read_source(source: Source) -> Contents:
    if isinstance(source, bytes | bytearray | memoryview):
        name, data, folder = "the model", bytes(source), None
    elif isinstance(source, str | os.PathLike):
        path = Path(source).expanduser()
        name, folder = repr(str(path)), path.parent
        if path.is_dir():
            raise FormatError(f"Cannot load {name}: it is a folder. Name a .tflite file in it.")
        with path.open("rb", buffering=0) as file, naming_file(name):
            if file.seekable():  # A large file of another kind is not worth reading.
                lookalikes.refuse(file.read(512))
                file.seek(0)
            data = file.readall()
    else:
        raise InputError(f"A model is a path or the file's bytes, not {type(source).__name__}.")
    return Contents(name, data, folder)


@contextlib.contextmanager
def naming_file(name: str) -> Iterator[None]:
    """Puts the file's name in front of what the lower layers find wrong with it."""
    try:
        yield
    except (FormatError, UnsupportedError) as error:
        raise type(error)(f"Cannot load {name}: {error}") from None


def write_atomically(path: Path, data: bytes | Writer) -> None:
    """Either the whole new file is there afterwards, or the old one still is.

    A pipe or a device cannot be replaced, so it is written to.
    """
    target = path.expanduser()
    write: Writer = data if callable(data) else lambda file: file.write(data)
    try:
        old = target.stat() if target.exists() else None
        if old is None or stat.S_ISREG(old.st_mode):
            _replace(Path(os.path.realpath(target)), write, old)
        else:
            with target.open("wb") as file:
                write(file)
    except OSError as error:  # It may name the temporary file, which the caller has never seen.
        raise OSError(error.errno, error.strerror or str(error), str(path)) from None


def _replace(target: Path, write: Writer, old: os.stat_result | None) -> None:
    if not target.parent.is_dir():
        raise OSError(errno.ENOENT, "There is no folder to write to")
    if target.is_symlink():
        raise OSError(errno.ELOOP, os.strerror(errno.ELOOP))
    # A rename asks only the folder for permission, and root needs none.
    if old and not (old.st_mode & 0o222 and os.access(target, os.W_OK)):
        raise OSError(errno.EACCES, "The file is read-only")
    partial = target.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with partial.open("xb") as file:
            if old:
                _inherit(partial, old)
            write(file)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def _inherit(path: Path, old: os.stat_result) -> None:
    with contextlib.suppress(OSError, AttributeError):  # Not everyone may give a file away.
        os.chown(path, old.st_uid, old.st_gid)
    path.chmod(stat.S_IMODE(old.st_mode))
