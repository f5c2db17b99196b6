"""Opens what the caller names as a model, and writes files."""

import contextlib
import os
import shutil
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO

from tfl2jax import formats
from tfl2jax.errors import FormatError, InputError, UnsupportedError
from tfl2jax.formats import lookalikes
from tfl2jax.ir import Module

Source = str | os.PathLike[str] | bytes | bytearray | memoryview


def read_source(source: Source) -> tuple[str, Module]:
    """What to call the model in messages, and its contents, which no longer depend on the file."""
    if isinstance(source, bytes | bytearray | memoryview):
        name, data, folder = "the model", bytes(source), None
    elif isinstance(source, str | os.PathLike):
        path = Path(source).expanduser()
        name, folder = repr(str(path)), path.parent
        if path.is_dir():
            raise FormatError(f"Cannot load {name}: it is a folder. Name a .tflite file in it.")
        with path.open("rb", buffering=0) as file, blaming(name):
            if file.seekable():  # A large file of another kind is not worth reading.
                lookalikes.refuse(file.read(512))
                file.seek(0)
            data = file.readall()
    else:
        raise InputError(f"A model is a path or the file's bytes, not {type(source).__name__}.")
    with blaming(name):
        return name, formats.read(data, folder)


@contextlib.contextmanager
def blaming(name: str) -> Iterator[None]:
    """Puts the file's name in front of what the lower layers find wrong with it."""
    try:
        yield
    except (FormatError, UnsupportedError) as error:
        raise type(error)(f"Cannot load {name}: {error}") from None


def write_atomically(path: Path, data: bytes | Callable[[IO[bytes]], object]) -> None:
    """Either the whole new file is there afterwards, or the old one still is."""
    target = path.expanduser().resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"There is no folder {str(target.parent)!r} to write to.")
    partial = target.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with partial.open("xb") as file:
            data(file) if callable(data) else file.write(data)
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, partial)
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)
