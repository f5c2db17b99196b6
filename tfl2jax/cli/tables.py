"""Writes the rows of a run over files, as they come."""

import contextlib
import csv
import json
import math
import re
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tfl2jax.cli import arrays
from tfl2jax.errors import printable
from tfl2jax.media.predicting import FileRun
from tfl2jax.media.rows import Row

Write = Callable[[Row], object]

_WIDEST = 2**13
"""An output with more values is one cell, since spreadsheets have only so many columns."""
_FORMULA = re.compile(r"\s*[=+\-@\uff1d\uff0b\uff0d\uff20]|[\t\r\n]")
_TEXTS = "path", "label", "error"


def _as_json(value: Any) -> Any:
    """Strict JSON has no NaN or infinity."""
    if isinstance(value, np.ndarray):
        return _as_json(value.tolist())
    if isinstance(value, list):
        return list(map(_as_json, value))
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    return str(value) if isinstance(value, complex) else None if _is_odd(value) else value


def _is_odd(value: Any) -> bool:
    return isinstance(value, float) and not math.isfinite(value)


def _cell(value: Any) -> Any:
    """A spreadsheet takes an apostrophe to mean text, where it would see a formula."""
    if isinstance(value, np.ndarray | bytes):
        value = json.dumps(_as_json(value)) if np.ndim(value) else _as_json(value)
    if isinstance(value, str):
        return f"'{value}" if _FORMULA.match(value) else value
    return f"{value:.9g}" if isinstance(value, float) else value


@contextlib.contextmanager
def _as_csv(path: Path, run: FileRun) -> Iterator[Write]:
    """Excel needs the byte-order mark to read UTF-8."""
    sizes = {name: run.describer.size_of(name) or 1 for name in run.describer.others}
    wide = {name: size for name, size in sizes.items() if 1 < size <= _WIDEST}
    columns = *run.columns, *sizes, "error"

    def cells(row: Row, name: str) -> Sequence[Any]:
        if name not in wide:
            return [row.get(name)]
        return np.ravel(row[name]).tolist() if name in row else [None] * wide[name]

    with path.open("w", 1, "utf-8-sig", "backslashreplace", newline="") as file:
        table = csv.writer(file)
        table.writerow(
            _cell(f"{name}_{n}" if name in wide else name)
            for name in columns
            for n in range(wide.get(name, 1))
        )
        yield lambda row: table.writerow(_cell(x) for name in columns for x in cells(row, name))


@contextlib.contextmanager
def _as_json_lines(path: Path, _: FileRun) -> Iterator[Write]:
    with path.open("w", 1, "ascii") as file:
        yield lambda row: print(json.dumps({k: _as_json(x) for k, x in row.items()}), file=file)


@contextlib.contextmanager
def _as_archive(path: Path, run: FileRun) -> Iterator[Write]:
    """One array a column. It is written at the end, also that of a run which is interrupted."""
    short: dict[str, list[Any]] = {name: [] for name in (*run.columns, "error")}
    spools: dict[str, arrays.Spool] = {}
    with contextlib.ExitStack() as stack:

        def spool(name: str, first: Any) -> arrays.Spool:
            return arrays.Spool(
                name, stack.enter_context(tempfile.TemporaryFile(dir=path.parent)), first
            )

        def fill_up(own: arrays.Spool) -> None:
            for _ in range(len(short["path"]) - own.shape[0]):
                own.extend(
                    np.full((1, *own.shape[1:]), np.nan if own.dtype.kind == "f" else 0, own.dtype)
                )

        def write(row: Row) -> None:
            for name in run.describer.others.keys() & row.keys():
                values = np.asarray(row[name])[None]
                if name not in spools:
                    spools[name] = spool(name, values[:0])
                fill_up(spools[name])
                spools[name].extend(values)
            for name, column in short.items():
                blank = "" if name in _TEXTS else -1 if name == "index" else np.nan
                column.append(blank if row.get(name) is None else row[name])

        try:
            yield write
        finally:
            for own in spools.values():
                fill_up(own)
            columns = [spool(name, np.array(column)) for name, column in short.items()]
            arrays.write_arrays(path, [*columns, *spools.values()])


@contextlib.contextmanager
def printed() -> Iterator[Write]:
    def shown(value: Any) -> str:
        if isinstance(value, np.ndarray):
            return f"{value.dtype}{list(value.shape)}"
        return f"{value:.4g}" if isinstance(value, float) else printable(str(value))

    yield lambda row: print(*(shown(x) for x in row.values() if x is not None), sep="\t")


WRITERS = {".csv": _as_csv, ".jsonl": _as_json_lines, ".npz": _as_archive}
