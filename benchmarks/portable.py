"""Checks and times a machine that has JAX but no LiteRT, such as one with a GPU.

python -m benchmarks.portable record ANSWERS MODEL...     where LiteRT is installed
python -m benchmarks.portable check ANSWERS MODEL...      on JAX's default device
"""

import itertools
import sys
from pathlib import Path

import numpy as np

import tfl2jax
from benchmarks.checking import PERIOD, repeated
from benchmarks.timing import race, row
from tfl2jax.api.model import plan_of
from tfl2jax.testing import parity, probes, running, samples
from tfl2jax.testing.oracle import Oracle

STEPS = 1000
DATA_BYTES = 2**28


def record(path, answers):
    model = tfl2jax.load(path)
    inputs = samples.seeded(model.inputs, STEPS if plan_of(model).is_streaming else PERIOD)
    calls = running.calls_in(inputs)
    with Oracle() as oracle:
        results = oracle.run(path.read_bytes(), calls, keep_state=plan_of(model).is_streaming)
    np.savez_compressed(answers, *inputs, *map(np.stack, zip(*results, strict=True)))


def check(path, answers):
    """Whether every timed output agrees, and the samples a second, transfers included."""
    model, arrays = tfl2jax.load(path), list(np.load(answers).values())
    inputs, expected = arrays[: len(model.inputs)], arrays[len(model.inputs) :]
    is_streaming, is_exact = plan_of(model).is_streaming, probes.kind_of(model) == "integer"
    count = min(DATA_BYTES // sum(x[0].nbytes for x in inputs) + 1, 4096)
    count = len(inputs[0]) if is_streaming else count
    many, gaps = repeated(inputs, count), []

    def run():
        if is_streaming:
            return parity.as_tuple(model.scan(model.init_state(), *many)[0])
        return parity.as_tuple(model.predict(*many, progress=False))

    def keep(_, outputs):
        for ours, theirs in zip(outputs, expected, strict=True):
            for x, wanted in zip(ours, itertools.cycle(theirs)):
                gaps.append(parity.relative_gap(np.reshape(x, wanted.shape), np.asarray(wanted)))

    seconds = race({"": (run, count)}, keep)[""]
    agrees = max(gaps) <= (0 if is_exact else parity.FLOAT_TOLERANCE)
    row(path.stem, model.backend, *(("ok", 1 / seconds) if agrees else ("FAILS", None)))
    return agrees


def main(command, folder, *models):
    pairs = [(path, Path(folder) / f"{path.stem}.npz") for path in map(Path, models)]
    if command == "record":
        Path(folder).mkdir(exist_ok=True)
        for pair in pairs:
            record(*pair)
        return 0
    row("Model", "Backend", "Parity", "Samples a second", is_heading=True)
    return min(sum(not check(*pair) for pair in pairs), 1)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
