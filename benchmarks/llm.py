"""Times a language model's signatures beside LiteRT on all cores: python -m benchmarks.llm MODEL...

The KV cache stays where each library keeps it, as it would between tokens.
"""

import sys
import time
from pathlib import Path

import jax
import joblib
import numpy as np
from ai_edge_litert.interpreter import Interpreter

import tfl2jax
from benchmarks.checking import Timed
from benchmarks.timing import in_fresh_process, peak_bytes, race, row
from tfl2jax.testing import running
from tfl2jax.testing.parity import as_tuple

CALLS = 4


def arguments(model):
    """Tokens and positions count upward. The mask and the cache are noise."""
    random = np.random.default_rng(0)

    def values(spec):
        if spec.dtype.kind == "f":
            return 0.1 * random.standard_normal(spec.shape, spec.dtype)
        return np.arange(5, 5 + np.prod(spec.shape), dtype=spec.dtype).reshape(spec.shape)

    return list(map(values, model.inputs))


def in_litert(path, signature, model, inputs):
    """Only the call itself, without the copies that LiteRT's Python interface makes."""
    interpreter = Interpreter(str(path), num_threads=joblib.cpu_count())
    runner = interpreter.get_signature_runner(signature)
    by_index = {spec.index: x for spec, x in zip(model.inputs, inputs, strict=True)}
    runner(**{name: by_index[x["index"]] for name, x in runner.get_input_details().items()})
    return lambda: interpreter._interpreter.Invoke(runner._subgraph_index)


def measure(path, signature):
    jax.jit(lambda x: x + 1)(np.zeros(4))
    before, start = peak_bytes(), time.perf_counter()
    model = tfl2jax.load(path, signature=signature)
    resident = jax.device_put(arguments(model))
    jax.block_until_ready(model(*resident))
    first, peak = time.perf_counter() - start, peak_bytes() - before

    inputs, leaves = arguments(model), jax.device_put(model)
    as_argument, timed = jax.jit(tfl2jax.Model.__call__), Timed(model, [x[None] for x in inputs])
    calls = {
        "direct": lambda: jax.block_until_ready(model(*resident)),
        "argument": lambda: jax.block_until_ready(as_argument(leaves, *resident)),
        "litert": in_litert(path, signature, model, inputs),
    }

    def repeated(call):
        def run():
            for _ in range(CALLS):
                result = call()
            return result

        return run, CALLS

    def keep(name, outputs):
        if name != "litert":
            timed.keep(WAYS[name], tuple(x[None] for x in as_tuple(outputs)))

    best = race({name: repeated(call) for name, call in calls.items()}, keep)
    near_tie = " (after a near-tie)" * bool(timed.check().near_ties)
    ratios = best["litert"] / best["direct"], best["direct"] / best["argument"]
    return signature + near_tie, best["direct"] * 1e3, *ratios, first, peak / path.stat().st_size


def _as_argument(model, calls):
    return [as_tuple(jax.jit(tfl2jax.Model.__call__)(model, *inputs)) for inputs in calls]


WAYS = {"direct": running.ONE_BY_ONE, "argument": running.Way("jit(f)(model)", _as_argument)}

if __name__ == "__main__":
    speeds = "ms a call", "vs LiteRT", "as an argument vs direct"
    row("Model", "Signature", *speeds, "first result, s", "peak over file size", is_heading=True)
    for path in map(Path, sys.argv[1:]):
        for signature in tfl2jax.load(path).signatures:
            row(path.stem, *in_fresh_process(measure, path, signature))
