"""Reads and writes NumPy's .npy and .npz files."""

import contextlib
import functools
import re
import shutil
import tempfile
import warnings
import zipfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from tfl2jax.errors import InputError, listing
from tfl2jax.media.reading import reading
from tfl2jax.model import files

Arrays = list[NDArray[Any]]

_LONGEST_MEMBER_NAME = 200


def is_array_file(path: Path) -> bool:
    return path.suffix.lower() in (".npy", ".npz")


def read_arrays(paths: Sequence[Path], names: Mapping[str, int]) -> tuple[Arrays, dict[str, Any]]:
    """By position and by name. An archive without any name of the model's goes by position."""
    spellings = {_member_name(name): name for name in names} | {name: name for name in names}
    positional, named = [], dict[str, Any]()
    for path in paths:
        if isinstance(content := _read(path), np.ndarray):
            positional.append(content)
        elif content.keys() & spellings.keys():
            for key, array in content.items():
                if named.setdefault(spellings.get(key, key), array) is not array:
                    raise InputError(f"{str(path)!r} gives {key!r} a second time.")
        else:
            if len(content) > 1 and not all(re.fullmatch(r"(arr|output)_\d+", k) for k in content):
                warnings.warn(
                    f"Taking {listing(content)} in that order, since the model's names are "
                    f"{listing(names)}.",
                    stacklevel=2,
                )
            positional += content.values()
    return positional, named


def _read(path: Path) -> NDArray[Any] | dict[str, NDArray[Any]]:
    with reading(path):
        with path.open("rb") as file:
            if not file.read(len(npy.MAGIC_PREFIX)).startswith((npy.MAGIC_PREFIX, b"PK")):
                raise ValueError("it is no .npy or .npz file. Save its values with numpy.save.")
        if isinstance(content := np.load(path, mmap_mode="r"), np.ndarray):
            return content
        with content:
            members = dict(content)
        if others := [key for key, x in members.items() if not isinstance(x, np.ndarray)]:
            raise ValueError(f"it holds {listing(others)}, where only arrays belong.")
        return members


def _member_name(name: str) -> str:
    """Whoever unpacks an archive gets a file of this name."""
    return re.sub(r"[^\w:#-]", "_", name)[-_LONGEST_MEMBER_NAME:]


def _savable(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """A .npy file cannot name the types that NumPy lacks, such as bfloat16 and int4."""
    if issubclass(dtype.type, np.number | np.bool_ | np.str_):
        return dtype
    if dtype.hasobject:
        raise InputError("A .npy file cannot hold these strings. Run the model from Python.")
    return np.dtype(np.int8 if "int" in dtype.name else np.float32)


class Spool:
    """An array that grows along axis 0 in a temporary file, so that its size costs no memory."""

    def __init__(self, name: str, file: IO[bytes], first: NDArray[Any]):
        self.name, self._file, self.shape = name, file, first.shape
        self.dtype = _savable(first.dtype)
        self._write(first)

    def _write(self, part: NDArray[Any]) -> None:
        self._file.write(part.astype(self.dtype, copy=False).tobytes())
        self._file.flush()

    def extend(self, part: NDArray[Any]) -> None:
        if part.shape[1:] != self.shape[1:]:
            raise InputError(
                f"For the output {self.name!r}, sample {self.shape[0]} has the shape "
                f"{list(part.shape[1:])}, but those before it have {list(self.shape[1:])}. Run "
                "the samples of each shape apart."
            )
        self._write(part)
        self.shape = self.shape[0] + len(part), *self.shape[1:]

    def mapped(self) -> NDArray[Any]:
        if 0 in self.shape:
            return np.empty(self.shape, self.dtype)
        return np.asarray(np.memmap(self._file, self.dtype, "r")).reshape(self.shape)

    def save(self, file: IO[bytes]) -> None:
        header = {"descr": self.dtype.str, "fortran_order": False, "shape": self.shape}
        npy.write_array_header_1_0(file, header)
        self._file.seek(0)
        shutil.copyfileobj(self._file, file)


@contextlib.contextmanager
def spooled(
    names: Sequence[str], parts: Iterable[Sequence[NDArray[Any]]], folder: Path | None
) -> Iterator[list[Spool]]:
    """Joins the parts of each output."""
    with contextlib.ExitStack() as stack:
        parts = iter(parts)
        spools = [
            Spool(name, stack.enter_context(tempfile.TemporaryFile(dir=folder)), first)
            for name, first in zip(names, next(parts), strict=True)
        ]
        for part in parts:
            for spool, array in zip(spools, part, strict=True):
                spool.extend(array)
        yield spools


def write_arrays(path: Path, spools: Sequence[Spool]) -> None:
    is_archive = path.suffix.lower() == ".npz"
    write = functools.partial(_write_archive, spools) if is_archive else spools[0].save
    files.write_atomically(path, write)


def _write_archive(spools: Sequence[Spool], file: IO[bytes]) -> None:
    members = [_member_name(spool.name) for spool in spools]
    if len(set(members)) < len(members):
        members = [f"output_{place}" for place in range(len(members))]
    with zipfile.ZipFile(file, "w") as archive:
        for member, spool in zip(members, spools, strict=True):
            with archive.open(f"{member}.npy", "w", force_zip64=True) as entry:
                spool.save(entry)
