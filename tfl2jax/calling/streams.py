"""Tells what the items of an iterable are: batches or single samples, of which inputs."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from tfl2jax.calling import arguments, batching
from tfl2jax.errors import InputError, listing
from tfl2jax.model.plan import Plan

Columns = list[Any]
"""A value for each input, or `None` for an optional one."""

_GATHERED_SAMPLES, _GATHERED_BYTES = 1024, 2**24


class Indexed:
    """A data set that has only `__len__` and `__getitem__`, with slices and iteration added."""

    def __init__(self, data: Any):
        self._data = data

    def __len__(self) -> int:
        return len(self._data)

    def __getitem__(self, index: Any) -> Any:
        picked = range(len(self))[index]
        if isinstance(picked, int):
            return _kept(self._data[picked])
        return [_kept(self._data[place]) for place in picked]

    def __iter__(self) -> Iterator[Any]:
        return map(self._data.__getitem__, range(len(self)))


def _kept(value: Any) -> Any:
    """A copy, since a source may fill the same buffer again."""
    return np.asarray(value).copy() if hasattr(value, "__array__") else value


def is_sample(plan: Plan, place: int, value: Any) -> bool:
    """Whether it has too few axes to be a batch."""
    declared = plan.inputs[place].shape
    rank = (
        value.ndim if hasattr(value, "ndim") else arguments.as_array(value, plan.inputs[place]).ndim
    )
    return bool(rank == len(declared) - batching.leads_with_batch(declared))


def batches(
    plan: Plan, iterables: Sequence[Iterable[Any]], names: Sequence[str], most: int | None
) -> Iterator[Columns]:
    """Single samples are gathered into lists, of at most so many."""
    gathered: list[Columns] = []

    def flushed() -> Iterator[Columns]:
        if gathered:
            columns = [None if x[0] is None else list(x) for x in zip(*gathered, strict=True)]
            gathered.clear()
            yield columns

    try:
        for columns in _items(plan, iterables, names):
            given = [(place, x) for place, x in enumerate(columns) if x is not None]
            if not all(is_sample(plan, *pair) for pair in given):
                yield from flushed()
                yield columns
                continue
            gathered.append(list(map(_kept, columns)))
            size = sum(getattr(x, "nbytes", 0) for x in gathered[-1]) * len(gathered)
            if len(gathered) >= (most or _GATHERED_SAMPLES) or (
                not most and size >= _GATHERED_BYTES
            ):
                yield from flushed()
    except Exception:
        yield from flushed()  # What came before the error still counts.
        raise
    yield from flushed()


def _items(
    plan: Plan, iterables: Sequence[Iterable[Any]], names: Sequence[str]
) -> Iterator[Columns]:
    missing, unnamed = object(), len(iterables) - len(names)
    for seen, items in enumerate(itertools.zip_longest(*iterables, fillvalue=missing)):
        if any(item is missing for item in items):
            raise InputError(f"One input's iterable ended after {seen} items, before the others.")
        if len(items) == unnamed == 1:
            yield _of_record(plan, items[0])
        else:
            yield arguments.in_order(
                plan, items[:unnamed], dict(zip(names, items[unnamed:], strict=True))
            )


def _of_record(plan: Plan, item: Any) -> Columns:
    """From an item that stands for all the inputs."""
    required = plan.is_optional.count(False)
    if isinstance(item, Mapping):
        if len(item) == required == 1:
            return arguments.in_order(plan, list(item.values()), {})
        if len(item) > required and not item.keys() <= plan.input_names.keys():
            raise _further_columns(plan, item)
        return arguments.in_order(plan, (), item)
    if not is_record(plan, item):
        return arguments.in_order(plan, [item], {})
    if len(item) > len(plan.inputs):
        picked = "item[0]" if required == 1 else f"item[:{required}]"
        raise InputError(
            f"Each item has {len(item)} parts, such as samples and their labels, but the model "
            f"takes {required}. Leave the others out: model.predict({picked} for item in data)"
        )
    return arguments.in_order(plan, item, {})


def is_record(plan: Plan, item: Any) -> bool:
    """A list holds samples, unless it looks like one that PyTorch's loaders make of a tuple."""
    if not isinstance(item, list):
        return isinstance(item, tuple | Mapping)
    required = [place for place, is_optional in enumerate(plan.is_optional) if not is_optional]
    if len(required) != 1 or not (item and hasattr(item[0], "shape")):
        return len(required) > 1
    if any(len(getattr(x, "shape", ())) != len(item[0].shape) for x in item):
        return True
    # A sample may come with its leading 1.
    return not is_sample(plan, required[0], item[0]) and (len(item) == 1 or len(item[0]) != 1)


def _further_columns(plan: Plan, item: Mapping[Any, Any]) -> InputError:
    """Without the inputs' names, the likeliest columns are the largest."""
    required = plan.is_optional.count(False)
    named = [name for name in item if name in plan.input_names]
    largest = sorted(item, key=lambda name: -np.size(np.asarray(item[name], object)))[:required]
    picks = [f"item[{x!r}]" for x in item if x in (named if len(named) == required else largest)]
    if required == 1:
        picked = picks[0]
    elif len(named) == required:
        picked = f"{{name: item[name] for name in {named}}}"
    else:
        picked = f"({', '.join(picks)})"
    return InputError(
        f"Each item has the columns {listing(item)}, but the model takes {required}. Leave the "
        f"others out: model.predict({picked} for item in data)"
    )
