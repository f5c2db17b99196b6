"""Reads the names of a model's classes, as editors, spreadsheets and training tools save them."""

import contextlib
import csv
import itertools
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

_NAMES = "displayname classname labelname name label labels class category".split()
_NUMBERS = [*"index idx classid labelid id number label class".split(), ""]
"""Headings, the likeliest first. That of pandas's index is blank."""
_MOST_TITLE_LINES = 8
_NUMBERED = re.compile(r'"?(\d{1,9})"?(?:\s*[,;:\t]\s*|\s+)(.*)')
_QUOTED = re.compile(r'"((?:[^"]|"")*)"')


def as_labels(given: Labels) -> list[str]:
    if isinstance(given, str | os.PathLike):
        return read_labels(Path(given).expanduser())
    return _by_number(given) if isinstance(given, Mapping) else list(map(str, given))


def read_labels(path: Path) -> list[str]:
    """One a line, perhaps after its number, a table or JSON. A blank line is a nameless class."""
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
        lines = [line.decode().strip(" ") for line in text.encode().splitlines()]
        if not (labels := _of_table(lines) or _of_list(lines)):
            raise ValueError("it holds no labels.")
        return labels


def _of_table(lines: Sequence[str]) -> list[str] | None:
    """From the heading on, which may stand below a title."""
    for start, separator in itertools.product(range(min(len(lines), _MOST_TITLE_LINES)), ",;\t|"):
        text = (line + "\n" for line in lines[start:])
        rows = csv.reader(text, delimiter=separator, skipinitialspace=True)
        heading = [re.sub(r"[\W_]", "", cell).lower() for cell in next(rows)]
        name, number = (next(filter(heading.__contains__, x), None) for x in (_NAMES, _NUMBERS))
        if name and len(heading) > 1:
            table = [dict(zip(heading, map(str.strip, row), strict=False)) for row in rows]
            table = [row for row in table if any(row.values())]
            numbers = [row.get(number or "", "").removesuffix(".0") for row in table]
            names = [row.get(name, "") for row in table]
            is_numbered = "0" in numbers and all(map(str.isdecimal, numbers))
            return _by_number(dict(zip(numbers, names, strict=True))) if is_numbered else names
    return None


def _of_list(lines: Sequence[str]) -> list[str]:
    """Numbers count only if they rise from 0, since labels may well start with one."""
    lines = [line.strip().rstrip(",;\t ") for line in lines]
    while lines and not lines[-1]:
        lines.pop()
    rows = [match for line in lines if (match := _NUMBERED.fullmatch(line))]
    numbers = [int(row[1]) for row in rows]
    if len(rows) == sum(map(bool, lines)) > 1 and not numbers[0] and numbers == sorted({*numbers}):
        return _by_number({row[1]: _unquoted(row[2]) for row in rows})
    return list(map(_unquoted, lines))


def _unquoted(cell: str) -> str:
    return match[1].replace('""', '"').strip() if (match := _QUOTED.fullmatch(cell)) else cell


def _by_number(names: Mapping[Any, Any]) -> list[str]:
    if not all(str(key).isdecimal() and int(key) < limits.TENSORS for key in names):
        raise InputError("Labels in a mapping need the numbers of their classes as keys.")
    numbered = {int(key): str(name) for key, name in names.items()}
    return [numbered.get(number, "") for number in range(max(numbered, default=-1) + 1)]
