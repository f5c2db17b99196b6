"""Reads a data set, in whatever form the caller has it, as a stream of checked batches."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tfl2jax.arrays import is_traced
from tfl2jax.errors import InputError
from tfl2jax.model import arguments, batching
from tfl2jax.model.plan import Plan

Batch = list[NDArray[Any] | None]
"""For each input that is given, `[samples, *the shape of one call]`."""


def holds_samples(value: Any) -> bool:
    """Anything else that can be iterated yields batches."""
    return isinstance(value, list) or hasattr(value, "shape") or not isinstance(value, Iterable)


class Samples:
    """Arrays, memory maps or lists, which are only read a slice at a time."""

    def __init__(self, plan: Plan, columns: Sequence[Any], first_index: int = 0):
        if is_traced(*columns):
            raise InputError("predict runs on the host. Under jit, vmap or grad, call the model.")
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
        picks = range(0, self.count, -(-self.count // 16) or 1)
        for place in self.columns:
            spread = [self.read(pick, pick + 1)[place] for pick in picks]
            arguments.convert(self.plan, place, np.asarray(spread))

    def _sample_shape(self, place: int, column: Any) -> tuple[int, ...]:
        spec = self.plan.inputs[place]
        if not isinstance(column, list):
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
            if isinstance(column, list):
                self._refuse_ragged(place, part, start)
            array = np.asarray(arguments.convert(self.plan, place, part, check_range=False))
            batch[place] = array.reshape(len(array), *self.shapes[place])
        return batch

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


def stream(plan: Plan, positional: Sequence[Any], named: Mapping[str, Any]) -> Iterator[Batch]:
    """The batches of iterables: one that yields all the inputs, or one for each."""
    given = [*positional, *named.values()]
    if any(map(holds_samples, given)) or any(isinstance(x, Mapping | str) for x in given):
        raise InputError(
            "predict takes an array or a list for each input, by position or by name, or else "
            "iterables that yield batches. It cannot take a dict, a string or a mix of the two."
        )
    seen, missing = 0, object()
    for items in itertools.zip_longest(*given, fillvalue=missing):
        if any(item is missing for item in items):
            raise InputError(f"One input's iterable ended after {seen} samples, before the others.")
        by_position, by_name = (
            items[: len(positional)],
            dict(zip(named, items[len(positional) :], strict=True)),
        )
        if len(given) == len(positional) == 1:
            several = sum(not optional for optional in plan.is_optional) > 1
            if isinstance(items[0], Mapping):
                by_position, by_name = (), dict(items[0])
            elif isinstance(items[0], tuple) or (several and isinstance(items[0], list)):
                by_position = tuple(items[0])
        samples = Samples(plan, arguments.bind(plan, by_position, by_name), seen)
        seen += samples.count
        # The work goes on while the next batch is drawn, and a generator may reuse its buffer.
        yield [None if x is None else x.copy() for x in samples.read(0, samples.count)]
