"""Checks and times a machine that has JAX but no LiteRT, such as one with a GPU.

python -m benchmarks.portable record ANSWERS MODEL...     where LiteRT is installed
python -m benchmarks.portable check ANSWERS MODEL...      on JAX's default device
"""

import sys
from pathlib import Path

import numpy as np

import tfl2jax
from benchmarks.timing import race, row
from tfl2jax import testing
from tfl2jax.testing import samples
from tfl2jax.testing.oracle import Oracle

RECORDED = 4
DATA_BYTES = 2**28


def record(path, answers):
    inputs = samples.seeded((model := tfl2jax.load(path)).inputs, RECORDED)
    calls = [[x[index, ...] for x in inputs] for index in range(RECORDED)]
    with Oracle() as oracle:
        results = oracle.run(path.read_bytes(), calls, keep_state=model._plan.is_streaming)
    np.savez_compressed(answers, *inputs, *map(np.stack, zip(*results, strict=True)))


def check(path, answers):
    """Whether the outputs agree, and the samples a second, transfers included."""
    model, arrays = tfl2jax.load(path), list(np.load(answers).values())
    inputs, expected = arrays[: len(model.inputs)], tuple(arrays[len(model.inputs) :])
    agrees = testing.compare(model, *inputs, expected=expected).ok
    count = min(DATA_BYTES // sum(x[0].nbytes for x in inputs) + 1, 4096)
    many = [np.resize(x, (count, *x.shape[1:])) for x in inputs]

    def run():
        if model._plan.is_streaming:
            return testing.parity.as_tuple(model.scan(model.init_state(), *many)[0])
        return model.predict(*many, progress=False)

    row(path.stem, model.backend, "ok" if agrees else "FAILS", 1 / race({"": (run, count)})[""])
    return agrees


def main(command, folder, *models):
    pairs = [(path, Path(folder) / f"{path.stem}.npz") for path in map(Path, models)]
    if command == "record":
        Path(folder).mkdir(exist_ok=True)
        for pair in pairs:
            record(*pair)
        return 0
    row("Model", "Backend", "Parity", "Samples a second", is_heading=True)
    return sum(not check(*pair) for pair in pairs)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
