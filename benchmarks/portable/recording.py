"""Records each runtime's answers. The differentiable forms have none, so `CpuRef` gives theirs."""

import contextlib
import sys
from pathlib import Path

import jax

import tfl2jax
from benchmarks.portable.answers import Answer, inputs_for
from benchmarks.portable.parity import step_by_step
from tfl2jax.api.model import plan_of
from tfl2jax.testing import probes, running
from tfl2jax.testing.oracle import Oracle, OracleError

RUNTIMES = "reference", "optimized", "xnnpack", "micro"
DIFFERENTIABLE = "float", "fake_quant"


def of_model(path):
    file, results, answers = path.read_bytes(), {}, []
    model = tfl2jax.load(file, backends="CpuRef")
    calls, kind = running.calls_in(inputs_for(model)), probes.kind_of(model)
    entry = {"signature": next(iter(model.signatures))} if len(model.signatures) > 1 else {}
    with Oracle() as oracle:
        for runtime in RUNTIMES:
            with contextlib.suppress(tfl2jax.UnsupportedError, OracleError):
                tfl2jax.load(file, arithmetic=runtime)
                keep_state = plan_of(model).is_streaming
                results[runtime] = oracle.run(
                    file, calls, runtime=runtime, keep_state=keep_state, **entry
                )
    for runtime, expected in results.items():
        others = () if kind == "integer" else tuple(results.values())
        if kind != "float" or not answers:
            answers.append(Answer(path.stem, runtime, None, None, expected, others))
    return [answer._replace(is_exact=kind == "integer") for answer in answers]


def generators():
    """Those of the tests, which draw random one-op models."""
    sys.path.append(str(Path(__file__).parents[2] / "tests"))
    import generators

    return generators


def of_generators(keys, seeds):
    with Oracle() as oracle:
        answers = [a for key in keys for seed in range(seeds) for a in _of_case(key, seed, oracle)]
    jax.clear_caches()
    return answers


def _of_case(key, seed, oracle):
    (op, kind, _), tests = key, generators()
    case, name = tests.GENERATORS[key](tests.Draw(seed, op, kind)), "-".join((*key, str(seed)))
    file, expected = case.file(op), case.answers(op, oracle)
    answer = Answer(name, "reference", file, case.calls, expected, (), tests.is_exact(key))
    yield answer
    answer = answer._replace(file=case.file(op, [y.shape for y in expected[0]]))
    for runtime in RUNTIMES[1:]:
        if tests.is_modelled(runtime, key):
            with contextlib.suppress(tfl2jax.UnsupportedError, OracleError):
                tfl2jax.load(answer.file, arithmetic=runtime)
                expected = oracle.run(answer.file, case.calls, runtime=runtime, keep_state=True)
                yield answer._replace(arithmetic=runtime, expected=expected)
    for arithmetic in DIFFERENTIABLE if tests.is_exact(key) and not seed else ():
        with contextlib.suppress(tfl2jax.UnsupportedError):
            model = tfl2jax.load(answer.file, arithmetic=arithmetic, backends="CpuRef")
            calls = [running.in_forms_of(model, call) for call in case.calls]
            yield Answer(name, arithmetic, answer.file, calls, step_by_step(model, calls))
