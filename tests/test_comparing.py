"""Comparisons with a runtime, with another arithmetic, and with recorded outputs."""

import pytest
from building import file_of, quantized_net
from checking import DIGITS

import tfl2jax
from tfl2jax.testing import OracleError, assert_parity, compare, samples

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
