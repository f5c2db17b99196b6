"""Reads the names of a model's classes, as editors, spreadsheets and training tools save them."""

import contextlib
import csv
import json
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from tfl2jax import limits
from tfl2jax.errors import InputError
from tfl2jax.media.reading import reading

Labels = str | os.PathLike[str] | Iterable[str] | Mapping[Any, str]

_NUMBERED = re.compile(r'"?(\d{1,9})"?(?:\s*([,;:\t])\s*|\s+)(.*)')
_QUOTED = re.compile(r'"((?:[^"]|"")*)"')


def as_labels(given: Labels) -> list[str]:
    if isinstance(given, str | os.PathLike):
        return read_labels(Path(given).expanduser())
    return _by_number(given) if isinstance(given, Mapping) else list(map(str, given))


def read_labels(path: Path) -> list[str]:
    """One a line, perhaps after its number, or JSON. A blank line is a class without a name."""
    with reading(path):
        content = path.read_bytes()
        try:
            text = content.decode(json.detect_encoding(content))
        except UnicodeDecodeError:
            raise ValueError("it is not Unicode text. Save it as UTF-8.") from None
        with contextlib.suppress(json.JSONDecodeError):
            if isinstance(listed := json.loads(text), list | dict):
                return as_labels(listed)
        # A string would also be split at form feeds and the like, which would shift the classes.
        lines = [line.decode().strip().rstrip(",;\t ") for line in text.encode().splitlines()]
        while lines and not lines[-1]:
            lines.pop()
        if not lines:
            raise ValueError("it holds no labels.")
        return _numbered([line for line in lines if line]) or list(map(_unquoted, lines))


def _numbered(lines: Sequence[str]) -> list[str] | None:
    """Numbers count only if they rise from 0, since labels may well start with one."""
    heading = "" if _NUMBERED.fullmatch(lines[0]) else lines[0]
    rows = [match for line in lines[bool(heading) :] if (match := _NUMBERED.fullmatch(line))]
    numbers = [int(row[1]) for row in rows]
    if (
        len(rows) < max(len(lines) - bool(heading), 2)
        or numbers[0]
        or numbers != sorted({*numbers})
    ):
        return None

    def name(separator: str | None, rest: str) -> str:
        """Of several columns, the last."""
        if separator and heading.count(separator) > 1:
            return next(csv.reader([rest], delimiter=separator), [""])[-1].strip()
        return _unquoted(rest)

    return _by_number({row[1]: name(row[2], row[3]) for row in rows})


def _unquoted(cell: str) -> str:
    return match[1].replace('""', '"').strip() if (match := _QUOTED.fullmatch(cell)) else cell


def _by_number(names: Mapping[Any, Any]) -> list[str]:
    if not all(str(key).isdecimal() and int(key) < limits.TENSORS for key in names):
        raise InputError("Labels in a mapping need the numbers of their classes as keys.")
    numbered = {int(key): str(name) for key, name in names.items()}
    return [numbered.get(number, "") for number in range(max(numbered, default=-1) + 1)]
