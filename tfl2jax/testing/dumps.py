"""Reads a tensor's values as devices dump them: raw bytes, text, or an array in C."""

import json
import math
import re
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tfl2jax.errors import InputError
from tfl2jax.media.reading import reading
from tfl2jax.model.specs import TensorSpec

_TEXT = ".csv .tsv .txt .json .c .cc .cpp .h .hpp .inc".split()
_RAW = ".bin .raw".split()
SUFFIXES = [*_TEXT, *_RAW, *".dat .dump .out .int8 .uint8 .int16 .f32".split()]

_COMMENTS = re.compile(r"/\*.*?(?:\*/|\Z)|(?://|#).*?$", re.DOTALL | re.MULTILINE)
_ARRAY_START = re.compile(r"=\s*\{")
_BYTE_TYPE = re.compile(r"\b(?:char|u?int8_t|byte)\b")
_NUMBER = re.compile(
    r"([-+]?(?:0x[\da-f]+|(?:\d+(?:\.\d*)?|\.\d+)(?:e[-+]?\d+)?|nan|inf(?:inity)?))[ful]{0,3}", re.I
)
_CELL = re.compile(r"""[^\s,;|\[\]{}()"']+""")
_ROW_NUMBER_HEADINGS = re.compile(r"""["']?(?:|i|n|id|idx|index|row|sample)["']?\s*[,;\t|]""", re.I)


def read_dump(path: Path, spec: TensorSpec, size: int | None) -> NDArray[Any]:
    """All its values, in one row. `size` is that of one sample, if it is known."""
    with reading(path):
        if path.suffix.lower() == ".npy":
            return np.asarray(np.load(path, mmap_mode="r")).reshape(-1)
        content = path.read_bytes()
        text = _as_text(content, path.suffix.lower())
        if text is None:
            return _of_bytes(content, spec)
        text = _COMMENTS.sub(lambda comment: "\n" * comment[0].count("\n"), text)
        return _of_c(text, spec) if _ARRAY_START.search(text) else _of_table(text, spec, size)


def read_samples(path: Path, spec: TensorSpec) -> NDArray[Any]:
    """`[samples, *shape]`. A free batch counts as 1, and a free length takes the whole file."""
    shape = [
        1 if size is None and not axis and spec.shape[1:] else size
        for axis, size in enumerate(spec.shape)
    ]
    size, is_free = math.prod(filter(None, shape)), None in shape
    if shape.count(None) > 1:
        raise InputError(f"{str(path)!r} cannot say which sizes {spec} has. Use a .npy file.")
    values = read_dump(path, spec, None if is_free else size)
    if not values.size or values.size % size:
        raise InputError(
            f"{str(path)!r} has {counted(values.size, spec)}, but each sample of {spec} has "
            f"{counted(size, spec)}."
        )
    return values.reshape(1 if is_free else -1, *(-1 if n is None else n for n in shape))


def counted(values: int, spec: TensorSpec) -> str:
    return f"{values:,} values" + f" ({values * spec.dtype.itemsize:,} bytes)" * (
        spec.dtype.itemsize > 1
    )


def _as_text(content: bytes, suffix: str) -> str | None:
    """The suffix decides, or else whether it looks like lines of numbers."""
    if suffix in _TEXT:
        return content.decode(json.detect_encoding(content), errors="replace")
    is_printable = re.fullmatch(rb"(?:\xef\xbb\xbf)?[\t\r\n -~]*", content)
    if suffix not in _RAW and is_printable and re.search(rb"\d[\s,;]+[-\d]", content):
        return content.decode("utf-8-sig")
    return None


def _of_bytes(content: bytes, spec: TensorSpec) -> NDArray[Any]:
    if spec.dtype.hasobject or re.fullmatch("u?int[24]", spec.dtype.name):
        raise ValueError(f"raw bytes cannot stand for {spec}. Save it with numpy.save.")
    if len(content) % spec.dtype.itemsize:
        raise ValueError(
            f"it has {len(content):,} bytes, but each value of {spec} has {spec.dtype.itemsize}."
        )
    return np.frombuffer(content, spec.dtype)


def _of_c(text: str, spec: TensorSpec) -> NDArray[Any]:
    """An array of bytes, as `xxd -i` writes one, holds the tensor's memory."""
    before, *arrays = _ARRAY_START.split(text)
    if len(arrays) > 1:
        raise ValueError(f"it has {len(arrays)} arrays. Keep one in each file.")
    lines = arrays[0].partition(";")[0].splitlines()
    values = _numbers(list(map(_CELL.findall, lines)), 1 + before.count("\n"))
    if _BYTE_TYPE.search(before.rpartition(";")[2]) and values.dtype.kind == "i":
        return _of_bytes(values.astype(np.uint8).tobytes(), spec)
    return _typed(values, spec, is_hex="0x" in arrays[0].lower())


def _of_table(text: str, spec: TensorSpec, size: int | None) -> NDArray[Any]:
    if re.search(r"\d\"?[;\t]\s*\"?[-\d]", text) and not re.search(r"\d,\d+,", text):
        text = re.sub(r"(?<=\d),(?=\d)", ".", text)  # As spreadsheets in much of Europe have it.
    lines = text.replace("\u2212", "-").splitlines()
    rows = list(map(_CELL.findall, lines))
    start = next((n for n, row in enumerate(rows) if _holds_values(row)), 0)
    heading = next((line for line in reversed(lines[:start]) if line.strip()), None)
    if _is_heading(rows[start:], size):
        heading, start = lines[start], start + 1
    rows = rows[start:]
    if heading and _ROW_NUMBER_HEADINGS.match(heading) and _counts_up([r[0] for r in rows if r]):
        rows = [row[1:] for row in rows]
    return _typed(_numbers(rows, 1 + start), spec, is_hex="0x" in text.lower())


def _holds_values(row: Sequence[str]) -> bool:
    """Also with a slip in it, which must not pass for a heading. That may number its columns."""
    numbers = list(filter(_NUMBER.fullmatch, row))
    return 2 * len(numbers) > len(row) and (len(numbers) == len(row) or not _counts_up(numbers))


def _counts_up(cells: Sequence[str]) -> bool:
    return any(list(cells) == list(map(str, range(n, n + len(cells)))) for n in (0, 1))


def _is_heading(rows: Sequence[Sequence[str]], size: int | None) -> bool:
    """pandas numbers the columns of an array. Where a sample could be meant, this says so."""
    if not (any(rows[1:]) and rows[0][:1] == ["0"] and _counts_up(rows[0])):
        return False
    widths = {len(row) for row in rows[1:] if row}
    if widths == {len(rows[0]) + 1}:
        return True
    if not size or sum(map(len, rows[1:])) % size or widths != {len(rows[0])}:
        return False
    if len(rows[0]) % size:
        return True
    if size > 3:
        warnings.warn("Taking the first row, 0, 1, 2 and so on, for a heading.", stacklevel=1)
    return size > 3


def _numbers(rows: Sequence[Sequence[str]], first_line: int) -> NDArray[Any]:
    numbers = list[int | float]()
    for line, row in enumerate(rows, first_line):
        for cell in row:
            if not (match := _NUMBER.fullmatch(cell)):
                raise ValueError(f"line {line} has {cell[:40]!r}, where a number belongs.")
            number = match[1].lower()
            is_whole = number.lstrip("+-").isdecimal()
            numbers.append(
                int(number, 16) if "x" in number else int(number) if is_whole else float(number)
            )
    return np.array(numbers)


def _typed(values: NDArray[Any], spec: TensorSpec, *, is_hex: bool) -> NDArray[Any]:
    """Hexadecimal numbers are bits. Fractions for an integer tensor stay, as its real values."""
    if is_hex and values.dtype.kind in "iu" and not (values >> 8 * spec.dtype.itemsize > 0).any():
        return values.astype(f"u{spec.dtype.itemsize}").view(spec.dtype)
    with np.errstate(all="ignore"):
        cast = values.astype(spec.dtype)
    if "float" in spec.dtype.name or (cast == values).all():
        return cast
    if (values == np.rint(values)).all():
        raise ValueError(f"it has {values[cast != values][0]:g}, which {spec} cannot hold.")
    return values
