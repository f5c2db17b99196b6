"""Lists the files that a folder, a pattern or some paths stand for."""

import errno
import glob
import os
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from tfl2jax.errors import InputError

Paths = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]


def find_files(source: Paths, suffixes: Collection[str]) -> list[str]:
    """Sorted. A file that is named counts whatever its suffix, and among others even if missing."""
    if isinstance(source, str | os.PathLike):
        found = sorted(set(_expanded(name := os.path.expanduser(source), suffixes)))
        if found == [name] and not os.path.lexists(name):
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), name)
        return found
    names = map(os.path.expanduser, source)
    return sorted({path for name in names for path in _expanded(name, suffixes)})


def is_pattern(name: str | os.PathLike[str]) -> bool:
    return not os.path.lexists(name) and any(sign in os.fspath(name) for sign in "*?[")


def _expanded(name: str, suffixes: Collection[str]) -> list[str]:
    if not (is_pattern(name) or os.path.isdir(name)):
        return [name]
    matches = glob.glob(name, recursive=True) if is_pattern(name) else [name]
    paths = (
        path for match in matches for path in (_below(match) if os.path.isdir(match) else [match])
    )
    # A folder that cannot be read stays, so that it gets its row.
    found = [path for path in paths if Path(path).suffix.lower() in suffixes or os.path.isdir(path)]
    if not found:
        raise InputError(f"{name!r} has no file that ends in {', '.join(suffixes)}.")
    return found


def _below(folder: str) -> Iterator[str]:
    """Without what is hidden, such as the `._` files of macOS. A linked folder is read once."""
    unread, seen = list[OSError](), set[str]()
    for parent, folders, names in os.walk(folder, onerror=unread.append, followlinks=True):
        is_new = (real := os.path.realpath(parent)) not in seen
        seen.add(real)
        folders[:] = sorted(name for name in folders if is_new and not name.startswith("."))
        yield from (os.path.join(parent, x) for x in names if is_new and not x.startswith("."))
    yield from (error.filename for error in unread)
