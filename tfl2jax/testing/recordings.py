"""Tells which tensor each recorded array or file stands for."""

import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from tfl2jax.api.model import Model, plan_of
from tfl2jax.errors import InputError, listing
from tfl2jax.model.plan import find_tensors

Recordings = dict[int, Any]
"""An array or a path, by the index of its tensor."""


def as_path(value: Any, *, may_be_text: bool = False) -> Path | None:
    is_path = isinstance(value, os.PathLike) or (isinstance(value, str) and not may_be_text)
    return Path(value).expanduser() if is_path else None


def recordings(model: Model, expected: Any) -> Recordings:
    """From the outputs in order, a mapping from tensors, or a folder of files named for theirs."""
    count, takes_text = len(model.outputs), any(spec.dtype.hasobject for spec in model.outputs)
    if (path := as_path(expected, may_be_text=takes_text)) and path.is_dir():
        files = sorted(x for x in path.iterdir() if x.is_file() and not x.name.startswith("."))
        return by_tensor(model, ((name_of(model, file), file) for file in files))
    if isinstance(expected, Mapping):
        return by_tensor(model, expected.items())
    arrays = expected if (count > 1 and not path) or isinstance(expected, tuple) else [expected]
    if len(arrays) != count:
        raise InputError(f"expected= needs {count} outputs, but has {len(arrays)}.")
    return {spec.index: x for spec, x in zip(model.outputs, arrays, strict=True)}


def by_tensor(model: Model, named: Iterable[tuple[str | int, Any]]) -> Recordings:
    plan, found = plan_of(model), Recordings()
    for name, value in named:
        (index,) = find_tensors(plan.blueprint, plan.settings.signature, [name], "outputs")
        if index in found:
            raise InputError(f"{name!r} gives tensor {index} a second time.")
        found[index] = value
    if not found:
        raise InputError("expected= holds no tensors.")
    return found


def name_of(model: Model, file: Path) -> str | int:
    """The index in a file's name, or the key that it spells with whatever a name cannot hold."""
    if number := re.fullmatch(r"(?:t|tensor[-_ ]?)?(\d+)", file.stem, re.IGNORECASE):
        return file.stem if file.stem in model.tensors else int(number[1])
    names = {*model.tensors, *plan_of(model).output_names}
    alike = [name for name in names if _letters(name) == _letters(file.stem)]
    if len(alike) > 1 and file.stem not in names:
        raise InputError(f"{file.name!r} could be any of {listing(alike)}. Name it by its index.")
    return alike[0] if len(alike) == 1 else file.stem


def _letters(name: str) -> str:
    return re.sub(r"[\W_]+", "_", name).strip("_")
