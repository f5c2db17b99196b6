"""Checking against what a device has recorded, and the report that goes into a ticket."""

import hashlib
import json
import os
import re
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from building import Net, file_of, quantized_net
from checking import DIGITS
from test_display import HOSTILE
from test_dumps import FORMATS

import tfl2jax
from tfl2jax import InputError, ir
from tfl2jax.testing import assert_parity, compare, identify, samples

FILE = file_of(quantized_net())
MODEL = tfl2jax.load(FILE)
(X,) = samples.seeded(MODEL.inputs, 3)
LAYERS = ["scores", "features", "flat"]


def with_fault(bias):
    return MODEL.replace(params={bias: MODEL.params[bias] + 5000})


@pytest.mark.parametrize("name", FORMATS)
def test_layer_dumps_name_the_faulty_layer(name, command):
    Path("m").write_bytes(FILE)
    Path(name).write_bytes(FORMATS[name](X))
    os.mkdir("dumps")
    dumps = with_fault("conv/bias").select(LAYERS).predict(X)
    for stem, values in zip(["scores", "3", "tensor_5"], dumps, strict=True):
        Path("dumps", stem + Path(name).suffix).write_bytes(FORMATS[name](values))
    report = compare(MODEL, name, expected="dumps")
    assert [(row.tensor, row.ok, row.ok_alone) for row in report.rows] == [
        ("features", False, False),
        ("flat", False, True),
        ("scores", False, True),
    ]
    if name == "raw.bin":
        for files in (["dumps"], ["flat=dumps/tensor_5.bin", "dumps/3.bin"]):
            printed = command("check", "m", name, "--expected", *files, status=1)
            assert "The first op to diverge is CONV_2D" in printed


def test_dumps_that_leave_a_gap_blame_no_op():
    recorded = dict(with_fault("dense/bias").select(["scores", "features"]).predict(X))
    report = compare(MODEL, X, expected=recorded)
    assert [(row.ok, row.ok_alone) for row in report.rows] == [(True, True), (False, None)]
    assert "record the tensors before it" in report.summary()
    assert report.matching == ()


def test_a_size_that_does_not_fit_names_both(tmp_path):
    np.zeros(14, np.int8).tofile(tmp_path / "y.bin")
    with pytest.raises(InputError, match=r"y\.bin' has 14 values, but 3 samples .* have 15 values"):
        compare(MODEL, X, expected=tmp_path / "y.bin")


def test_codes_that_were_dumped_suit_a_model_with_real_edges(tmp_path):
    MODEL.predict(X).tofile(tmp_path / "y.bin")
    assert compare(FILE, MODEL.inputs[0].dequantized(X), expected=tmp_path / "y.bin", float_io=True)


@pytest.mark.parametrize("runtime", ["xnnpack", "optimized", "micro"])
def test_a_runtime_is_identified_by_its_outputs(runtime, oracle):
    if runtime == "micro":
        pytest.importorskip("tflite_micro")
    (x,) = samples.seeded(MODEL.inputs, 1000)
    results = oracle.run(FILE, x[:, None], runtime=runtime, keep_state=True)
    recorded = np.concatenate([y for (y,) in results])
    found = identify(FILE, x, expected=recorded)
    assert runtime in found
    for name in tfl2jax.profiles.PROFILES:
        is_equal = np.array_equal(tfl2jax.load(FILE, arithmetic=name).predict(x), recorded)
        assert (name in found) == is_equal
    assert (
        f"They do match arithmetic={found[0]!r}" in compare(MODEL, x, expected=recorded).summary()
    )


def test_tolerances_are_in_steps_for_integers(command):
    recorded = MODEL.predict(X).astype(int)
    recorded[1, 2] += 2
    recorded[2, 0] -= 3
    assert compare(MODEL, X, expected=recorded, atol=2).failing_samples == (2,)
    assert "within atol=3" in assert_parity(MODEL, X, expected=recorded, atol=3).summary()
    assert compare(FILE, MODEL.inputs[0].dequantized(X), expected=recorded, float_io=True, atol=3)
    assert compare(MODEL, X, against=with_fault("dense/bias"), atol=8)
    with pytest.raises(InputError, match="atol must be"):
        compare(MODEL, atol=-1)
    Path("m").write_bytes(FILE)
    np.save("x.npy", X)
    np.savetxt("y.csv", recorded, "%d", ",")
    command("check", "m", "x.npy", "--expected", "y.csv", "--atol", 3)
    command(
        "check", "m", "x.npy", "--expected", "y.csv", "--atol", 2, "--report", "r.json", status=1
    )
    assert json.loads(Path("r.json").read_text())["failing_samples"] == [2]


def negating(name="y"):
    net = Net()
    return file_of(net.returning(net.add("NEG", net.input("float32", (1, 3)), name=name)))


def test_a_relative_tolerance_is_for_each_value():
    x, recorded = np.float32([[1, 10, 100]]), [[-1.02, -10.05, -100.5]]
    report = compare(negating(), x, expected=recorded, rtol=0.01)
    assert report.first_difference.index == (0, 0)
    assert compare(negating(), x, expected=recorded, rtol=0.01, atol=0.015)


def test_a_saved_report_is_whole_and_its_names_stay_text(tmp_path):
    (path := tmp_path / "<b>.tflite").write_bytes(negating(HOSTILE))
    report = compare(path, np.float32([[1, 2, 3]] * 2), expected=[[-1, -2, -3], [-1, np.inf, -3]])
    report.save(tmp_path / "r.html")
    page = ElementTree.parse(tmp_path / "r.html").getroot()
    assert not {"script", "b", "img", "link"} & {element.tag for element in page.iter()}
    assert list(page.iter("svg"))
    text, digest = "".join(page.itertext()), hashlib.sha256(path.read_bytes()).hexdigest()
    for part in ("Failed: <b>.tflite", digest, "reference", tfl2jax.__version__, "<script>alert"):
        assert part in text
    assert "at [0, 1]: -2.0 here, and inf there" in text
    assert str(tmp_path) not in text

    report.save(tmp_path / "r.JSON")
    fields = json.loads((tmp_path / "r.JSON").read_text(), parse_constant=pytest.fail)
    assert (fields["ok"], fields["sha256"]) == (False, digest)
    first = {"sample": 1, "tensor": HOSTILE, "index": [0, 1], "ours": -2, "theirs": "inf"}
    assert fields["first_difference"] == first
    with pytest.raises(InputError, match=r"\.html or \.json"):
        report.save(tmp_path / "r.pdf")


def test_an_assertion_starts_with_the_verdict():
    with pytest.raises(AssertionError, match=r"\A1 of 1 samples differ.*\nFirst difference"):
        assert_parity(negating(), [[1, 2, 3]], expected=[[1, 2, 3]])


def float_source(gain=1):
    """Of `quantized_net`, with one more op, and so with other indices."""
    net, weights = Net(), tfl2jax.load(FILE, arithmetic="float").params
    x = net.add("MUL", net.input("float32", (1, 6, 6, 3)), net.constant([1], "float32"))
    conv = [net.constant(weights[f"conv/{part}"]) for part in ("weights", "bias")]
    options = {"stride_h": 2, "stride_w": 2, "fused_activation_function": "RELU"}
    x = net.add("CONV_2D", x, *conv, shape=(1, 3, 3, 4), name="features", **options)
    x = net.add("RESHAPE", x, net.constant([1, 36], "int32"), shape=(1, 36), name="flat")
    dense = [net.constant(gain * weights[f"dense/{part}"]) for part in ("weights", "bias")]
    return file_of(net.returning(net.add("FULLY_CONNECTED", x, *dense, shape=(1, 5), name="other")))


def test_a_float_source_is_matched_by_name_and_by_its_outputs(tmp_path):
    (tmp_path / "source.tflite").write_bytes(float_source())
    (x,) = samples.seeded(MODEL.inputs, 20)
    x = np.int8(x // 4)
    report = compare(MODEL, x, against=tmp_path / "source.tflite")
    assert [row.tensor for row in report.rows] == ["features", "flat", "scores"]
    assert min(row.snr for row in report.rows) > 25
    real = tfl2jax.load(float_source()).predict(MODEL.inputs[0].dequantized(x))
    assert report.top_label_agreement == (real.argmax(1) == MODEL.predict(x).argmax(1)).mean()
    wrong = compare(MODEL, x, against=float_source(gain=-1), atol=2)
    assert wrong.first_divergence.op == "FULLY_CONNECTED"
    assert re.search(r"top label agrees for 0\.0%", wrong.summary())


def test_inputs_and_outputs_pair_up_by_signature_name():
    def subtracting(order):
        net = Net()
        inputs = {name: net.input("float32", (1,)) for name in order}
        y = net.add("SUB", inputs["a"], inputs["b"], shape=(1,))
        return file_of(net.returning(y), signatures=(ir.Signature("f", 0, inputs, {"y": y}),))

    assert compare(subtracting("ab"), against=subtracting("ba"))
    with pytest.raises(InputError, match="another graph, whose inputs do not pair up"):
        compare(FILE, against=DIGITS)
