"""Runs many independent calls, on all cores, with a bounded amount of work in flight."""

import functools
import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, wait
from numbers import Integral
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from tfl2jax.errors import InputError
from tfl2jax.model import arguments, batching, threads
from tfl2jax.model.datasets import Batch, Samples, holds_samples, ragged, stream
from tfl2jax.model.loops import Loop
from tfl2jax.model.plan import Plan
from tfl2jax.model.programs import aligned_empty
from tfl2jax.model.runner import Runner, narrowed
from tfl2jax.model.static import Input, Static

Arrays = list[NDArray[Any]]

_QUIET_SECONDS = 3


def batches(
    runner: Runner, positional: Sequence[Any], named: Mapping[str, Any], batch_size: int | None
) -> tuple[Iterator[Batch], int | None]:
    """The caller's data in batches, and the number of samples if it is known."""
    plan = runner.plan
    if runner.has_traced_leaves:
        raise InputError("predict runs on the host. Under jit, vmap or grad, call the model.")
    if batch_size is not None and not (isinstance(batch_size, Integral) and batch_size > 0):
        raise InputError(f"batch_size must be a positive integer or None, not {batch_size!r}.")
    if all(map(holds_samples, (*positional, *named.values()))):
        samples = Samples(plan, arguments.bind(plan, positional, named))
        return _batches_of(runner, samples, batch_size), samples.count
    return (
        sliced(batch, start, start + (batch_size or count_of(batch)))
        for batch in stream(plan, positional, named)
        for start in range(0, count_of(batch), batch_size or count_of(batch) or 1)
    ), None


def _batches_of(runner: Runner, samples: Samples, batch_size: int | None) -> Iterator[Batch]:
    if batch_size is None and samples.count:
        batch_size = _batch_size(runner, samples.read(0, 1))
    for start in range(0, samples.count, batch_size or 1):
        yield samples.read(start, start + (batch_size or 1))


def _batch_size(runner: Runner, like: Batch) -> int:
    """One full call of the program for each worker."""
    loop = runner.loop(first_sample(runner.plan, like))
    return (loop.capacity if loop else 1) * runner.workers


def mapped(runner: Runner, inputs: Sequence[Input]) -> Arrays:
    """The outputs of a direct call whose inputs lead with a batch."""
    count = len(jax.tree.leaves(inputs)[0])
    batch: Batch = [
        np.broadcast_to(x.value, (count, *x.shape)) if isinstance(x, Static) else x
        for x in jax.tree.map(lambda x: np.asarray(x)[:, None], list(inputs))
    ]
    size = _batch_size(runner, batch) if count else 1
    parts = (sliced(batch, start, start + size) for start in range(0, count or 1, size))
    return concatenate(runner.plan, itertools.chain.from_iterable(run(runner, parts)), count)


def of_no_samples(runner: Runner, positional: Sequence[Any], named: Mapping[str, Any]) -> Arrays:
    """Empty outputs, of the right shapes and types."""
    plan = runner.plan
    if not all(map(holds_samples, (*positional, *named.values()))):
        positional, named = [None if optional else [] for optional in plan.is_optional], {}
    empty = Samples(plan, arguments.bind(plan, positional, named)).read(0, 0)
    return concatenate(plan, next(run(runner, [empty])))


def run(runner: Runner, batches: Iterable[Batch]) -> Iterator[list[Arrays]]:
    """For each batch, in order, the outputs of its shares. They may lie in JAX's memory."""
    in_flight: deque[list[Future[Arrays]]] = deque()
    submit = functools.partial(threads.submit, "predict", runner.workers)

    def oldest() -> list[Arrays]:
        shares = [narrowed_on_host(runner.plan, job.result()) for job in in_flight[0]]
        in_flight.popleft()
        return shares

    def started() -> Iterator[list[Future[Arrays]]]:
        """An error in the source takes its turn, after the batches that came before it."""
        seen, largest, devices = 0, 0, itertools.cycle(runner.devices)
        try:
            for batch in batches:
                shares = _jobs(runner, batch, seen, largest := max(largest, count_of(batch)))
                yield [submit(job, next(devices)) for job in shares]
                seen += count_of(batch)
        except Exception as error:
            failed = Future[Arrays]()
            failed.set_exception(error)
            yield [failed]

    try:
        for jobs in started():
            in_flight.append(jobs)
            while in_flight and sum(map(len, in_flight)) - len(in_flight[0]) >= runner.workers:
                yield oldest()
        while in_flight:
            yield oldest()
    finally:
        wait([job for jobs in in_flight for job in jobs if not job.cancel()])


def with_progress(
    results: Iterator[list[Arrays]], total: int | None, show: bool | None
) -> Iterator[list[Arrays]]:
    """The clock starts at the first result, so that compiling does not count."""

    def count(shares: list[Arrays]) -> int:
        return sum(len(outputs[0]) for outputs in shares)

    if (first := next(results, None)) is None:
        return
    delay = _QUIET_SECONDS if show is None else 0
    with tqdm(
        total=total, initial=count(first), unit=" samples", delay=delay, disable=show is False
    ) as bar:
        yield first
        for shares in results:
            bar.update(count(shares))
            yield shares


def narrowed_on_host(plan: Plan, outputs: Arrays) -> Arrays:
    return [np.asarray(narrowed(plan, *output)) for output in enumerate(outputs)]


def concatenate(plan: Plan, parts: Iterable[Arrays], total: int | None = None) -> Arrays:
    """Joins results. With their `total` known, each can be dropped as soon as it is copied."""
    if total is None:
        parts = list(parts)
        total = sum(len(part[0]) for part in parts)
    joined: Arrays = []
    start = 0
    for part in parts:
        joined = joined or [aligned_empty((total, *x.shape[1:]), x.dtype) for x in part]
        for place, (whole, x) in enumerate(zip(joined, part, strict=True)):
            if x.shape[1:] != whole.shape[1:]:
                what = f"the output {plan.outputs[place].key!r}"
                raise ragged(what, start, x.shape[1:], whole.shape[1:])
            whole[start : start + len(x)] = x
        start += len(part[0])
    return joined


def first_sample(plan: Plan, batch: Batch) -> list[Input]:
    """What a program needs to know of the calls in a batch, from the first."""
    return [
        x
        if x is None
        else Static(x[0])
        if is_static and len(x)
        else jax.ShapeDtypeStruct(x.shape[1:], x.dtype)
        for x, is_static in zip(batch, plan.is_static, strict=True)
    ]


def _jobs(
    runner: Runner, batch: Batch, first: int, largest: int
) -> Iterator[Callable[[Any], Arrays]]:
    """Cuts a batch into equal shares that each fit one call of a program."""
    for stretch in with_equal_statics(runner.plan, batch):
        sample, count = first_sample(runner.plan, stretch), count_of(stretch)
        size = 1
        if loop := runner.loop(sample):
            loop = loop.compiled_for(largest)
            tiles_each = -(-count // (loop.tile * runner.workers))
            size = min(max(tiles_each, 1) * loop.tile, loop.capacity)
        for start in range(0, max(count, 1), size):
            share = sliced(stretch, start, start + size)
            yield functools.partial(_compute, runner, loop, sample, share, first + start)
        first += count


def with_equal_statics(plan: Plan, batch: Batch) -> Iterator[Batch]:
    changes: set[int] = set()
    for x in itertools.compress(batch, plan.is_static):
        if x is not None:
            changes.update(1 + np.flatnonzero((x[1:] != x[:-1]).any(tuple(range(1, x.ndim)))))
    for start, stop in itertools.pairwise([0, *sorted(changes), count_of(batch)]):
        yield sliced(batch, start, stop)


def with_statics(sample: Sequence[Input], share: Batch) -> list[Input]:
    return [s if isinstance(s, Static) else x for s, x in zip(sample, share, strict=True)]


def _compute(
    runner: Runner,
    loop: Loop | None,
    sample: Sequence[Input],
    share: Batch,
    first: int,
    device: Any,
) -> Arrays:
    inputs = with_statics(sample, share)
    with jax.enable_x64(runner.plan.needs_64_bits):
        if loop:
            results, _, faults = loop(device, count_of(share), inputs)
            raise_first_fault(faults, loop.faults, "sample", first)
        elif count_of(share):
            results = runner.call(None, jax.tree.map(lambda x: x[0], inputs)).results
            results = [np.asarray(x)[None] for x in results]
        else:
            results = no_results(runner.plan)
    return list(map(np.asarray, batching.drop_batch_axes(runner.plan, sample, results)))


def no_results(plan: Plan) -> Arrays:
    """For outputs whose shapes depend on data, of which there is none."""
    return [np.empty((0, *(n or 0 for n in spec.shape)), spec.dtype) for spec in plan.outputs]


def raise_first_fault(
    numbers: NDArray[Any] | None, faults: Sequence[str], what: str, first: int
) -> None:
    if numbers is not None and numbers.any():
        index = np.flatnonzero(numbers)[0]
        raise InputError(f"For {what} {first + index}, {faults[numbers[index] - 1]}")


def count_of(batch: Batch) -> int:
    return next(len(x) for x in batch if x is not None)


def sliced(batch: Batch, start: int, stop: int) -> Batch:
    return [None if x is None else x[start:stop] for x in batch]
