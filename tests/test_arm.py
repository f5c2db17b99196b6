"""The Arm arithmetics, against LiteRT's build for Arm, and against digests of its answers.

After a change to a generator, record those again: python tests/test_arm.py ARM_PYTHON
"""

import functools
import itertools
import json
import sys
from pathlib import Path

import pytest
from checking import CORPUS, assert_agree, needs_shared
from generators import GENERATORS, ORACLES, Draw, is_exact, seeds
from test_corpus import PATHS, REFUSED, calls_for, results_of
from test_real_inputs import MODELS, real_inputs
from test_stored_answers import digest

import tfl2jax
from tfl2jax.testing import OracleError, probes
from tfl2jax.testing.oracle import Oracle

ARITHMETICS = "optimized-arm", "xnnpack-arm"
KEYS = {"-".join(key): key for key in GENERATORS if ORACLES.get(key[0], "") not in ("micro", None)}
STORED_MODELS = "mlperf_kws_int8", "mlperf_vww_int8", "mobilenet_v1_0.25_128_uint8"
STORE = Path(__file__).with_name("stored_arm_answers.json")
STORED = json.loads(STORE.read_text())
OF_CMSIS_NN = json.loads(STORE.with_name("stored_single_rounding_answers.json").read_text())
"""From the build that docs/devices.md describes, for cases that two roundings get otherwise."""


@pytest.fixture(scope="module")
def arm(request):
    if not (python := request.config.getoption("arm_python")):
        pytest.skip("this needs --arm-python")
    with Oracle(python) as oracle:
        yield oracle


def op_case(name, seed, shapes=()):
    op, kind, _ = key = KEYS[name]
    case = GENERATORS[key](Draw(seed, op, kind))
    return case.file(op, shapes), case.calls


def sized_op_case(name, seed, oracle):
    """XNNPACK takes only nodes whose results have their shapes stored."""
    file, calls = op_case(name, seed)
    shapes = [y.shape for y in oracle.run(file, calls[:1])[0]]
    return *op_case(name, seed, shapes), shapes


def model_case(name):
    model = tfl2jax.load(PATHS[name])
    patterns = MODELS.get(name, "cat_224.bmp" * takes_photos(model)).split()
    paths = sorted(path for pattern in patterns for path in (CORPUS / "inputs").glob(pattern))
    real = [[x] for path in paths for x in real_inputs(path, model.inputs[0])[:2]]
    return PATHS[name].read_bytes(), calls_for(model, name) + real


def takes_photos(model):
    return len(model.inputs) == 1 and model.inputs[0].shape[3:] == (3,)


def answers(oracle, arithmetic, file, calls):
    keep_state = tfl2jax.load(file)._plan.is_streaming
    return oracle.run(file, calls, runtime=arithmetic, keep_state=keep_state)


def assert_gives(expected, arithmetic, file, calls):
    ours = results_of(tfl2jax.load(file, arithmetic=arithmetic), calls)
    for pair in zip(ours, expected, strict=True):
        assert_agree(*pair, exact=True)


@pytest.mark.parametrize("entry", STORED["ops"] + OF_CMSIS_NN, ids=lambda x: f"{x[0]}-{x[1]}")
def test_an_op_gives_the_stored_answer(entry):
    arithmetic, name, seed, shapes, expected = entry
    file, calls = op_case(name, seed, list(map(tuple, shapes)))
    assert digest(results_of(tfl2jax.load(file, arithmetic=arithmetic), calls)) == expected


@needs_shared
@pytest.mark.exhaustive
@pytest.mark.parametrize("entry", STORED["models"], ids=lambda x: f"{x[0]}-{x[1]}")
def test_a_model_gives_the_stored_answer(entry):
    arithmetic, name, expected = entry
    file, calls = model_case(name)
    assert digest(results_of(tfl2jax.load(file, arithmetic=arithmetic), calls)) == expected


def test_no_other_machine_stands_in_for_arm(oracle):
    with pytest.raises(OracleError, match=r"needs an Arm machine.*expected="):
        oracle.run(*op_case("ABS-qint8-unary", 0), runtime="optimized-arm")


@pytest.mark.parametrize("arithmetic", ARITHMETICS)
def test_every_quantized_op_equals_litert_on_arm(arithmetic, arm, subtests):
    for name, key in filter(lambda item: is_exact(item[1]), KEYS.items()):
        with subtests.test(name):
            for seed in seeds(key):
                file, calls, _ = sized_op_case(name, seed, arm)
                try:
                    expected = answers(arm, arithmetic, file, calls)
                except OracleError:
                    continue
                assert_gives(expected, arithmetic, file, calls)


@needs_shared
@pytest.mark.parametrize("arithmetic", ARITHMETICS)
def test_every_integer_model_equals_litert_on_arm(arithmetic, arm, subtests):
    for name in sorted(PATHS.keys() - REFUSED.keys()):
        if probes.kind_of(tfl2jax.load(PATHS[name])) == "integer" and "models" in PATHS[name].parts:
            with subtests.test(name):
                file, calls = model_case(name)
                try:
                    expected = answers(arm, arithmetic, file, calls)
                except OracleError:
                    pytest.skip("LiteRT does not run it")
                assert_gives(expected, arithmetic, file, calls)


def departures(x86, arm):
    """For each generator, the first case whose answer on Arm no earlier arithmetic gives."""
    for name, arithmetic in itertools.product(KEYS, ARITHMETICS):
        for seed in range(30 * is_exact(KEYS[name])):
            file, calls, shapes = sized_op_case(name, seed, x86)
            on = functools.partial(answers, file=file, calls=calls)
            try:
                expected = digest(on(arm, arithmetic))
                others = [digest(on(x86, arithmetic.removesuffix("-arm")))]
                others += [digest(on(arm, "optimized-arm"))] * (arithmetic != "optimized-arm")
            except OracleError:
                continue
            if expected not in others:
                yield arithmetic, name, seed, shapes, expected
                break


if __name__ == "__main__":
    with Oracle() as x86, Oracle(sys.argv[1]) as emulated:
        models = [
            (arithmetic, name, digest(answers(emulated, arithmetic, *model_case(name))))
            for arithmetic, name in itertools.product(ARITHMETICS, STORED_MODELS)
        ]
        stored = {"models": models, "ops": list(departures(x86, emulated))}
    STORE.write_text(json.dumps(stored).replace('], ["', '],\n["') + "\n")
