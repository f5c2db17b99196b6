"""Measures one model. Times are in seconds a sample, from NumPy arrays to NumPy arrays."""

import resource
import time
import timeit

import jax
import joblib
import numpy as np
from ai_edge_litert.interpreter import OpResolverType

import tfl2jax
from benchmarks import litert
from tfl2jax.testing import parity, samples
from tfl2jax.testing.oracle import Oracle

ROUNDS = 5
MOST_BYTES = 2**28


def peak_bytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def measure(path, seconds):
    jax.jit(lambda x: x + 1)(np.zeros(4))  # JAX's own start-up is not the model's.
    before, start = peak_bytes(), time.perf_counter()
    model = tfl2jax.load(path)
    few = samples.seeded(model.inputs, 4)
    one = [x[0] for x in few]
    parity.as_tuple(model(*one))
    measured = {"first_result": time.perf_counter() - start}
    predicted = parity.as_tuple(model.predict(*few, progress=False))
    measured["peak_bytes"] = max(peak_bytes() - before, 1)
    measured["parity"] = has_parity(path, few, predicted)
    return measured | throughput(path, model, few, seconds)


def has_parity(path, inputs, predicted):
    calls = list(zip(*inputs, strict=True))
    with Oracle() as oracle:
        expected, *others = (
            oracle.run(path.read_bytes(), calls, runtime=runtime)
            for runtime in ("reference", "optimized", "xnnpack")
        )
    return all(
        parity.agrees(
            predicted[place][call].reshape(wanted.shape),
            wanted,
            lambda call=call, place=place: [other[call][place] for other in others],
        )
        for call, outputs in enumerate(expected)
        for place, wanted in enumerate(outputs)
    )


def throughput(path, model, few, seconds):
    cores, stock = joblib.cpu_count(), litert.Looped(path, few)
    each = min(timeit.repeat(lambda: stock(few), number=1, repeat=3)) / len(few[0])
    batch = 8 if each > 2e-4 else 64
    count = min(seconds / each, MOST_BYTES / sum(x[0].nbytes for x in few))
    count = max(int(count) // (batch * cores), 1) * batch * cores
    arrays = samples.seeded(model.inputs, count, seed=1)
    some = [x[: max(count // 8, 2)] for x in arrays]
    reference = litert.Looped(path, few, resolver=OpResolverType.BUILTIN_REF)
    tuned = litert.tuned_candidates(path, arrays, cores, batch)

    def one_by_one(arrays):
        for inputs in zip(*arrays, strict=True):
            parity.as_tuple(model(*inputs))

    contenders = {
        "predict": (lambda arrays: model.predict(*arrays, progress=False), arrays),
        "call": (one_by_one, some),
        "stock": (stock, arrays),
        "reference": (reference, [x[: max(count // 128, 1)] for x in arrays]),
        **{name: (candidate, arrays) for name, candidate in tuned.items()},
    }
    best = dict.fromkeys(contenders, np.inf)
    for _ in range(ROUNDS):
        for name, (run, data) in contenders.items():
            start = time.perf_counter()
            run(data)
            best[name] = min(best[name], (time.perf_counter() - start) / len(data[0]))
    winner = min([*tuned, "stock"], key=best.get)
    return best | {"tuned": best[winner], "tuned_set_up": winner}
