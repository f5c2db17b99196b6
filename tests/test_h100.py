"""The code that XLA:GPU really emits. `WHOLE_CORPUS=1` checks every model and generator."""

import re

import h100
import jax
import numpy as np
import pytest
from building import Net, file_of
from checking import DIGITS, IS_WHOLE, needs_shared
from generators import GENERATORS, Draw, is_exact, is_modelled
from test_corpus import PATHS, SUPPORTED, calls_for, entry_points

import tfl2jax
from tfl2jax.errors import ValueNeededError
from tfl2jax.profiles import PROFILES
from tfl2jax.quant import hybrid
from tfl2jax.testing import probes

pytestmark = h100.needs_plugin

DIVIDING = """AVERAGE_POOL_2D CUSTOM:TFLite_Detection_PostProcess DIV FAKE_QUANT FLOOR_DIV
HARD_SWISH MEAN NON_MAX_SUPPRESSION_V4 NON_MAX_SUPPRESSION_V5 QUANTIZE RSQRT SQRT""".split()
"""Their float quotients and roots decide integers, or are LiteRT's to the last bit."""
RECURRENT = "LSTM|RNN"
"""The hybrid forms have a sigmoid or a tanh, which no two runtimes round alike."""


def must_be_exact(key):
    op, kind, _ = key
    return is_exact(key) or op in DIVIDING or (kind == "hybrid" and not re.search(RECURRENT, op))


def is_sampled(key):
    op, kind, _ = key
    return op in (*DIVIDING, "SOFTMAX", "FULLY_CONNECTED") and kind in (
        "float32",
        "qint8",
        "hybrid",
    )


def compiled(model, inputs):
    def step(state, traced):
        columns = zip(inputs, traced, model._plan.is_static, strict=True)
        return model.step(state, *(known if is_static else x for known, x, is_static in columns))

    try:
        model._plan.check_traceable()
        with jax.enable_x64(True):
            return h100.compiled(step, model.init_state(), list(inputs))
    except ValueNeededError:
        pytest.skip("the host has a part in it, for strings or a shape that depends on data")


def test_an_approximation_is_seen():
    x = np.zeros(64, np.float32)
    assert h100.compiled(lambda a, b: a / b, x, x).approximations == {"div.full.f32"}


@pytest.mark.parametrize(
    ("key", "arithmetic"),
    [
        (key, arithmetic)
        for key in GENERATORS
        for arithmetic in PROFILES
        if (IS_WHOLE or is_sampled(key))
        and (arithmetic == "reference" or is_modelled(arithmetic, key))
    ],
    ids=lambda value: value if isinstance(value, str) else "-".join(value),
)
def test_no_approximation_decides_an_op(key, arithmetic):
    op, kind, _ = key
    case = GENERATORS[key](Draw(0, op, kind))
    try:
        shapes = [y.shape for y in case_outputs(case, op)] if arithmetic != "reference" else ()
        model = tfl2jax.load(case.file(op, shapes), arithmetic=arithmetic, backends="CpuRef")
    except tfl2jax.UnsupportedError:
        pytest.skip("this arithmetic refuses the case")
    approximations = compiled(model, case.calls[0]).approximations
    assert not (must_be_exact(key) and approximations)


def case_outputs(case, op):
    model = tfl2jax.load(case.file(op), backends="CpuRef")
    return jax.tree.leaves(model.step(model.init_state(), *case.calls[0])[0])


@needs_shared
@pytest.mark.parametrize("name", SUPPORTED if IS_WHOLE else ["mlperf_kws_int8"])
def test_no_approximation_decides_an_integer_model(name):
    for model in entry_points(PATHS[name], backends="CpuRef").values():
        approximations = compiled(model, calls_for(model, name)[0]).approximations
        assert not (probes.kind_of(model) == "integer" and approximations)


@pytest.mark.parametrize(("narrow", "name"), [("float16", "f16"), ("bfloat16", "bf16")])
def test_a_cast_and_back_is_kept(narrow, name):
    net = Net()
    there = net.add("CAST", net.input("float32", (64,)), type=narrow)
    model = tfl2jax.load(file_of(net.returning(net.add("CAST", there, type="float32"))))
    assert f"cvt.rn.{name}.f32" in compiled(model, [np.zeros(64, np.float32)]).ptx


def test_a_hybrid_scale_is_rounded_before_it_is_inverted():
    x = np.zeros(64, np.float32)
    hlo = h100.compiled(lambda x: hybrid.quantize_group(x, asymmetric=True).codes, x).hlo
    assert hlo.count(" reduce-precision(") >= 2


def test_products_and_sums_are_rounded_apart():
    assert "fma." not in h100.compiled(lambda x: x * x + 1, np.zeros(64, np.float32)).ptx


def test_no_remedy_for_the_cpu_reaches_the_program():
    model = tfl2jax.load(DIGITS)
    batch = np.zeros((64, *model.inputs[0].shape), np.int8)
    exported = jax.export.export(jax.jit(jax.vmap(model)), platforms=["cuda"])(batch)
    assert not re.search("optimization_barrier|stablehlo.while", exported.mlir_module())
    assert "tfl2jax_generated" not in h100.compiled(jax.vmap(model), batch).hlo
