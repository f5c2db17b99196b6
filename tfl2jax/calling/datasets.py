"""Reads a data set, in whatever form the caller has it, as a stream of checked batches."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from tfl2jax.arrays import is_traced
from tfl2jax.calling import arguments, batching, streams
from tfl2jax.calling.streams import Indexed
from tfl2jax.errors import InputError
from tfl2jax.limits import ceil_div
from tfl2jax.model.plan import Plan
from tfl2jax.model.static import Input, Static

Batch = list[NDArray[Any] | None]
"""For each input that is given, `[samples, *the shape of one call]`."""

NEEDS_THE_HOST = "predict runs on the host. Under jit, vmap or grad, call the model."


def count_of(batch: Batch) -> int:
    return next(len(x) for x in batch if x is not None)


def sliced(batch: Batch, start: int, stop: int | None) -> Batch:
    return [None if x is None else x[start:stop] for x in batch]


def split(batch: Batch, size: int) -> Iterator[Batch]:
    return (sliced(batch, start, start + size) for start in range(0, count_of(batch), size))


def as_calls(inputs: Sequence[Input]) -> Batch:
    """From the inputs of a direct call that lead with a batch."""
    count = len(jax.tree.leaves(inputs)[0])
    calls = jax.tree.map(lambda x: np.asarray(x)[:, None], list(inputs))
    return [
        np.broadcast_to(x.value, (count, *x.shape)) if isinstance(x, Static) else x for x in calls
    ]


def with_equal_statics(plan: Plan, batch: Batch) -> Iterator[Batch]:
    """Cuts a batch wherever an input that sets a shape changes its value."""
    changes: set[int] = set()
    for x in itertools.compress(batch, plan.is_static):
        if x is not None:
            differs = (x[1:] != x[:-1]).any(axis=tuple(range(1, x.ndim)))
            changes.update(1 + np.flatnonzero(differs))
    for start, stop in itertools.pairwise([0, *sorted(changes), count_of(batch)]):
        yield sliced(batch, start, stop)


def first_sample(plan: Plan, batch: Batch) -> list[Input]:
    """What a program needs to know of the calls in a batch, from the first."""
    sample = batching.one_of(batch)
    for place, x in enumerate(batch):
        if plan.is_static[place] and x is not None and len(x):
            sample[place] = Static(x[0])
    return sample


def data_set(plan: Plan, positional: Sequence[Any], named: Mapping[str, Any]) -> "Samples | Stream":
    positional = list(map(_indexed, positional))
    named = {name: _indexed(value) for name, value in named.items()}
    values = *positional, *named.values()
    are_columns = all(_holds_samples(x) or isinstance(x, Indexed) for x in values)
    if are_columns and not (len(values) == 1 and _holds_records(plan, values[0])):
        columns = arguments.in_order(plan, positional, named)
        lazy = ((place, x) for place, x in enumerate(columns) if isinstance(x, Indexed) and x)
        if all(streams.is_sample(plan, place, x[0]) for place, x in lazy):
            return Samples(plan, columns)
    return Stream(plan, positional, named)


def _holds_records(plan: Plan, data: Any) -> bool:
    return isinstance(data, Indexed) and (not data or streams.is_record(plan, data[0]))


def _indexed(value: Any) -> Any:
    is_indexed = hasattr(value, "__len__") and hasattr(value, "__getitem__")
    if not is_indexed or _is_array(value) or isinstance(value, list | Mapping | str | bytes):
        return value
    try:
        len(value) and value[0]
    except NotImplementedError:  # PyTorch's iterable data sets inherit the method.
        return value
    return Indexed(value)


def _is_array(value: Any) -> bool:
    """A Hugging Face data set has a shape too, of its rows and columns."""
    return hasattr(value, "shape") and (hasattr(value, "dtype") or hasattr(value, "__array__"))


def _holds_samples(value: Any) -> bool:
    """Anything else that can be iterated yields batches or samples."""
    return isinstance(value, list) or _is_array(value) or not isinstance(value, Iterable)


class Samples:
    """Arrays, memory maps, lists or indexed data sets, which are only read a slice at a time."""

    def __init__(self, plan: Plan, columns: Sequence[Any], first_index: int = 0):
        if is_traced(*columns):
            raise InputError(NEEDS_THE_HOST)
        self.plan, self.first_index = plan, first_index
        self.columns = {place: x for place, x in enumerate(columns) if x is not None}
        self.shapes = {place: self._sample_shape(place, x) for place, x in self.columns.items()}
        counts = {plan.inputs[place].key: len(x) for place, x in self.columns.items()}
        if len(set(counts.values())) != 1:
            raise InputError(f"Every input needs the same number of samples, but got {counts}.")
        self.count = max(counts.values())
        if plan.settings.float_io and not first_index:
            self._check_ranges()

    def _check_ranges(self) -> None:
        """A stretch of odd samples is not a slip, so samples from all over are judged together."""
        picks = range(0, self.count, ceil_div(self.count, 16) or 1)
        for place in self.columns:
            spread = [self.read(pick, pick + 1)[place] for pick in picks]
            arguments.convert(self.plan, place, np.asarray(spread))

    def _sample_shape(self, place: int, column: Any) -> tuple[int, ...]:
        spec = self.plan.inputs[place]
        if not isinstance(column, list | Indexed):
            shape = tuple(getattr(column, "shape", ()))
        elif column:
            first = arguments.as_array(column[0], spec).shape
            return batching.sample_shape(self.plan, place, (len(column), *first), self.first_index)
        else:
            shape = 0, *self.plan.graph.tensors[spec.index].shape
        return batching.sample_shape(self.plan, place, shape)

    def read(self, start: int, stop: int) -> Batch:
        batch: Batch = [None] * len(self.plan.inputs)
        for place, column in self.columns.items():
            part = column[start:stop]
            if isinstance(column, list | Indexed):
                self._refuse_ragged(place, part, start)
            array = np.asarray(arguments.convert(self.plan, place, part, check_range=False))
            batch[place] = array.reshape(len(array), *self.shapes[place])
        return batch

    def batches(self, size: int) -> Iterator[Batch]:
        return (self.read(start, start + size) for start in range(0, self.count, size))

    def empty(self) -> Batch:
        return self.read(0, 0)

    def _refuse_ragged(self, place: int, samples: list[Any], start: int) -> None:
        spec = self.plan.inputs[place]
        shapes = (arguments.as_array(x, spec).shape for x in (*self.columns[place][:1], *samples))
        first = next(shapes, ())
        for index, shape in enumerate(shapes, self.first_index + start):
            if shape != first:
                raise ragged(f"the input {spec.key!r}", index, shape, first)


def ragged(what: str, index: int, shape: Sequence[int], first: Sequence[int]) -> InputError:
    return InputError(
        f"For {what}, sample {index} has the shape {list(shape)}, but those before it have "
        f"{list(first)}. Bring the samples to one shape, or call the model on each."
    )


class Stream:
    """The batches or samples of iterables: one that yields all the inputs, or one for each."""

    count = None

    def __init__(self, plan: Plan, positional: Sequence[Any], named: Mapping[str, Any]):
        self._plan, self._names = plan, list(named)
        self._iterables = [*positional, *named.values()]
        if any(_holds_samples(x) or isinstance(x, Mapping | str) for x in self._iterables):
            raise InputError(
                "predict takes an array or a list for each input, by position or by name, or else "
                "iterables that yield batches. It cannot take a dict, a string or a mix of the two."
            )

    def batches(self, size: int | None) -> Iterator[Batch]:
        """Without a size, as they come."""
        seen = 0
        for columns in streams.batches(self._plan, self._iterables, self._names, size):
            samples = Samples(self._plan, columns, seen)
            seen += samples.count
            # The work goes on while the next batch is drawn, and a generator may reuse its buffer.
            whole = [None if x is None else x.copy() for x in samples.read(0, samples.count)]
            yield from split(whole, size or samples.count or 1)

    def empty(self) -> Batch:
        columns: list[Any] = [None if optional else [] for optional in self._plan.is_optional]
        return Samples(self._plan, arguments.in_order(self._plan, columns, {})).empty()
