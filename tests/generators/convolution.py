"""Convolutions, products and pooling."""

import math

import numpy as np

from generators.drawing import Q8, Case, Operand, generates


def filter_and_bias(d, x, shape, axis, *, needs_bias=True):
    """Weights in the scheme that goes with `x`, a bias, and an output that suits their sums."""
    outputs, depth = shape[axis], math.prod(shape) // shape[axis]
    w = d.tensor(shape, "qint8" if x.type == "int16" else None, span=2, symmetric=x.type != "uint8")
    bias = d.tensor([outputs], "float32")
    if w.type == "int8":
        w.value = np.maximum(w.value, -127)
        if d.flag():
            w.q = [d.scale(w.scale) for _ in range(outputs)], 0, axis
    if x.q:
        sums = d.random.randint(-5000, 5000, outputs) * d.choice(1, 1, 1, 100_000)
        scales = np.multiply(x.scale, w.scale)
        bias = Operand("int32", (scales, 0, 0), sums.astype(np.int32))
    span = np.mean(w.scale) * x.scale * 2**14 * math.sqrt(depth) * d.choice(0.2, 2, 2, 2)
    bias = d.maybe_constant(bias) if needs_bias or d.flag() else None
    return [d.maybe_constant(w), bias], d.output(span=span * 256 ** (x.type == "int16"))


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
    return d.tensor((d.choice(1, 1, 2), *image, channels)), size, options


@generates("CONV_2D", f"float32 {Q8}")
def convolution(d):
    groups, depth = d.choice(1, 1, 1, 1, 2, 3), d.choice(1, 3, 8, 16, 20, 40)
    x, size, options = sliding(d, depth * groups)
    shape = d.choice(1, 5, 8, 16, 32, 40) * groups, *size, depth
    weights, out = filter_and_bias(d, x, shape, axis=0)
    return Case([x, *weights], out, **options)


@generates("DEPTHWISE_CONV_2D", f"float32 {Q8}")
def depthwise(d):
    channels, multiplier = d.choice(1, 3, 8, 16, 33), d.choice(1, 1, 1, 2, 4)
    x, size, options = sliding(d, channels)
    weights, out = filter_and_bias(d, x, (1, *size, channels * multiplier), axis=3)
    return Case([x, *weights], out, depth_multiplier=d.choice(0, multiplier), **options)


@generates("FULLY_CONNECTED", f"float32 {Q8}")
def fully_connected(d):
    depth = d.choice(1, 2, 7, 32, 100)
    x = d.tensor((*d.shape(1, 3, 4), depth))
    weights, out = filter_and_bias(d, x, (d.choice(1, 3, 16, 50), depth), 0, needs_bias=False)
    activation = d.activation()
    return Case([x, *weights], out, keep_num_dims=d.flag(), fused_activation_function=activation)


@generates("AVERAGE_POOL_2D MAX_POOL_2D", f"float32 {Q8}")
def pool(d):
    x, (height, width), options = sliding(d, d.choice(1, 3, 16), dilates=False)
    if d.integer(0, 3) == 0:
        x = d.tensor((2, d.integer(1, 40), 40, 3))
        height, width = x.shape[1] - d.integer(0, x.shape[1] > 1), 40
    return Case([x], x.like(), filter_height=height, filter_width=width, **options)
