"""Corners of stock LiteRT that the random one-op models seldom reach."""

import itertools
import struct

import numpy as np
import pytest
from building import Net, file_of
from checking import assert_agree

import tfl2jax
from tfl2jax import ir
from tfl2jax.ops import RULES
from tfl2jax.profiles import PROFILES

PADDINGS = {"SAME": 1, "VALID": 2}


def assert_equals_stock(oracle, file, *inputs, exact=False):
    (expected,) = oracle.run(file, [inputs], runtime="xnnpack")
    assert_agree(tfl2jax.load(file, arithmetic="xnnpack")(*inputs), expected, exact=exact)


@pytest.mark.parametrize("type", ["int8", "uint8"])
def test_requantizing_at_every_magnitude_of_the_ratio(type, oracle):
    random, net = np.random.default_rng(0), Net()
    codes = np.arange(256).astype(type)
    x = net.input(type, codes.shape, q=(0.05, 100))
    # These two lie so near a tie that a multiplier with one bit more gives other codes.
    ratios = [3.1249492, 2.0312738, 2.0**-8, 1.99999, 2.0**7, *2 ** random.uniform(-9, 8, 40)]
    outputs = [net.add("QUANTIZE", x, shape=(256,), q=(0.05 / ratio, 90)) for ratio in ratios]
    assert_equals_stock(oracle, file_of(net.returning(*outputs)), codes, exact=True)


@pytest.mark.parametrize(
    ("type", "size", "has_shape", "first_scale"),
    [
        ("int4", 32, False, 0.02),
        ("int4", 64, True, 0.02),
        ("int4", 32, False, 0.0),
        ("int4", 32, False, -0.02),
        ("int4", 32, True, -0.02),
        ("int4", 16, False, 0.02),
        ("int8", 32, True, 0.02),
    ],
)
def test_dense_layers_in_blocks(type, size, has_shape, first_scale, oracle):
    random, net = np.random.default_rng(0), Net()
    scales = random.uniform(0.01, 0.05, (24, 128 // size))
    scales[0, 0] = first_scale
    shape = (1, size) if has_shape else ()
    blocks = ir.BlockQuantization(net.constant(scales, "float16"), None, size, shape)
    w = net.constant(random.integers(-8, 8, (24, 128)), type, block_quantization=blocks)
    bias = net.constant(random.normal(size=24), "float32")
    net.returning(
        net.add("FULLY_CONNECTED", net.input("float32", (3, 128)), w, bias, shape=(3, 24))
    )
    assert_equals_stock(oracle, file_of(net), random.standard_normal((3, 128), np.float32))


def upsampling(padding, cells, stride, size, results):
    """Returns one upsampled picture for each of the stored shapes in `results`."""
    random, net = np.random.default_rng(0), Net()
    operands = [
        net.input("float32", (1, *size, 2)),
        net.constant(random.normal(size=(3, *cells, 2)), "float32"),
        net.constant(random.normal(size=3), "float32"),
    ]
    options = struct.pack("<3i", PADDINGS[padding], stride[1], stride[0])
    outputs = [net.tensor(shape=shape) for shape in results]
    for y in outputs:
        net.node("CUSTOM:Convolution2DTransposeBias", operands, [y], custom_options=options)
    return file_of(net.returning(*outputs))


@pytest.mark.parametrize("padding", PADDINGS)
@pytest.mark.parametrize(("cells", "stride"), [((2, 3), (2, 2)), ((4, 3), (3, 1))])
def test_mediapipe_upsamples_to_each_size_that_fits(padding, cells, stride, oracle):
    size = (3, 4)
    first = np.multiply(stride, np.subtract(size, 1)) + (1 if padding == "SAME" else cells)
    sizes = itertools.product(*map(range, first, first + stride))
    file = upsampling(padding, cells, stride, size, [(1, *each, 3) for each in sizes])
    x = np.random.default_rng(1).standard_normal((1, *size, 2), np.float32)
    assert_equals_stock(oracle, file, x)


@pytest.mark.parametrize(
    ("size", "stored"), [((None, None), (1, None, None, 3)), ((3, 5), ()), ((3, 5), (1, 1, 1, 3))]
)
def test_mediapipe_upsamples_by_its_strides_where_no_stored_size_fits(size, stored):
    model = tfl2jax.load(upsampling("SAME", (2, 2), (2, 2), size, [stored]))
    assert model(np.ones((1, 3, 5, 2), np.float32)).shape == (1, 6, 10, 3)


@pytest.mark.parametrize("padding", PADDINGS)
@pytest.mark.parametrize(("window", "size"), [((2, 2), (5, 7)), ((3, 2), (4, 6)), ((3, 4), (7, 5))])
def test_mediapipe_pools_and_unpools_odd_sizes_with_ties_and_nans(padding, window, size, oracle):
    net = Net()
    rounded = np.ceil if padding == "SAME" else np.floor
    small = rounded(np.divide(size, window)).astype(int)
    pooled = [net.tensor(shape=(1, *small.tolist(), 3)) for _ in range(2)]
    spread = net.tensor(shape=(1, *(small * window).tolist(), 3))

    def options(padding):
        return struct.pack("<6i16x", PADDINGS[padding], *window[::-1], *window[::-1], 0)

    x = net.input("float32", (1, *size, 3))
    net.node("CUSTOM:MaxPoolingWithArgmax2D", [x], pooled, custom_options=options(padding))
    net.node("CUSTOM:MaxUnpooling2D", pooled, [spread], custom_options=options("VALID"))
    values = np.random.default_rng(0).choice(
        np.float32([-np.inf, -2, -1, 1, np.nan]), (1, *size, 3)
    )
    assert_equals_stock(oracle, file_of(net.returning(pooled[0], spread)), values)


@pytest.mark.parametrize(
    ("op", "change"),
    [
        ("FULLY_CONNECTED", {"bias_q": None}),
        ("CONV_2D", {"bias_q": None}),
        ("DEPTHWISE_CONV_2D", {"bias_q": None, "depth_multiplier": 1}),
        ("DEPTHWISE_CONV_2D", {"depth_multiplier": 3}),
        ("FULLY_CONNECTED", {"zero_point": 1}),
        ("FULLY_CONNECTED", {"type": "int2"}),
    ],
    ids=str,
)
def test_layers_that_xnnpack_leaves_to_the_optimized_kernels(op, change, oracle):
    def layer(type="int8", zero_point=0, bias_q=(2.0**-8, 0), **options):
        random, net = np.random.default_rng(0), Net()
        shape = (16, 16) if op == "FULLY_CONNECTED" else (1, 1, 1, 16)
        if op == "FULLY_CONNECTED":
            options["keep_num_dims"] = True
        else:
            options |= {"stride_h": 1, "stride_w": 1}
        outputs = 1 if op == "CONV_2D" else 16
        operands = (
            net.input("int8", (1, 24, 24, 16), q=(2.0**-4, 3)),
            net.constant(random.integers(-2, 2, shape), type, q=(2.0**-4, zero_point)),
            net.constant(random.integers(-99, 99, outputs), "int32", q=bias_q),
        )
        # Such scales put many results on a tie, which the two round differently.
        y = net.add(op, *operands, shape=(1, 24, 24, outputs), q=(2.0**-2, 0), **options)
        return file_of(net.returning(y))

    x = np.random.default_rng(1).integers(-128, 128, (1, 24, 24, 16), np.int8)
    assert_equals_stock(oracle, layer(**change), x, exact=True)


def assert_equals_both(oracle, net, *inputs):
    """With XNNPACK and without."""
    for runtime in ("xnnpack", "optimized"):
        (expected,) = oracle.run(file := file_of(net), [inputs], runtime=runtime)
        assert_agree(tfl2jax.load(file, arithmetic=runtime)(*inputs), expected, exact=True)


def codes(type, *shape):
    lowest, highest = ir.code_range(np.dtype(type))
    return np.random.default_rng(shape).integers(lowest, highest, shape, type, endpoint=True)


@pytest.mark.parametrize("type", ["int8", "uint8"])
@pytest.mark.parametrize(
    "shapes",
    [
        ((1, 90, 43), (1, 90, 1)),
        ((43,), (3, 30, 43)),
        ((5, 1, 27), (1, 31, 27)),
        ((1, 9, 1, 21), (4, 1, 7, 1)),
        ((3, 1, 5, 1, 19), (1, 4, 1, 6, 19)),
        ((40, 9, 3, 1), (40, 1, 1, 1)),
    ],
    ids=str,
)
def test_a_sum_that_xnnpack_declines_goes_in_runs(shapes, type, oracle):
    """Under these scales, many sums lie so near a tie that the roundings before it decide."""
    net = Net()
    a, b = (net.input(type, n, q=(s, 9)) for n, s in zip(shapes, (0.125, 2**-22), strict=True))
    net.returning(net.add("ADD", a, b, shape=np.broadcast_shapes(*shapes), q=(0.25, 11)))
    assert_equals_both(oracle, net, *(codes(type, *shape) for shape in shapes))


@pytest.mark.parametrize("type", ["int8", "int16"])
@pytest.mark.parametrize("padding", PADDINGS)
def test_a_transposed_convolution_with_gaps_and_no_bias(padding, type, oracle):
    net, side = Net(), 60 - (padding == "VALID")
    operands = [
        net.constant([1, side, side, 8], "int32"),
        net.constant(codes("int8", 8, 2, 2, 3).clip(-127), q=(np.linspace(0.01, 0.02, 8), 0, 0)),
        net.input(type, (1, 20, 20, 3), q=(0.1, 0)),
    ]
    options = {"stride_h": 3, "stride_w": 3, "padding": padding}
    net.returning(
        net.add(
            "TRANSPOSE_CONV", *operands, type=type, shape=(1, side, side, 8), q=(0.15, 0), **options
        )
    )
    assert_equals_both(oracle, net, codes(type, 1, 20, 20, 3))


@pytest.mark.parametrize("type", ["int8", "uint8"])
@pytest.mark.parametrize("op", ["LOG_SOFTMAX", "RESIZE_BILINEAR", "SUM"])
def test_ops_whose_optimized_kernels_seldom_differ(op, type, oracle):
    net, shape = Net(), (1, 80, 50, 24)
    x, q = net.input(type, shape, q=(0.0371, 100)), (0.0371, 100)
    if op == "RESIZE_BILINEAR":
        y = net.add(op, x, net.constant([96, 75], "int32"), q=q, half_pixel_centers=True)
    elif op == "SUM":
        y = net.add(op, x, net.constant([3], "int32"), q=(0.0371 * 12, 100))
    else:
        y = net.add(op, x, q=(1 / 16, ir.code_range(np.dtype(type))[1]))
    assert_equals_both(oracle, net.returning(y), codes(type, *shape))


@pytest.mark.parametrize("type", ["int4", "uint4"])
def test_quantizing_to_other_widths(type, oracle):
    net = Net()
    y = net.add("QUANTIZE", net.input(shape=[43]), type=type, shape=[43], q=(0.5, 0))
    net.returning(net.add("DEQUANTIZE", y, type="float32", shape=[43]))
    assert_equals_both(oracle, net, np.arange(-21, 22, dtype=np.float32) / 4)


def test_negating_symmetric_codes(oracle):
    net = Net()
    net.returning(net.add("NEG", net.input("int8", [255], q=(0.1, 0)), shape=[255], q=(0.1, 0)))
    assert_equals_both(oracle, net, np.arange(-127, 128, dtype=np.int8))


@pytest.mark.parametrize("runtime", ["xnnpack", "optimized", "xnnpack-arm", "optimized-arm"])
def test_every_quantized_form_has_a_variant_without_a_condition(runtime):
    for op, rules in RULES.items():
        covered = {
            kind for x in PROFILES[runtime].variants_of(op) if not x.when for kind in x.schemes
        }
        ends = (slot for rule in rules for slot in (*rule.inputs[:1], *rule.outputs[:1]))
        wanted = {kind for slot in ends for kind in slot.kinds if kind.startswith("q")}
        assert wanted <= covered or op == "SOFTMAX", op  # Its two conditions leave nothing out.
