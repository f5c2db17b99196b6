"""Convolutions, products and pooling."""

import math

import numpy as np

from generators.drawing import Case, Operand, Q, constant, generates
from tfl2jax import ir

SCHEMES = f"float32 hybrid {Q}"


def activations(d, shape):
    return d.tensor(shape, "float32" if d.kind == "hybrid" else None)


def weights(d, shape, axis, kind="qint8", per_channel=None):
    w = d.tensor(shape, kind, span=2, symmetric=kind != "quint8")
    if kind in ("qint8", "qint16"):
        w.value = np.maximum(w.value, -np.iinfo(w.type).max)
    if kind not in ("float32", "quint8") and (d.flag() if per_channel is None else per_channel):
        w.q = [d.scale(w.scale) for _ in range(shape[axis])], 0, axis
    return w


def layer(
    d, x, shape, axis, *, needs_bias=True, narrow=(), biases=("int32", "int64"), per_channel=None
):
    """Weights in the scheme that goes with `x`, a bias, and an output that suits their sums."""
    outputs, depth = shape[axis], math.prod(shape) // shape[axis]
    kind = d.kind if d.kind in ("float32", "quint8") else d.choice("qint8", "qint8", *narrow)
    w, bias = weights(d, shape, axis, kind, per_channel), d.tensor([outputs], "float32")
    options = {}
    if x.q:
        type = d.choice(*biases) if x.type == "int16" else "int32"
        sums = d.random.randint(-5000, 5000, outputs) * d.choice(1, 1, 1, 100_000)
        bias = Operand(type, (np.multiply(x.scale, w.scale), 0, 0), sums.astype(type))
        options = {"quantized_bias_type": type.upper()} if d.op != "DEPTHWISE_CONV_2D" else {}
    reach = [ir.code_range(t.value.dtype)[1] * np.mean(t.scale) if t.q else 1 for t in (x, w)]
    out = d.output(
        "float32" if not x.q else None, math.prod(reach) * depth**0.5 * d.choice(0.2, 2, 2)
    )
    bias = d.maybe_constant(bias) if needs_bias or d.flag() else None
    is_byte = w.type in ("int8", "uint8") and x.q
    return [d.maybe_constant(w) if is_byte or not w.q else w.constant(), bias], out, options


def sliding(d, channels, dilates=True):
    """An image, a window that fits inside it, and the window's options."""
    size = d.choice((1, 1), (3, 3), (3, 3), (d.integer(1, 5), d.integer(1, 5)), (9, 8))
    options = {"padding": d.choice("SAME", "VALID"), "fused_activation_function": d.activation()}
    image = []
    for axis, cells in zip("hw", size, strict=True):
        options[f"stride_{axis}"] = d.choice(1, 1, 2, 2, 3)
        dilation = d.choice(1, 1, 1, 2, 3) if dilates else 1
        if dilates:
            options[f"dilation_{axis}_factor"] = dilation
        least = (cells - 1) * dilation + 1 if options["padding"] == "VALID" else 1
        image.append(least + d.integer(0, 12))
    return activations(d, (d.choice(1, 1, 2), *image, channels)), size, options


@generates("CONV_2D", SCHEMES)
def convolution(d):
    groups, depth = d.choice(1, 1, 1, 1, 2, 3), d.choice(1, 3, 8, 16, 20, 40)
    x, size, options = sliding(d, depth * groups, dilates=d.kind != "hybrid")
    shape = d.choice(1, 5, 8, 16, 32, 40) * groups, *size, depth
    per_channel = True if d.kind == "hybrid" and groups > 1 else None
    operands, out, typed = layer(d, x, shape, 0, narrow=["qint4"], per_channel=per_channel)
    return Case([x, *operands], out, **options, **typed)


@generates("DEPTHWISE_CONV_2D", SCHEMES)
def depthwise(d):
    channels, multiplier = d.choice(2, 3, 8, 16, 33), d.choice(1, 1, 1, 2, 4)
    channels, multiplier = d.choice(*[(channels, multiplier)] * 5, (1, 8))
    x, size, options = sliding(d, channels)
    shape, per_channel = (1, *size, channels * multiplier), d.kind == "hybrid" or None
    narrow = ["qint4"] * (d.kind == "qint8")
    operands, out, _ = layer(
        d, x, shape, 3, narrow=narrow, biases=["int64"], per_channel=per_channel
    )
    return Case([x, *operands], out, depth_multiplier=multiplier, **options)


@generates("DEPTHWISE_CONV_2D", "qint8 quint8")
def depthwise_3x3(d):
    """The shapes for which Arm has assembly, with small filters, so that many sums are ties."""
    stride, padding = d.choice(1, 2), d.choice("SAME", "SAME", "VALID")
    x = d.tensor((1, *(d.integer(3 if padding == "VALID" else 1, 9) for _ in "hw"), 16))
    options = {"stride_h": stride, "stride_w": stride, "padding": padding, "depth_multiplier": 1}
    return _with_small_weights(d, x, (1, 3, 3, 16), 3, options)


def _with_small_weights(d, x, shape, axis, options):
    (w, _), out, _ = layer(d, x, shape, axis)
    w = w.having(np.clip(w.q[1] + d.random.randint(-1, 2, w.shape), *ir.code_range(w.value.dtype)))
    bias = constant([0] * shape[axis], q=(np.multiply(x.scale, w.scale), 0, 0))
    out.q = d.scale(x.scale * np.mean(w.scale) * 6), out.q[1]
    return Case([x, w.constant(), bias], out, **options)


@generates("FULLY_CONNECTED", SCHEMES)
def fully_connected(d):
    depth = d.choice(1, 2, 7, 32, 100)
    x = activations(d, (*d.shape(1, 3, 4), depth))
    narrow = ["qint4", "qint2", *["qint16"] * (d.kind == "qint16" and depth < 3)]
    operands, out, typed = layer(
        d, x, (d.choice(1, 3, 16, 50), depth), 0, needs_bias=False, narrow=narrow
    )
    flags = {"keep_num_dims": d.flag(), "asymmetric_quantize_inputs": d.flag()}
    return Case([x, *operands], out, fused_activation_function=d.activation(), **flags, **typed)


@generates("FULLY_CONNECTED CONV_2D", "qint8 quint8")
def single_rows(d):
    """Arm rounds those in another way. A large multiplier shows that."""
    outputs, depth, rows = d.choice(3, 4, 300), d.choice(7, 8, 20), d.choice(1, 1, 2)
    image = (1, 1) * (d.op == "CONV_2D")
    x = d.tensor((rows, *image, depth))
    options = {"stride_h": 1, "stride_w": 1} if image else {}
    return _with_small_weights(d, x, (outputs, *image, depth), 0, options)


def sparse(d, w, block):
    """Keeps some of a matrix's runs of `block` entries."""
    kept = d.random.rand(w.shape[0], w.shape[1] // block) < 0.5
    kept[0, 0] = True
    rows = ir.SparseLevel(0, np.int32([0, *kept.sum(1).cumsum()]), np.int32(kept.nonzero()[1]))
    levels = ir.SparseLevel(w.shape[0]), rows, ir.SparseLevel(block)
    structure = ir.Sparsity((0, 1, 2), (1,), levels)
    values = w.value.reshape(*kept.shape, block)[kept].ravel()
    return Operand(w.type, w.q, values, True, {"shape": w.shape, "sparsity": structure})


@generates("FULLY_CONNECTED", "float32 qint8")
def sparse_weights(d):
    x = d.tensor((d.integer(1, 40), 64))
    (w, bias), out, _ = layer(d, x, (d.integer(2, 40), 64), 0)
    return Case([x, sparse(d, w, 16 if x.q else 4), bias], out)


@generates("DENSIFY", "float32 float16 qint8")
def densify(d):
    w = d.tensor((d.integer(1, 5), 12))
    return Case([sparse(d, w, d.choice(2, 4))], w.like())


def in_blocks(d, rows, depth, size):
    w = d.tensor(
        (rows, depth), d.choice("qint4", "qint8") if d.op == "FULLY_CONNECTED" else "qint4"
    )
    scales = d.tensor((rows, depth // size), "float16", span=0.1)
    blocks = (
        scales.having(abs(scales.value)).constant(),
        size,
        (1, size) * (d.op == "FULLY_CONNECTED"),
    )
    return Operand(w.type, None, w.value, True, blocks=blocks)


@generates("FULLY_CONNECTED", "hybrid")
def blockwise_weights(d):
    w, bias = in_blocks(d, 8, 96, 32), d.choice(None, d.tensor([8], "float32").constant())
    return Case(
        [activations(d, (d.integer(1, 3), 96)), w, bias],
        Operand("float32"),
        asymmetric_quantize_inputs=d.flag(),
    )


@generates("EMBEDDING_LOOKUP", "hybrid")
def quantized_rows(d):
    table = weights(d, (9, 64), 0, d.choice("qint8", "qint4", "qint2")).constant()
    return Case([d.indices([5], 9), d.choice(table, in_blocks(d, 9, 64, 32))], Operand("float32"))


@generates("BATCH_MATMUL", "float32 hybrid qint8 qint16")
def batch_matmul(d):
    batch, (m, k, n) = d.shape(0, 3, 3), d.shape(3, 3, 20)
    if d.kind == "hybrid":  # With more batch axes, LiteRT gives some rows another row's scale.
        batch = batch[:1]
    adj_x, adj_y = d.flag(), d.flag()
    a = activations(d, (*d.broadcastable(batch), *((k, m) if adj_x else (m, k))))
    kind = {"hybrid": "qint8", "qint16": d.choice("qint8", "qint16")}.get(d.kind)
    b = d.tensor(
        (*d.broadcastable(batch), *((n, k) if adj_y else (k, n))), kind, symmetric=bool(kind)
    )
    out = d.output("float32" if not a.q else None, span=100)
    return Case(
        [a, d.maybe_constant(b)], out, adj_x=adj_x, adj_y=adj_y, asymmetric_quantize_inputs=d.flag()
    )


def transposed(d, rank):
    """The spatial sizes of a forward convolution's operand and result, its window and options."""
    options = {"padding": d.choice("SAME", "VALID"), "fused_activation_function": d.activation()}
    large, small, size = [], [], d.shape(rank, rank, 4)
    for axis, cells in zip("dhw"[-rank:], size, strict=True):
        options[f"stride_{axis}"] = stride = d.integer(1, 3)
        span = cells
        if rank == 3:
            options[f"dilation_{axis}_factor"] = dilation = d.choice(1, 1, 2)
            span = (cells - 1) * dilation + 1
        large.append(span + d.integer(0, 6))
        small.append(-(-(large[-1] - (span - 1) * (options["padding"] == "VALID")) // stride))
    return large, small, size, options


@generates("TRANSPOSE_CONV", SCHEMES)
def transposed_convolution(d):
    (large, small, size, options), (depth, outputs) = (
        transposed(d, 2),
        (d.choice(1, 4, 20), d.choice(2, 3, 16)),
    )
    x = activations(d, (d.integer(1, 2), *small, depth))
    (w, bias), out, typed = layer(
        d, x, (outputs, *size, depth), 0, needs_bias=False, per_channel=d.kind == "hybrid" or None
    )
    shape = constant([x.shape[0], *large, outputs])
    return Case([shape, w, x, *[bias] * bool(bias)], out, **options, **typed)


@generates("CONV_3D CONV_3D_TRANSPOSE", "float32")
def convolution_3d(d):
    (large, small, size, options), (narrow, wide) = transposed(d, 3), d.shape(2, 2)
    w = d.tensor((*size, narrow, wide)).constant()
    if d.op == "CONV_3D":
        operands = [d.tensor((2, *large, narrow)), w, d.tensor([wide])]
    else:
        operands = [
            constant([2, *large, narrow]),
            w,
            d.tensor((2, *small, wide)),
            d.tensor([narrow]),
        ]
    return Case(operands[: len(operands) - d.flag()], d.output(), **options)


@generates("RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR", f"float32 {Q}")
def resize(d):
    x, mode = d.tensor((d.integer(1, 2), *d.shape(2, 2, 12), d.choice(1, 3, 20))), d.integer(0, 2)
    size = d.choice(d.shape(2, 2, 30), (2 * x.shape[1], 2 * x.shape[2]))
    return Case(
        [x, constant(size)], x.like(), align_corners=mode == 1, half_pixel_centers=mode == 2
    )


@generates("L2_POOL_2D", "float32")
@generates("AVERAGE_POOL_2D MAX_POOL_2D", f"float32 {Q}")
def pool(d):
    x, (height, width), options = sliding(d, d.choice(1, 3, 16), dilates=False)
    if d.integer(0, 3) == 0:
        x = d.tensor((2, d.integer(1, 40), 40, 3))
        height, width = x.shape[1] - d.integer(0, x.shape[1] > 1), 40
    return Case([x], x.like(), filter_height=height, filter_width=width, **options)
