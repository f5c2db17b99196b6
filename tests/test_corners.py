"""NaN, infinities, ties, exact quotients, zero points and absent options, in every op."""

import jax
import numpy as np
import pytest
from building import Net, file_of
from checking import assert_agree, assert_equal
from generators import GENERATORS, ORACLES, Draw, seeds, subgraphs
from generators.corners import CORNERS, cornered, with_constant_inputs, with_zero_points
from generators.drawing import Case, Operand, constant
from generators.subgraphs import applying

import tfl2jax
from tfl2jax.formats import read
from tfl2jax.ops.facts import PER_SAMPLE
from tfl2jax.profiles import PROFILES
from tfl2jax.testing.parity import as_tuple

NAN, INF = np.nan, np.inf
FLOAT, INDEX = Operand("float32"), Operand("int32")

NOT_FOLLOWED = {
    "huge": "CONV FULLY MATMUL POOL RESIZE SUM MEAN PROD RNN LSTM SVDF SPARSE WINDOW SCATTER FFT "
    "CUSTOM LOCAL",
    "infinite": "LSTM FFT CUSTOM LOCAL",
    "nan": "LSTM FFT UNIQUE CUSTOM LOCAL",
}
"""Parts of the names of the ops that docs/differences.md lists for each corner."""


def floats(value):
    return Operand("float32", None, np.float32(value))


def first_step(model, inputs):
    with jax.enable_x64(True):
        return as_tuple(model.step(model.init_state(), *inputs)[0])


def assert_alike(actual, expected):
    """Value by value, since beside a huge one the parity rule would let any other pass."""
    for ours, theirs in zip(actual, expected, strict=True):
        if theirs.dtype.kind == "c":
            ours, theirs = (np.stack([x.real, x.imag]) for x in (ours, theirs))
        if theirs.dtype.kind != "f":
            np.testing.assert_array_equal(ours.ravel(), theirs.ravel())
            continue
        theirs = theirs.astype(np.float64).ravel()
        ordinary = abs(theirs)[abs(theirs) < 1e4].max(initial=0)
        np.testing.assert_allclose(ours.ravel(), theirs, rtol=1e-3, atol=1e-4 * ordinary + 1e-30)


def assert_follows(oracle, op, case, runtime="reference"):
    file = case.file(op)
    (expected,) = oracle.run(file, case.calls, runtime=runtime)
    assert_equal(tfl2jax.load(file, arithmetic=runtime)(*case.inputs), tuple(expected))


def computes_on_floats(key):
    has_runtime = ORACLES.get(key[0], "reference") and key[1].startswith("float")
    return has_runtime and GENERATORS[key].__module__ != "generators.shapes"


FLOAT_KEYS = [key for key in GENERATORS if computes_on_floats(key)]


@pytest.mark.parametrize(
    ("runtime", "key"),
    [
        (runtime, key)
        for runtime in ("reference", "xnnpack", "optimized", "micro")
        for key in FLOAT_KEYS
        if runtime == "reference" or (key[0] in PROFILES[runtime].on_floats and key[1] == "float32")
    ],
    ids=lambda value: value if isinstance(value, str) else "-".join(value),
)
def test_op_equals_its_runtime_on_special_values(runtime, key, oracle):
    op, kind, _ = key
    corners = [c for c in CORNERS if not any(n in op for n in NOT_FOLLOWED.get(c, "").split())]
    if ORACLES.get(op, runtime) == "micro":
        pytest.importorskip("tflite_micro")
    if runtime == "xnnpack":  # What it makes of a NaN depends on the processor.
        corners = ["zero", "tied"] if "CONV" in op or "POOL" in op else ["infinite"]
    if key[2] == "sparse_weights":  # The weights that are left out count as zeros here.
        corners = ["zero", "tied"]
    if op == "FLOOR_DIV":  # LiteRT refuses a divisor of zero.
        corners = ["nan", "infinite", "huge"]
    for seed in seeds(key, weight=0.25):
        d = Draw(seed, op, kind)
        case = GENERATORS[key](d)
        if runtime == "micro" and op in ("CAST", "ARG_MAX", "ARG_MIN"):
            case.outputs = [INDEX]
            case.options |= {"output_type": "INT32"} if "ARG" in op else {}
        if "CONV" in op:  # LiteRT's kernel sets differ on whether padding meets the filter.
            case.operands[1].is_constant = True
            case = Case(case.operands, case.outputs, **case.options)
        calls = [[cornered(d, x, corner) for x in case.inputs] for corner in corners * 2]
        file = case.file(op)
        if runtime == "micro":
            file = case.file(op, [y.shape for y in oracle.run(file, case.calls[:1])[0]])
        kernels = ORACLES.get(op, runtime)
        model = tfl2jax.load(file, arithmetic=runtime)
        for inputs, expected in zip(calls, oracle.run(file, calls, runtime=kernels), strict=True):
            assert_alike(first_step(model, inputs), expected)


@pytest.mark.parametrize(
    "op", "DIV MAXIMUM CAST REDUCE_MAX ARG_MIN TOPK_V2 RELU6 RSQRT MEAN MAX_POOL_2D".split()
)
def test_folding_treats_special_values_alike(op, oracle):
    key = next(key for key in GENERATORS if key[:2] == (op, "float32"))
    case = GENERATORS[key](d := Draw(1, *key[:2]))
    inputs = [cornered(d, cornered(d, x, "infinite"), "nan") for x in case.inputs]
    (expected,) = oracle.run(case.file(op), [inputs])
    folded = tfl2jax.load(with_constant_inputs(case, inputs).file(op))
    assert_alike(first_step(folded, []), expected)


@pytest.mark.parametrize("op", ["ARG_MAX", "ARG_MIN"])
@pytest.mark.parametrize("size", [3, 4, 7, 9])
def test_nan_in_any_places_of_a_row(op, size, oracle):
    is_nan = np.arange(2**size)[:, None] >> np.arange(size) & 1
    x = np.where(is_nan, NAN, np.random.default_rng(0).normal(size=is_nan.shape))
    assert_follows(oracle, op, Case([floats(x), constant([1])], INDEX, output_type="INT32"))


def test_a_nan_stays_within_the_windows_that_hold_it(oracle):
    x, w = np.ones((1, 20, 20, 3), np.float32), constant(np.ones((4, 3, 3, 3)), "float32")
    x[0, 5, 5, 0], x[0, 12, 10, 1] = NAN, INF
    case = Case([floats(x), w, constant([0] * 4, "float32")], FLOAT, stride_h=1, stride_w=1)
    assert_follows(oracle, "CONV_2D", case)
    model, batch = tfl2jax.load(case.file("CONV_2D")), np.stack([np.ones_like(x), x])
    assert_equal(jax.jit(jax.vmap(model))(batch), np.stack([model(each) for each in batch]))
    operands = [constant([1, 40, 40, 4]), w, floats(x)]
    assert_follows(oracle, "TRANSPOSE_CONV", Case(operands, FLOAT, stride_h=2, stride_w=2))


WHOLE = np.arange(1, 301, dtype=np.float32)
RUNS_OF_41 = np.float32(WHOLE[:, None] * np.ones(41))
POOL_OF_41 = {"filter_height": 1, "filter_width": 41, "stride_h": 1, "stride_w": 1}
QUOTIENTS = {
    "by a constant": ("DIV", Case([floats(41 * WHOLE), constant(41, "float32")], FLOAT)),
    "by a broadcast": ("DIV", Case([floats(np.outer(WHOLE, WHOLE)), floats(WHOLE)], FLOAT)),
    "mean": ("MEAN", Case([floats(RUNS_OF_41), constant([1])], FLOAT)),
    **{
        op: (op, Case([floats(RUNS_OF_41[None, ..., None])], FLOAT, padding="VALID", **POOL_OF_41))
        for op in ("AVERAGE_POOL_2D", "L2_POOL_2D")
    },
    "length": ("L2_NORMALIZATION", Case([floats(np.outer(WHOLE, [0, 1]))], FLOAT)),
    "hard swish": ("HARD_SWISH", Case([floats(WHOLE / 50 - 3)], FLOAT)),
    "root": ("RSQRT", Case([floats(WHOLE)], FLOAT)),
}


@pytest.mark.parametrize("name", QUOTIENTS)
def test_a_quotient_is_rounded_once(name, oracle):
    assert_follows(oracle, *QUOTIENTS[name])


def test_a_quotient_has_its_gradients():
    model = tfl2jax.load(Case([floats([[1, 2]]), floats(4)], FLOAT).file("DIV"))
    gradients = jax.jit(jax.grad(lambda a, b: model(a, b).sum(), (0, 1)))
    by_a, by_b = gradients(np.float32([[1, 2]]), np.float32(4))
    assert (by_a.tolist(), by_b.tolist()) == ([[0.25, 0.25]], -3 / 16)


def test_a_hybrid_row_that_is_symmetric_about_zero_gets_litert_s_zero_point(oracle):
    random = np.random.default_rng(0)
    reach = random.uniform(1, 9, (300, 1))
    x = floats(reach * np.c_[np.ones(300), -np.ones(300), random.uniform(-1, 1, (300, 6))])
    w = constant(random.integers(-127, 128, (4, 8)), "int8", (0.01, 0))
    case = Case([x, w, None], FLOAT, asymmetric_quantize_inputs=True)
    assert_follows(oracle, "FULLY_CONNECTED", case)


def test_the_lowest_integer_over_minus_one_saturates(oracle):
    operands = [Operand("int32", None, np.int32(x)) for x in ([-(2**31), -7], [-1, 2])]
    assert_follows(oracle, "DIV", Case(operands, INDEX))


def test_tied_soft_suppression_has_gradients_and_batches():
    boxes = np.float32([[2 * k, 0, 2 * k + 1, 1] for k in range(8)])
    limits = [constant(limit, "float32") for limit in (0.5, 0, 0.5)]
    operands = [constant(boxes, "float32"), floats(np.ones(8)), constant(4), *limits]
    model = tfl2jax.load(Case(operands, [INDEX, FLOAT, INDEX]).file("NON_MAX_SUPPRESSION_V5"))
    scores = np.float32([np.ones(8), np.arange(8) + 1])
    assert model.predict(scores)[0].reshape(2, 4).tolist() == [[0, 2, 6, 7], [7, 6, 5, 4]]
    gradients = jax.vmap(jax.grad(lambda scores: model(scores)[1].sum()))(scores)
    assert gradients.tolist() == [[1, 0, 1, 0, 0, 0, 1, 1], [0, 0, 0, 0, 1, 1, 1, 1]]


@pytest.mark.parametrize(
    "op",
    "ABS ADD EXP GELU LEAKY_RELU LESS LOG LOGISTIC MEAN MUL PAD PRELU RELU6 RSQRT SQRT SUM".split(),
)
def test_int16_zero_points_are_honoured(op):
    key = next(key for key in GENERATORS if key[:2] == (op, "qint16"))
    case = with_zero_points(d := Draw(1, *key[:2]), GENERATORS[key](d))
    operands, (out,) = [x for x in case.operands if not x.is_constant], case.outputs
    if op in ("LOG", "RSQRT", "SQRT"):
        operands[0].value = np.maximum(operands[0].value, operands[0].q[1] + 8000)
    reals = [np.float32(x.scale * (x.value - float(x.q[1]))) if x.q else x.value for x in operands]
    expected = tfl2jax.load(case.file(op), arithmetic="float")(*reals)
    if out.q:
        expected = np.clip(np.asarray(expected) / out.scale + out.q[1], -32768, 32767)
    actual = tfl2jax.load(case.file(op))(*(x.value for x in operands))
    # The tables are straight between their points, and the least zero point is 1,000.
    np.testing.assert_allclose(np.float32(actual), np.float32(expected), atol=100 * bool(out.q))


@pytest.mark.parametrize("type", ["int8", "int16"])
@pytest.mark.parametrize("op", ["CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV"])
def test_a_filter_s_zero_point_is_honoured(op, type, oracle):
    random, options = np.random.default_rng(0), {"stride_h": 1, "stride_w": 1}
    x = Operand(type, (0.5, 0), random.integers(-50, 50, (1, 5, 9, 4)).astype(type))
    steps = random.integers(-50, 50, (1 if "DEPTH" in op else 4, 3, 3, 4))
    bias = constant([0] * 4, "int32" if type == "int8" else "int64", (0.25, 0))

    def file(zero_point):
        w = constant(steps + zero_point, "int8", (0.5, zero_point))
        operands = [constant(x.shape), w, x] if "TRANSPOSE" in op else [x, w]
        return Case([*operands, bias], Operand(type, (32.0, 0)), **options).file(op)

    assert_equal(tfl2jax.load(file(40))(x.value), tuple(oracle.run(file(0), [[x.value]])[0]))


@pytest.mark.parametrize(
    "key",
    [
        ("ADD", "qint16", "powers_of_two"),
        ("SUB", "qint16", "powers_of_two"),
        ("BIDIRECTIONAL_SEQUENCE_RNN", "float32", "rnn"),
        ("SOFTMAX", "float32", "softmax"),
    ],
    ids="-".join,
)
def test_a_node_without_an_option_table_gets_zeros(key, oracle):
    op, kind, _ = key
    cases = (GENERATORS[key](Draw(seed, op, kind)) for seed in range(100))
    case = next(
        case
        for case in cases
        if not (case.options.get("time_major") or case.options.get("merge_outputs"))
    )
    case.lacks_option_table = True
    model = tfl2jax.load(case.file(op))
    (expected,) = oracle.run(case.file(op), case.calls[:1])
    assert_agree(first_step(model, case.calls[0]), expected)


def test_an_lstm_without_an_option_table_is_batch_major(oracle):
    """The schema's default is time-major. LiteRT's LSTM without an activation is no oracle."""
    op = "BIDIRECTIONAL_SEQUENCE_LSTM"
    cases = (GENERATORS[op, "float32", "lstm"](Draw(seed, op, "float32")) for seed in range(100))
    case = next(c for c in cases if not (c.options["time_major"] or c.options["merge_outputs"]))
    case.options = {"time_major": False}
    explicit, case.lacks_option_table = case.file(op), True
    files, inputs = (explicit, case.file(op)), case.calls[0]
    assert_equal(*(tuple(oracle.run(file, [inputs])[0]) for file in files))
    assert_equal(*(first_step(tfl2jax.load(file), inputs) for file in files))


def test_denormals_are_flushed():
    case = Case([floats([1e-40, 1e-20]), floats([1e3, 1e-20])], FLOAT)
    assert tfl2jax.load(case.file("MUL"))(*case.inputs).tolist() == [0, 0]


def test_a_hybrid_convolution_by_int2_weights_equals_that_by_int8_ones(oracle):
    random = np.random.default_rng(0)
    x, codes = floats(random.normal(size=(1, 5, 5, 8))), random.integers(-2, 2, (8, 3, 3, 8))
    bias, strides = constant(np.ones(8), "float32"), {"stride_h": 1, "stride_w": 1}
    narrow, wide = (
        Case([x, constant(codes, type, (0.1, 0)), bias], FLOAT, **strides).file("CONV_2D")
        for type in ("int2", "int8")
    )
    assert_agree(tfl2jax.load(narrow)(x.value), oracle.run(wide, [[x.value]])[0])


@pytest.mark.parametrize("runtime", [name for name in PROFILES if PROFILES[name].on_floats])
def test_a_variant_for_floats_has_the_facts_of_its_rule(runtime):
    case = Case([floats([[1, 2]]), constant([1])], FLOAT)
    (graph,) = read(case.file("REDUCE_MAX")).graphs
    rule = PROFILES[runtime].rule_for(graph, graph.nodes[0])
    assert rule.facts is PER_SAMPLE


@pytest.mark.parametrize(("op", "expected"), [("ADD", [3, 1, 13]), ("SUB", [-1, 1, -11])])
def test_a_scatter_runs_any_region(op, expected):
    x, places = floats([1, 1, 1]), constant([[0], [2], [2], [3]])
    options = {"inserted_window_dims": [0], "scatter_dims_to_operand_dims": [0]}
    case = Case(
        [x, places, floats([2, 4, 8, 16])],
        FLOAT,
        subgraphs=[applying(op, x, ())],
        index_vector_dim=1,
        update_computation_subgraph_index=1,
        **options,
    )
    assert tfl2jax.load(case.file("STABLEHLO_SCATTER"))(*case.inputs).tolist() == expected


def test_a_strided_slice_cannot_pick_past_the_end():
    net = Net()
    x, begin = net.input("float32", (2, 3, 4)), net.input("int32", [2])
    ones = net.constant([1, 1], "int32")
    net.returning(
        net.add("STRIDED_SLICE", x, begin, ones, ones, ellipsis_mask=1, shrink_axis_mask=2)
    )
    model, values = tfl2jax.load(file_of(net)), np.arange(24, dtype=np.float32).reshape(2, 3, 4)
    for index, picked in ((3, 3), (-1, 3), (-100, 0)):
        assert_equal(model(values, np.int32([0, index])), values[..., picked])
    with pytest.raises(tfl2jax.InputError, match="out of range"):
        model(values, np.int32([0, 4]))


def test_a_quantized_product_of_nothing_is_one():
    x = Operand("int8", (0.5, 3), np.zeros((2, 0), np.int8))
    case = Case([x, constant([1])], x.like())
    assert tfl2jax.load(case.file("REDUCE_PROD"))(x.value).tolist() == [5, 5]


@pytest.mark.parametrize("shape", [[0, -1, 1], [-1, 0, 2], [0, -1, 4], [-1, 2]])
def test_an_empty_tensor_is_reshaped_as_litert_does(shape, oracle):
    assert_follows(oracle, "RESHAPE", Case([floats(np.zeros((0, 6))), constant(shape)], FLOAT))


def test_an_integer_lstm_refuses_a_cell_with_a_zero_point():
    case = GENERATORS["LSTM", "qint8", "integer_lstm"](Draw(0, "LSTM", "qint8"))
    cell = case.operands[19]
    cell.q = cell.scale, 100
    with pytest.raises(tfl2jax.InputError, match="zero point must be 0"):
        first_step(tfl2jax.load(case.file("LSTM")), case.calls[0])


def test_one_hot_takes_constant_int64_indices_whole():
    operands = [constant([1, 2**32 + 2], "int64"), constant(3), floats(1), floats(0)]
    case = Case(operands, FLOAT, axis=-1)
    assert tfl2jax.load(case.file("ONE_HOT"))(*case.inputs).tolist() == [[0, 1, 0], [0, 0, 0]]


def test_a_hybrid_row_with_a_nan_or_an_infinity_is_nan():
    x, w = floats([[1, NAN], [INF, 1], [127, 1]]), constant([[2, 3]], "int8", (1.0, 0))
    model = tfl2jax.load(Case([x, w, None], FLOAT).file("FULLY_CONNECTED"))
    assert_equal(model(x.value), np.float32([[NAN], [NAN], [257]]))


@pytest.mark.parametrize("shape", [(), (1,)])
@pytest.mark.parametrize("kind", ["float32", "int32"])
def test_a_scatter_whose_region_is_a_plain_add(kind, shape):
    case = subgraphs.scatter_windows(Draw(0, "", kind))
    case.subgraphs = [subgraphs.applying("ADD", case.operands[0], shape)]
    model, (x, rows, updates) = tfl2jax.load(case.file("STABLEHLO_SCATTER")), case.inputs
    rows[0], expected = rows[1], x.copy()
    np.add.at(expected, rows[:, 0], updates)
    assert_agree(model(x, rows, updates), [expected])
    assert_agree(model.predict(x[None], rows[None], updates[None])[0], [expected])


@pytest.mark.parametrize("op", ["CONV_2D", "DEPTHWISE_CONV_2D", "MAX_POOL_2D", "AVERAGE_POOL_2D"])
def test_an_operand_just_too_small_for_its_window_gives_no_pixels(op, oracle):
    weights = [constant(np.ones((1, 3, 3, 1)), "float32"), constant([0], "float32")] * (
        "CONV" in op
    )
    options = {"stride_h": 1, "stride_w": 1, "padding": "VALID"}
    options |= {} if weights else {"filter_height": 3, "filter_width": 3}
    assert_follows(oracle, op, Case([floats(np.ones((1, 2, 5, 1))), *weights], FLOAT, **options))


def test_sizes_that_are_both_stored_and_computed_are_the_computed_ones():
    net = Net()
    x, sizes = net.input(shape=(2, 3)), net.constant([6, 1], "int32")
    net.node(
        "REVERSE_V2",
        [net.add("SHAPE", x, type="int32", out_type="INT32"), net.constant([0], "int32")],
        [sizes],
    )
    model = tfl2jax.load(file_of(net.returning(net.add("RESHAPE", x, sizes))))
    assert model(np.ones((2, 3))).shape == (3, 2)
