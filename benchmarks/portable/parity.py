"""Holds a backend to the recorded answers."""

import jax
import numpy as np

import tfl2jax
from benchmarks.portable.answers import inputs_for
from tfl2jax.api.model import plan_of
from tfl2jax.testing import compare, parity, probes, running

AGREES, NEAR_TIE = "agrees", "agrees but for a near-tie"


def step_by_step(model, calls):
    state, results = model.init_state(), []
    with jax.enable_x64(True):
        for inputs in calls:
            outputs, state = model.step(state, *inputs)
            results.append(parity.as_tuple(outputs))
    return results


def misses(answer, results):
    """How each wrong output differs. The results may repeat the recorded calls."""
    for index, outputs in enumerate(results):
        call = index % len(answer.expected)
        for place, (ours, theirs) in enumerate(zip(outputs, answer.expected[call], strict=True)):
            ours, theirs = np.ravel(ours), np.ravel(theirs)
            others = [np.ravel(other[call][place]) for other in answer.others]
            distance = parity.gap(ours, theirs)
            if distance and (answer.is_exact or not parity.agrees(ours, theirs, others.copy)):
                yield f"output {place} of call {index} is off by {distance:.3g}"


def verdict_on_op(answer, backend):
    model = tfl2jax.load(answer.file, arithmetic=answer.arithmetic, backends=backend)
    results = step_by_step(model, answer.calls)
    if model.inputs and not model.stateful:
        with jax.enable_x64(True):
            results += running.unstacked(model.predict(*running.stacked(answer.calls * 3)))
    return next(misses(answer, results), AGREES)


def verdict_on_model(answer, backend, path):
    model = tfl2jax.load(path, arithmetic=answer.arithmetic, backends=backend)
    inputs = inputs_for(model)
    ways = [running.SCAN if plan_of(model).is_streaming else running.PREDICT]
    ways += [running.ONE_BY_ONE] * (answer.arithmetic == "reference")
    results = [outputs for way in ways for outputs in way(model, running.calls_in(inputs))]
    miss = next(misses(answer, results), AGREES)
    if miss == AGREES or probes.kind_of(model) != "mixed":
        return miss
    # Where floats become codes a near-tie may fall either way, if every op agrees by itself.
    on_cpu = tfl2jax.load(path, arithmetic=answer.arithmetic, backends="CpuRef")
    report = compare(model, *inputs, against=on_cpu)
    return NEAR_TIE if report.ok and report.near_ties else miss
