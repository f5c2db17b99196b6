"""Runs a data set: reads it in batches, hands those to the chunk driver, and shows progress."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from numbers import Integral
from typing import Any

from tqdm import tqdm

from tfl2jax.calling import datasets
from tfl2jax.errors import InputError
from tfl2jax.runtime import chunks, lookups
from tfl2jax.runtime.chunks import Arrays
from tfl2jax.runtime.runner import Runner

_QUIET_SECONDS = 3


class Prediction:
    """Making one checks the arguments. It runs when its results are asked for."""

    def __init__(
        self,
        runner: Runner,
        positional: Sequence[Any],
        named: Mapping[str, Any],
        batch_size: int | None,
        progress: bool | None,
    ):
        if runner.has_traced_leaves:
            raise InputError(datasets.NEEDS_THE_HOST)
        if batch_size is not None and not (isinstance(batch_size, Integral) and batch_size > 0):
            raise InputError(f"batch_size must be a positive integer or None, not {batch_size!r}.")
        self._plan, self._look_up = runner.plan, lookups.in_front_of(runner)
        self._direct = (self._look_up.rest if self._look_up else runner).direct
        self._data = datasets.data_set(runner.plan, positional, named)
        self._batch_size, self._progress = batch_size, progress

    def joined(self) -> Arrays:
        parts = itertools.chain.from_iterable(self._results())
        outputs = chunks.concatenate(self._plan, parts, self._data.count)
        return outputs or chunks.map_batch(self._direct, self._prepared(self._data.empty()))

    def batch_by_batch(self) -> Iterator[Arrays]:
        return (chunks.concatenate(self._plan, parts) for parts in self._results())

    def _results(self) -> Iterator[list[Arrays]]:
        results = chunks.map_batches(self._direct, map(self._prepared, self._batches()))
        return _with_progress(results, self._data.count, self._progress)

    def _prepared(self, batch: datasets.Batch) -> datasets.Batch:
        return self._look_up(batch) if self._look_up else batch

    def _batches(self) -> Iterator[datasets.Batch]:
        size, data = self._batch_size, self._data
        if isinstance(data, datasets.Stream):
            yield from data.batches(size)
        elif data.count:
            yield from data.batches(
                size or chunks.batch_size(self._direct, self._prepared(data.read(0, 1)))
            )


def progress_bar(total: int | None, unit: str, show: bool | None, initial: int = 0) -> "tqdm[Any]":
    """By default it appears once the run has taken a few seconds."""
    delay = _QUIET_SECONDS if show is None else 0
    return tqdm(total=total, initial=initial, unit=unit, delay=delay, disable=show is False)


def _with_progress(
    results: Iterator[list[Arrays]], total: int | None, show: bool | None
) -> Iterator[list[Arrays]]:
    """The clock starts at the first result, so that compiling does not count."""

    def count(parts: list[Arrays]) -> int:
        return sum(len(outputs[0]) for outputs in parts)

    if (first := next(results, None)) is None:
        return
    with progress_bar(total, " samples", show, count(first)) as bar:
        yield first
        for parts in results:
            bar.update(count(parts))
            yield parts
