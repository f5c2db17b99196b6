"""Cuts many calls into chunks that each fit one call of a loop, and runs those.

Independent calls go to all cores or devices, with a bounded amount of work in flight. Steps run
one chunk after the other.
"""

import itertools
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, wait
from typing import Any, NamedTuple

import jax
import numpy as np

from tfl2jax import threads
from tfl2jax.arrays import Array, aligned_empty
from tfl2jax.calling import batching, datasets
from tfl2jax.calling.datasets import Batch, count_of, sliced
from tfl2jax.limits import ceil_div
from tfl2jax.model.plan import Evaluation, Plan
from tfl2jax.model.static import Input, Static
from tfl2jax.ops.variables import State
from tfl2jax.runtime import buffers
from tfl2jax.runtime.direct import Direct
from tfl2jax.runtime.programs import Loop

Arrays = list[Array]
"""One for each output, on the host."""


class _Chunk(NamedTuple):
    calls: Batch
    first: int
    """The index of its first call in the whole of the caller's data."""
    sample: Sequence[Input]
    """The shapes and statics that its calls have in common."""
    loop: Loop | None
    """Without one, it holds one call."""


def scan(direct: Direct, state: State, steps: Batch) -> Evaluation:
    if not count_of(steps):
        sample = datasets.first_sample(direct.plan, steps)
        return Evaluation(_no_results(direct, state, sample), state, None)
    parts: list[Arrays] = []
    first = 0
    for rest in datasets.with_equal_statics(direct.plan, steps):
        sample = datasets.first_sample(direct.plan, rest)
        while count_of(rest):
            # A step may change the shapes of the state, and so the program.
            loop = next(iter(direct.loops(state, sample)), None)
            size = loop.capacity if loop else 1
            chunk = _Chunk(sliced(rest, 0, size), first, sample, loop)
            results, after, _ = _run(direct, chunk, state, direct.device)
            parts.append(results)
            state, rest = after or {}, sliced(rest, size, None)
            first += count_of(chunk.calls)
    return Evaluation(concatenate(direct.plan, parts, first), state, None)


def batch_size(direct: Direct, like: Batch) -> int:
    """One full chunk for each worker."""
    loops = direct.loops(None, datasets.first_sample(direct.plan, like))
    return (loops[0].capacity if loops else 1) * direct.workers


def map_batch(direct: Direct, batch: Batch) -> Arrays:
    if not count_of(batch):
        sample = datasets.first_sample(direct.plan, batch)
        return batching.drop_batch_axes(direct.plan, sample, _no_results(direct, None, sample))
    parts = map_batches(direct, datasets.split(batch, batch_size(direct, batch)))
    return concatenate(direct.plan, itertools.chain.from_iterable(parts), count_of(batch))


def map_batches(direct: Direct, batches: Iterable[Batch]) -> Iterator[list[Arrays]]:
    """For each batch, in order, the outputs of its chunks. They may lie in JAX's memory."""
    in_flight: deque[list[Future[Arrays]]] = deque()

    def take_oldest() -> list[Arrays]:
        parts = [buffers.narrowed(direct.plan, job.result()) for job in in_flight[0]]
        in_flight.popleft()
        return parts

    def workers_have_more() -> bool:
        return sum(map(len, in_flight)) - len(in_flight[0]) >= direct.workers

    try:
        for jobs in _submitted(direct, batches):
            in_flight.append(jobs)
            while in_flight and workers_have_more():
                yield take_oldest()
        while in_flight:
            yield take_oldest()
    finally:
        wait([job for jobs in in_flight for job in jobs if not job.cancel()])


def _submitted(direct: Direct, batches: Iterable[Batch]) -> Iterator[list[Future[Arrays]]]:
    """An error in the source takes its turn, after the batches that came before it."""

    def job(chunk: _Chunk, device: Any) -> Arrays:
        results = _run(direct, chunk, None, device).results
        return batching.drop_batch_axes(direct.plan, chunk.sample, results)

    first, largest, devices = 0, 0, itertools.cycle(direct.devices)
    try:
        for batch in batches:
            largest = max(largest, count_of(batch))
            yield [
                threads.submit("predict", direct.workers, job, chunk, next(devices))
                for chunk in _shares(direct, batch, first, largest)
            ]
            first += count_of(batch)
    except Exception as error:
        failed = Future[Arrays]()
        failed.set_exception(error)
        yield [failed]


def _shares(direct: Direct, batch: Batch, first: int, largest: int) -> Iterator[_Chunk]:
    """In rounds of one equal share for each worker."""
    for run in datasets.with_equal_statics(direct.plan, batch):
        sample = datasets.first_sample(direct.plan, run)
        loops = direct.loops(None, sample)
        for round in datasets.split(run, batch_size(direct, run)):
            count, loop, size = count_of(round), None, 1
            if loops:
                loop = _choose(loops, count // direct.workers, largest)
                loop.program(direct.device)  # Here an interrupt can stop the wait.
                tiles = ceil_div(count, loop.tile * direct.workers)
                size = min(tiles * loop.tile, loop.capacity)
            for share in datasets.split(round, size):
                yield _Chunk(share, first, sample, loop)
                first += count_of(share)


def _choose(loops: Sequence[Loop], share: int, largest: int) -> Loop:
    """After a batch that filled a tile, a short one is not worth compiling another program for."""
    large = loops[0]
    is_filled = share >= large.tile if large.only_when_full else largest > large.tile
    return large if is_filled else loops[-1]


def _run(direct: Direct, chunk: _Chunk, state: State | None, device: Any) -> Evaluation:
    """The results are NumPy arrays, stacked along a new axis 0."""
    inputs = [
        common if isinstance(common, Static) else x
        for common, x in zip(chunk.sample, chunk.calls, strict=True)
    ]
    if chunk.loop:
        evaluation = chunk.loop(device, count_of(chunk.calls), state, inputs)
        chunk.loop.report(evaluation.fault, chunk.first)
        return evaluation
    results, after, _ = direct.call(state, jax.tree.map(lambda x: x[0], inputs))
    return Evaluation([np.asarray(x)[None] for x in results], after, None)


def _no_results(direct: Direct, state: State | None, sample: Sequence[Input]) -> Arrays:
    """Where shapes depend on data, of which there is none, they are the declared ones."""
    loops = direct.loops(state, sample)
    outputs = loops[0].results if loops else direct.plan.outputs
    empty = [np.empty((0, *(size or 0 for size in x.shape)), x.dtype) for x in outputs]
    return buffers.narrowed(direct.plan, empty)


def concatenate(plan: Plan, parts: Iterable[Arrays], total: int | None = None) -> Arrays:
    """Joins results. With their `total` known, each can be dropped as soon as it is copied."""
    if total is None:
        parts = list(parts)
        total = sum(len(part[0]) for part in parts)
    joined: Arrays = []
    start = 0
    for part in filter(None, parts):
        joined = joined or [aligned_empty((total, *x.shape[1:]), x.dtype) for x in part]
        for place, (whole, x) in enumerate(zip(joined, part, strict=True)):
            if x.shape[1:] != whole.shape[1:]:
                what = f"the output {plan.outputs[place].key!r}"
                raise datasets.ragged(what, start, x.shape[1:], whole.shape[1:])
            whole[start : start + len(x)] = x
        start += len(part[0])
    return joined
