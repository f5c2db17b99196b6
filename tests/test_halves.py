"""Activations in float16 and bfloat16."""

from dataclasses import replace

import numpy as np
import pytest
from building import Net, file_of
from checking import assert_equal
from generators import GENERATORS, Draw, seeds
from generators.networks import LAYERS, Network
from guarding import assert_stays_in_bounds, needs_target, traced_programs

import tfl2jax
from tfl2jax import formats, ir
from tfl2jax.codegen import regions
from tfl2jax.testing import OracleError, assert_parity, parity

OPS = """AVERAGE_POOL_2D BATCH_MATMUL CONV_2D DEPTHWISE_CONV_2D FULLY_CONNECTED GELU
L2_NORMALIZATION MAX_POOL_2D MEAN PRELU RESIZE_BILINEAR SOFTMAX SUM TRANSPOSE_CONV
UNIDIRECTIONAL_SEQUENCE_RNN""".split()


def narrowed(file, type):
    def narrow(x):
        if x.type != "float32":
            return x
        return replace(
            x, type=type, data=None if x.data is None else x.data.astype(ir.DTYPES[type])
        )

    module = formats.read(file)
    return formats.write(module.mapped(lambda g: replace(g, tensors=tuple(map(narrow, g.tensors)))))


def narrowed_inputs(case, type):
    return [x.astype(ir.DTYPES[type]) if x.dtype == np.float32 else x for x in case.inputs]


def assert_close(ours, theirs, type):
    for a, b in zip(parity.as_tuple(ours), theirs, strict=True):
        assert a.dtype == type
        assert parity.agrees(np.float32(a), np.float32(b), tolerance=parity.HALF_TOLERANCES[type])


@pytest.mark.parametrize("type", ir.HALVES)
@pytest.mark.parametrize("op", OPS)
def test_an_op_is_near_its_float32_twin_and_to_litert_where_that_runs_it(op, type, oracle):
    key = next(key for key in GENERATORS if key[:2] == (op, "float32"))
    for seed in seeds(key, weight=0.5):
        case = GENERATORS[key](Draw(seed, op, "float32"))
        (wide,) = oracle.run(case.file(op), case.calls[:1])
        file = narrowed(case.file(op, [y.shape for y in wide]), type)
        inputs = narrowed_inputs(case, type)
        model = tfl2jax.load(file)
        assert_close(ours := model.step(model.init_state(), *inputs)[0], wide, type)
        try:
            (stock,) = oracle.run(file, [inputs], runtime="xnnpack")
        except OracleError:
            continue
        assert_close(ours, stock, type)


def test_a_report_allows_a_few_roundings(oracle):
    random, net = np.random.default_rng(0), Net()
    x = net.input(shape=(4, 64))
    for _ in range(3):
        w = net.constant(random.normal(size=(64, 64)) / 8, "float32")
        x = net.add("TANH", net.add("FULLY_CONNECTED", x, w, shape=(4, 64)), shape=(4, 64))
    report = assert_parity(narrowed(file_of(net.returning(x)), "float16"))
    assert report.against == "LiteRT with XNNPACK"


@needs_target
@pytest.mark.parametrize("name", LAYERS)
def test_generated_code_holds_float16(name, monkeypatch):
    monkeypatch.setattr(regions, "FEWEST_VALUES", 0)
    for seed in seeds(name, weight=0.5):
        network = Network(d := Draw(seed, "", "float32"))
        network.grow(d.choice(*LAYERS))
        network.grow(name)
        file, inputs = narrowed(network.file(), "float16"), narrowed_inputs(network, "float16")
        expected = parity.as_tuple(tfl2jax.load(file, backends="CpuRef")(*inputs))
        with traced_programs() as traced:
            assert_close(tfl2jax.load(file, backends="CpuAcc")(*inputs), expected, "float16")
        for program, constants in traced:
            assert_stays_in_bounds(program, constants, seed)


def test_each_result_is_rounded_by_itself():
    net, x = Net(), np.random.default_rng(0).uniform(-9, 9, 200).astype(np.float16)
    first = net.input("float16", [200])
    y = net.add(
        "SUB", net.add("MUL", net.add("ADD", first, net.constant([100], "float16")), first), first
    )
    assert_equal(tfl2jax.load(file_of(net.returning(y)))(x), (x + np.float16(100)) * x - x)
