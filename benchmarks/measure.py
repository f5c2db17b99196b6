"""Measures one model. Times are in seconds a sample, from NumPy arrays to NumPy arrays."""

import contextlib
import functools
import time
import timeit

import jax
import joblib
import numpy as np
from ai_edge_litert.interpreter import OpResolverType

import tfl2jax
from benchmarks import ceiling, litert
from benchmarks.checking import PERIOD, Timed, check_first, repeated
from benchmarks.timing import peak_bytes, race
from tfl2jax import testing
from tfl2jax.api.model import plan_of
from tfl2jax.calling.batching import leads_with_batch
from tfl2jax.interpreter import Interpreter
from tfl2jax.testing import probes, running, samples
from tfl2jax.testing.oracle import Oracle
from tfl2jax.testing.parity import as_tuple

MOST_BYTES = 2**28
VMAP_BATCH = 32
STEPS, STREAMS = 1000, 64


def _under_vmap(model, calls):
    stacks = repeated(running.stacked(calls), VMAP_BATCH)
    return running.unstacked(jax.jit(jax.vmap(model))(*stacks))[: len(calls)]


def _scan_streams(model):
    return jax.jit(jax.vmap(lambda *inputs: model.scan(model.init_state(), *inputs)[0]))


def _as_streams(steps):
    return [np.broadcast_to(x, (STREAMS, *x.shape)).copy() for x in steps]


def _first_stream(model, calls):
    """Drops the other streams at each step, since all their inner tensors would not fit."""

    def step(states, inputs):
        outputs, states = jax.vmap(model.step)(states, *map(_for_each_stream, inputs))
        return states, jax.tree.map(lambda x: x[0], outputs)

    states = jax.tree.map(_for_each_stream, model.init_state())
    return running.unstacked(jax.lax.scan(step, states, running.stacked(calls))[1])


def _for_each_stream(x):
    return jax.lax.broadcast(x, [STREAMS])


WAYS = {
    "predict": running.PREDICT,
    "call": running.ONE_BY_ONE,
    "batch": running.BATCH,
    "vmap": running.Way("jit(vmap(model))", _under_vmap),
    "scan": running.SCAN,
    "streams": running.Way("jit(vmap(scan))", _first_stream),
}
"""Our contenders. After a miss, the check runs the same way again with probes."""


def measure(path, seconds, arithmetic, is_quick):
    """`None` for a file that one of the two libraries does not run."""
    jax.jit(lambda x: x + 1)(np.zeros(4))  # JAX's own start-up is not the model's.
    before, start = peak_bytes(), time.perf_counter()
    try:
        model = tfl2jax.load(path, arithmetic=arithmetic)
        few = samples.seeded(model.inputs, 2)
        first = as_tuple(model.step(model.init_state(), *(x[0] for x in few))[0])
        measured = {"first_result": time.perf_counter() - start, "peak": peak_bytes() - before}
        check_first(model, few, first)
    except (tfl2jax.UnsupportedError, testing.OracleError):
        return None
    try:
        litert.Looped(path, few)
    except (RuntimeError, ValueError):
        return None
    if plan_of(model).is_streaming:
        return measured | streaming(path, model)
    measured |= throughput(path, model, few, seconds, is_quick)
    counts = {"operations": ceiling.operations(model), "ceilings": ceiling.ceilings()}
    return measured | counts | {"kind": probes.kind_of(model)}


def throughput(path, model, few, seconds, is_quick):
    cores, stock = joblib.cpu_count(), litert.Looped(path, few)
    each = min(timeit.repeat(lambda: stock(few), number=1, repeat=3)) / len(few[0])
    batch = 8 if each > 2e-4 else 64
    count = min(seconds / each, MOST_BYTES / sum(x[0].nbytes for x in few))
    count = max(int(count) // (batch * cores), 1) * batch * cores
    distinct = samples.seeded(model.inputs, PERIOD, seed=1)
    arrays = repeated(distinct, count)
    tuned = litert.tuned_candidates(path, arrays, cores, batch)
    under_vmap = jax.jit(jax.vmap(model))

    def on_first(run, count):
        return functools.partial(run, [x[:count] for x in arrays]), count

    def one_by_one(arrays):
        return [as_tuple(model(*inputs)) for inputs in zip(*arrays, strict=True)]

    stacks = repeated(distinct, VMAP_BATCH)
    calls = max(count // 4 // VMAP_BATCH, 1)
    contenders = {
        "predict": on_first(lambda arrays: model.predict(*arrays, progress=False), count),
        "call": on_first(one_by_one, max(count // 4, PERIOD)),
        "vmap": (lambda: [as_tuple(under_vmap(*stacks)) for _ in range(calls)], calls * VMAP_BATCH),
        "stock": on_first(stock, count),
        **{name: on_first(candidate, count) for name, candidate in tuned.items()},
    }
    if all(leads_with_batch(spec.shape) for spec in model.inputs):
        contenders["batch"] = on_first(lambda xs: as_tuple(model(*(x[:, 0] for x in xs))), count)
    if not model.stateful and plan_of(model).blueprint.arithmetic == "reference":
        ours = litert.Looped(path, few, resolver=OpResolverType.BUILTIN_REF, kind=Interpreter)
        contenders["invoke"] = on_first(ours, max(count // 4, PERIOD))
    portable = tfl2jax.load(path, arithmetic=plan_of(model).blueprint.arithmetic, backends="CpuRef")
    if not is_quick:
        share = max(count // 2, PERIOD)
        contenders["portable"] = on_first(lambda xs: portable.predict(*xs, progress=False), share)
        # The reference kernels refuse a few files and abort on others, so a child tries them first.
        with contextlib.suppress(testing.OracleError), Oracle() as oracle:
            oracle.run(path.read_bytes(), [[x[0, ...] for x in arrays]])
            reference = litert.Looped(path, few, resolver=OpResolverType.BUILTIN_REF)
            contenders["reference"] = on_first(reference, max(count // 128, 1))
    timed, timed_portable = Timed(model, distinct), Timed(portable, distinct)

    def keep(name, result):
        if name == "portable":
            timed_portable.keep(WAYS["predict"], result)
        elif name == "call":
            timed.keep(WAYS[name], tuple(running.stacked(result)))
        elif name == "invoke":
            timed.keep(WAYS["call"], tuple(result))
        elif name in WAYS:
            for outputs in result if name == "vmap" else [result]:
                timed.keep(WAYS[name], outputs)

    best = race(contenders, keep)
    near_ties = timed.check().near_ties
    if not timed_portable.agrees_with(timed, WAYS["predict"]):
        timed_portable.check()
    winner = min([*tuned, "stock"], key=best.get)
    best["all cores"] = min(best["stock"], best.get(f"{cores} threads, batch 1", best["stock"]))
    return best | {"tuned": best[winner], "tuned_set_up": winner, "near_ties": len(near_ties)}


def streaming(path, model):
    steps, state = samples.seeded(model.inputs, STEPS), model.init_state()
    streams, many, timed = _as_streams(steps), _scan_streams(model), Timed(model, steps)

    def keep(name, result):
        if name in WAYS:
            for outputs in zip(*result, strict=True) if name == "streams" else [result]:
                timed.keep(WAYS[name], outputs)

    contenders = {
        "scan": (lambda: as_tuple(model.scan(state, *steps)[0]), STEPS),
        "streams": (lambda: as_tuple(many(*streams)), STEPS * STREAMS),
        "stock": (functools.partial(litert.Looped(path, steps), steps), STEPS),
    }
    return race(contenders, keep) | {"near_ties": len(timed.check().near_ties)}
