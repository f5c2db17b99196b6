"""Comparisons with a runtime, with another arithmetic, and with recorded outputs."""

import numpy as np
import pytest
from building import Net, file_of, quantized_net
from checking import DIGITS

import tfl2jax
from tfl2jax.testing import OracleError, assert_parity, compare, samples
from tfl2jax.testing.oracle import MODELLED_VERSION, Oracle

FILE = file_of(quantized_net())


@pytest.mark.usefixtures("oracle")
@pytest.mark.parametrize("arithmetic", ["reference", "xnnpack"])
def test_every_inner_tensor_is_compared(arithmetic):
    report = assert_parity(FILE, arithmetic=arithmetic)
    assert [(row["tensor"], row["error"]) for row in report.records()] == [
        ("features", 0),
        ("flat", 0),
        ("scores", 0),
    ]


@pytest.mark.usefixtures("oracle")
def test_a_runtime_that_refuses_the_file_raises():
    net = quantized_net()
    net.returning(net.add("CUSTOM:Mine", net.outputs[0], q=(1.0, 0)))
    with pytest.raises(OracleError, match="Mine"):
        compare(file_of(net), custom_ops={"Mine": lambda x: x})


@pytest.mark.parametrize("layer", [0, 1, 2])
def test_a_planted_scale_is_named_first(layer):
    model = tfl2jax.load(DIGITS)
    key = list(model.tensors)[model._plan.graph.nodes[layer].inputs[1]]
    scale, zero_point = model.tensors[key].quantization
    report = compare(model.with_quantization({key: (1.5 * scale, zero_point)}), against=model)
    assert not report.ok
    assert [row.node for row in report.rows if not row.ok_alone] == [layer]
    assert report.first_divergence.node == layer
    assert f"(node {layer}," in repr(report)


def test_against_float_it_is_a_quantization_debugger():
    model = tfl2jax.load(FILE)
    features = compare(model, against="float").rows[0]
    assert 0.4 < features.error_alone < 0.51
    assert 30 < features.snr < 60
    assert 0.3 < features.saturation < 0.7  # Its ReLU's zero is the lowest code.
    squeezed = compare(model.with_quantization({"features": (0.003, -128)}), against="float")
    assert squeezed.first_divergence.tensor == "features"
    assert squeezed.rows[0].snr < 10
    assert "<svg" in squeezed._repr_html_()


def test_recorded_outputs_need_no_runtime():
    model = tfl2jax.load(FILE)
    (x,) = samples.seeded(model.inputs, 5)
    recorded = model.predict(x)
    assert compare(model, x, expected=recorded).ok
    recorded[3, 0] ^= 1
    assert compare(model, x, expected={"scores": recorded}).failing_samples == (3,)
    with pytest.raises(AssertionError, match="1 of 5 samples differ"):
        assert_parity(model, x, expected=recorded)


def test_recorded_tensors_blame_an_op_only_if_its_operands_are_right():
    model = tfl2jax.load(FILE)
    (x,) = samples.seeded(model.inputs, 2)
    device = model.replace(params={"conv/bias": model.params["conv/bias"] + 5000})
    last_only = compare(model, x, expected=device.predict(x))
    assert not last_only.ok
    assert "first op" not in last_only.summary()
    backwards = ["scores", "flat", "features"]
    report = compare(model.select(backwards), x, expected=device.select(backwards).predict(x))
    assert report.first_divergence.tensor == "features"
    assert "The first op to diverge is CONV_2D" in report.summary()


def test_the_tests_run_against_the_modelled_release(oracle):
    assert oracle.litert_version() == MODELLED_VERSION


@pytest.mark.usefixtures("oracle")
def test_a_report_names_only_a_release_that_is_not_modelled(monkeypatch):
    net = Net()
    file = file_of(net.returning(net.input("float32", (1, 1))))
    assert compare(file).summary() == "All 4 samples agree with LiteRT's reference kernels."
    monkeypatch.setattr(Oracle, "litert_version", lambda _: "2.3.0")
    assert f"2.3.0 (tfl2jax models {MODELLED_VERSION})" in compare(file).summary()


def test_seeded_inputs_are_long_enough_for_a_window():
    net = Net()
    x, window = net.input("float32", (1, 1, None, 1)), np.ones((1, 1, 400, 1), "float32")
    options = {"padding": "VALID", "stride_h": 1, "stride_w": 1}
    operands = x, net.constant(window), net.constant([0], "float32")
    net.returning(net.add("CONV_2D", *operands, shape=(1, 1, None, 1), **options))
    (seeded,) = samples.seeded_for(tfl2jax.load(file_of(net)), 2)
    assert seeded.shape[3] >= 400
