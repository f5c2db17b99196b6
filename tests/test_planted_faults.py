"""The parity checks fail on planted faults, also after a near-tie, and excuse the tie alone.

Faults are planted from outside. For a wrong op, LiteRT is handed other constants than the model
holds. For a wrong fusion or way of calling, a public method runs with other weights.
"""

import functools

import numpy as np
import pytest
from building import Net, file_of
from checking import ROOT
from flatbuffers import flexbuffers

import tfl2jax
from tfl2jax.testing import assert_parity, compare, comparison, running
from tfl2jax.testing.oracle import Oracle

SIZE, LAST_BIT = 8, 5e-7
OUR_NUDGE, THEIR_NUDGE = (np.float32([0, n * LAST_BIT, *[0] * (SIZE - 2)]) for n in (1, 3))
"""The last bits in which the two sides differ. They carry element 1 across a threshold."""

FACTORS = {"small": 1.0005, "large": 1.5}
GAIN, CODES_GAIN = np.float32([1.25, 1.5, 1.75, 1.125]), np.int8([101, 103, 107, 109])


def nudged(net, x):
    shape = net.tensors[x].shape
    return net.add("ADD", x, net.constant(OUR_NUDGE.reshape(shape)), shape=shape, name="nudged")


def rounded(net, x):
    codes = net.add("QUANTIZE", x, type="int8", shape=(1, SIZE), q=(1 / 8, 0), name="codes")
    return net.add("DEQUANTIZE", codes, type="float32", shape=(1, SIZE))


def with_tail(net, x, *others):
    """Two more ops, in which the faults lie."""
    rows = net.add("RESHAPE", x, net.constant([1, 2, 4], "int32"), shape=(1, 2, 4))
    gain = net.constant(GAIN, name="gain")
    scaled = net.add("MUL", rows, gain, shape=(1, 2, 4), name="scaled")
    net.returning(net.add("NEG", scaled, shape=(1, 2, 4), name="out"))
    return file_of(net, *others)


def samples(threshold, clear):
    """Element 1 of the first is clear of the threshold, and that of the second straddles it."""
    rest = [0.25, 0.375, 0.125, 0.75, 0.625, 0.875]
    return np.float32([[1, clear, *rest], [1, threshold - 2 * LAST_BIT, *rest]])


def integer():
    net, q = Net(), (0.1, 0)
    x = net.input("int8", (1, 4), q)
    gain = net.constant(CODES_GAIN, q=(0.01, 0), name="gain")
    scaled = net.add("MUL", x, gain, shape=(1, 4), q=q, name="scaled")
    net.returning(net.add("ADD", scaled, x, shape=(1, 4), q=(0.2, 0), name="out"))
    return file_of(net), np.int8([[100, 110, 90, 95], [-100, -110, -90, -95]])


def amplifier():
    net = Net()
    x = nudged(net, net.input("float32", (1, SIZE)))
    return with_tail(net, net.add("LOG", x, shape=(1, SIZE))), samples(2 * LAST_BIT, 0.5)


def quantizer():
    net = Net()
    x = nudged(net, net.input("float32", (1, SIZE)))
    return with_tail(net, rounded(net, x)), samples(4.5 / 8, 0.5)


def hybrid():
    net = Net()
    x = nudged(net, net.input("float32", (1, SIZE)))
    weights = net.constant(100 * np.eye(SIZE), "int8", q=(0.01, 0))
    y = net.add("FULLY_CONNECTED", x, weights, None, shape=(1, SIZE))
    return with_tail(net, y), samples(70.5 / 127, 0.3)


def detection():
    """The score of box 1 straddles that of the second best."""
    net = Net()
    scores = nudged(net, net.input("float32", (1, SIZE, 1)))
    anchors = net.constant([[n + 1, n + 1, 0.5, 0.5] for n in range(SIZE)], "float32")
    offsets = net.constant(np.zeros((1, SIZE, 4)), "float32")
    results = [net.tensor("float32", shape) for shape in ((1, 2, 4), (1, 2), (1, 2), (1,))]
    options = {
        **dict.fromkeys(["y_scale", "x_scale", "h_scale", "w_scale"], 1.0),
        **dict.fromkeys(["num_classes", "max_classes_per_detection"], 1),
        "max_detections": 2,
        "nms_score_threshold": 0.1,
        "nms_iou_threshold": 0.5,
    }
    op, stored = "CUSTOM:TFLite_Detection_PostProcess", bytes(flexbuffers.Dumps(options))
    net.node(op, [offsets, scores, anchors], results, custom_options=stored)
    return with_tail(net, results[0]), samples(0.875, 0.5)[..., None]


def stream():
    """A running sum, which carries the tie of step 1 into step 2."""
    net = Net()
    x = rounded(net, nudged(net, net.input("float32", (1, SIZE))))
    handle = net.add("VAR_HANDLE", type="resource", shared_name="sum")
    old = net.add("READ_VARIABLE", handle, type="float32", shape=(1, SIZE))
    net.node("ASSIGN_VARIABLE", [handle, new := net.add("ADD", old, x, shape=(1, SIZE))], [])
    first, body = Net(), samples(4.5 / 8, 0.5)
    own = first.add("VAR_HANDLE", type="resource", shared_name="sum")
    first.node("ASSIGN_VARIABLE", [own, first.constant(np.zeros((1, SIZE)), "float32")], [])
    net.node("CALL_ONCE", [], [], options={"init_subgraph_index": 1})
    net.nodes.insert(0, net.nodes.pop())
    return with_tail(net, new, first), body[[0, 1, 0], None]


def loop():
    """The tie is in the body, so the WHILE is off even on LiteRT's own operands."""
    net, test, body = Net(), Net(), Net()
    counts = [part.input("int32", (1,)) for part in (test, body)]
    _, x = [part.input("float32", (1, SIZE)) for part in (test, body)]
    test.returning(
        test.add("LESS", counts[0], test.constant([2], "int32"), type="bool", shape=(1,))
    )
    more = body.add("ADD", counts[1], body.constant([1], "int32"), shape=(1,))
    body.returning(more, rounded(body, nudged(body, x)))
    operands = net.constant([0], "int32"), net.input("float32", (1, SIZE))
    results = net.tensor("int32", (1,)), net.tensor("float32", (1, SIZE))
    net.node(
        "WHILE", operands, results, options={"cond_subgraph_index": 1, "body_subgraph_index": 2}
    )
    return with_tail(net, results[1], test, body), samples(4.5 / 8, 0.5)


TIES = {
    amplifier: "LOG",
    quantizer: "QUANTIZE",
    hybrid: "FULLY_CONNECTED",
    detection: "CUSTOM:TFLite_Detection_PostProcess",
    stream: "QUANTIZE",
    loop: "WHILE",
}
CASES = [
    *((graph, "small") for graph in [integer, *TIES]),
    *((graph, "large") for graph in (integer, quantizer)),
]


@functools.cache
def loaded(graph):
    file, inputs = graph()
    return tfl2jax.load(file), inputs


def wrong(gain, size):
    if gain.dtype == np.int8:
        return gain + np.int8(2 if size == "small" else 15)
    return gain * np.float32(FACTORS[size])


@pytest.fixture(autouse=True)
def their_constants(oracle, monkeypatch):
    """What LiteRT gets in the place of each of our constants. One child serves all the tests."""
    swaps = [(OUR_NUDGE, THEIR_NUDGE)]

    class Swapping(Oracle):
        def run(self, model, calls, **options):
            for ours, theirs in swaps:
                model = model.replace(ours.tobytes(), theirs.tobytes())
            return oracle.run(model, calls, **options)

        def litert_version(self):
            return oracle.litert_version()

    monkeypatch.setattr(comparison, "Oracle", Swapping)
    return swaps


@pytest.fixture
def plant(monkeypatch):
    """Makes some methods compute with a wrong gain, whenever `shows(model, inputs)`."""

    def faulty(method, size, shows):
        def run(model, *inputs, **options):
            if "gain" in model.params and shows(model, inputs):
                model = model.replace(params={"gain": wrong(model.params["gain"], size)})
            return method(model, *inputs, **options)

        return run

    def plant(names, size, shows):
        for name in names:
            method = getattr(tfl2jax.Model, name)
            monkeypatch.setattr(tfl2jax.Model, name, faulty(method, size, shows))

    return plant


EVERY_METHOD = "__call__", "step", "scan", "predict"


def assert_every_sample_fails(report):
    assert not report.ok
    assert report.failing_samples == tuple(range(report.samples))
    assert not report.near_ties


@pytest.mark.parametrize("graph", TIES)
def test_a_near_tie_is_excused_and_named_with_its_final_error(graph):
    report = assert_parity(*loaded(graph))
    assert [tie.sample for tie in report.near_ties] == list(range(1, report.samples))
    assert {(tie.op, tie.output) for tie in report.near_ties} == {(TIES[graph], "out")}
    assert f"diverges after a near-tie at {TIES[graph]} (node " in report.summary()
    assert report.near_ties[0].error == pytest.approx(report.rows[-1].error)
    assert f"final error is {report.rows[-1].error:.3g} in 'out'" in report.summary()
    assert "agree" not in repr(report) + report._repr_html_()


def test_without_a_fault_or_a_tie_the_samples_agree():
    assert "All 2 samples agree" in compare(*loaded(integer)).summary()
    model, inputs = loaded(quantizer)
    assert "All 1 samples agree" in compare(model, inputs[:1]).summary()


@pytest.mark.parametrize(("graph", "size"), CASES)
def test_a_wrong_op_fails_and_is_named(graph, size, their_constants):
    their_constants.extend((gain, wrong(gain, size)) for gain in (GAIN, CODES_GAIN))
    assert_every_sample_fails(report := compare(*loaded(graph)))
    assert report.first_divergence.tensor == "scaled"
    assert "The first op to diverge is MUL" in report.summary()


@pytest.mark.parametrize(("graph", "size"), CASES)
def test_a_wrong_fusion_fails_although_a_probe_undoes_it(graph, size, plant):
    plant(EVERY_METHOD, size, lambda model, _: len(model.outputs) == 1)
    assert_every_sample_fails(report := compare(*loaded(graph)))
    assert "No op is off by itself" in report.summary()
    assert not report.rows[-1].ok


@pytest.mark.parametrize("graph", [quantizer, hybrid])
def test_a_wrong_fusion_fails_that_only_cutting_the_graph_undoes(graph, plant):
    plant(EVERY_METHOD, "small", lambda model, _: len(model.inputs) == 1)
    assert_every_sample_fails(report := compare(*loaded(graph)))
    assert all(row.ok_alone for row in report.rows)


@pytest.mark.parametrize("graph", [integer, *TIES])
def test_a_wrong_path_for_many_calls_fails_and_is_named(graph, plant):
    plant(["predict", "scan"], "small", lambda *_: True)
    assert_every_sample_fails(report := compare(*loaded(graph)))
    assert report.failing_ways == ("scan" if graph is stream else "predict",)


@pytest.mark.parametrize("graph", [integer, hybrid])
def test_a_wrong_batch_fails_also_against_recorded_outputs(graph, plant):
    model, inputs = loaded(graph)
    recorded = model.predict(inputs)
    plant(["__call__"], "small", lambda _, inputs: len(inputs[0]) > 1)
    for report in (compare(model, inputs), compare(model, inputs, expected=recorded)):
        assert_every_sample_fails(report)
        assert report.failing_ways == ("a batch",)


def test_a_wrong_op_inside_a_loop_is_not_taken_for_its_tie(their_constants):
    their_constants[:] = [(OUR_NUDGE, OUR_NUDGE + np.float32(0.01))]
    model, inputs = loaded(loop)
    report = compare(model, inputs)
    assert report.failing_samples == (1,)
    assert report.first_divergence.op == "WHILE"


def test_an_error_within_tolerance_is_no_last_bit_for_an_op_to_amplify(their_constants):
    their_constants[:] = [(OUR_NUDGE, 100 * OUR_NUDGE)]
    report = compare(*loaded(amplifier))
    assert all(row.ok_alone for row in report.rows)
    assert report.failing_samples == (1,)


def test_a_tie_excuses_only_the_outputs_that_depend_on_it(their_constants):
    """Each of the products is within tolerance, but their errors add up."""
    net = Net()
    drifting = x = net.input("float32", (1, SIZE))
    for _ in range(3):
        drifting = net.add("MUL", drifting, net.constant(np.tile(GAIN, 2)), shape=(1, SIZE))
    net.returning(rounded(net, nudged(net, x)), drifting)
    their_constants.append((GAIN, GAIN * np.float32(1.00006)))
    report = compare(file_of(net), samples(4.5 / 8, 0.5))
    assert all(row.ok_alone for row in report.rows)
    assert_every_sample_fails(report)


@pytest.mark.parametrize("place", [0, 500, 1000])
def test_the_benchmark_sees_one_wrong_code_among_the_timed_results(place, monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    from benchmarks import checking

    model, inputs = loaded(integer)
    outputs = np.array(model.predict(*checking.repeated([inputs], 1001), progress=False))
    timed = checking.Timed(model, [inputs[:, None]])
    timed.keep(running.PREDICT, outputs)
    assert timed.check().ok
    outputs[place, 0] ^= 1
    timed.keep(running.PREDICT, outputs)
    with pytest.raises(checking.ParityError, match="in predict"):
        timed.check()
