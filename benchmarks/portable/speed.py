"""Times a model on a backend, and checks what it timed."""

import time

import jax
import numpy as np

import tfl2jax
from benchmarks.portable.answers import inputs_for
from benchmarks.portable.parity import misses
from benchmarks.timing import race, row
from tfl2jax.api.model import plan_of
from tfl2jax.testing import running
from tfl2jax.testing.parity import as_tuple

_SECONDS = 0.3
_DATA_BYTES = 2**31
_RESIDENT_BYTES = 2**27


def print_table(of_models, backend):
    """Returns how many models gave a wrong result."""
    print()
    row("Model", "`predict`, samples/s", "Resident batch, samples/s", is_heading=True)
    failures = 0
    for path, (answer, *_) in of_models.items():
        seconds = seconds_a_sample(answer, backend, path)
        row(path.stem, *([1 / each for each in seconds.values()] or ["FAILS"]))
        failures += not seconds
    return failures


def seconds_a_sample(answer, backend, path):
    """From and to NumPy, and from and to the device. Nothing, if a timed output is wrong."""
    model = tfl2jax.load(path, backends=backend)
    few = inputs_for(model)
    edge_bytes = sum(x[0].nbytes for x in few) + sum(y.nbytes for y in answer.expected[0])

    def repeated(count):
        return [x[np.arange(count) % len(x)] for x in few]

    def predict(inputs):
        if plan_of(model).is_streaming:
            return as_tuple(model.scan(model.init_state(), *inputs)[0])
        return as_tuple(model.predict(*inputs, progress=False))

    def filling(seconds, most):
        count = len(few[0])
        while count < most and not plan_of(model).is_streaming:
            inputs = repeated(count := min(8 * count, most))
            predict(inputs)
            start = time.perf_counter()
            predict(inputs)
            if time.perf_counter() - start > seconds:
                break
        return count

    count = filling(_SECONDS / 2, min(_DATA_BYTES // edge_bytes, 2**20))
    data, latest = repeated(count), {}
    contenders = {"predict": (lambda: predict(data), count)}
    if not plan_of(model).is_streaming:
        size = min(max(_RESIDENT_BYTES // edge_bytes, 1), count, 4096)
        batch = jax.device_put(repeated(size), plan_of(model).settings.backend.device)
        mapped = jax.jit(jax.vmap(model))
        contenders["resident"] = (lambda: jax.block_until_ready(mapped(*batch)), size)
    seconds = race(contenders, latest.__setitem__)
    is_right = all(_is_right(answer, as_tuple(outputs)) for outputs in latest.values())
    return seconds if is_right else {}


def _is_right(answer, outputs):
    """Only the samples that differ from their first appearance need a look of their own."""
    period = len(answer.expected)
    count = len(outputs[0])
    has_repeats = all(np.array_equal(x[period:], x[: count - period]) for x in outputs)
    distinct = tuple(x[:period] if has_repeats else x for x in outputs)
    return not any(misses(answer, running.unstacked(distinct)))
