"""Random networks of the layers that CNNs are made of: chains, diamonds and several outputs."""

import math

import numpy as np
from building import Net, file_of

from generators.convolution import layer
from generators.drawing import Operand, constant
from generators.elementwise import fixed_output

KINDS = "qint8", "quint8", "float32"
CHANNELS = 1, 2, 3, 5, 8, 16, 17, 24, 40, 70
LAYERS = {}


def _layer(function):
    LAYERS[function.__name__] = function
    return function


class Network:
    """Its computed tensors are `Operand`s of four axes, whose values only give a shape."""

    def __init__(self, d, shape=None):
        self.d, self.net, self.inputs, self.computed = d, Net(), [], []
        self.input(shape or (d.choice(1, 1, 2), *d.shape(2, 2, 14), d.choice(*CHANNELS)))

    def input(self, shape, like=None):
        x = self.d.filled(like or self.d.output(), shape)
        x.index = self.net.input(x.type, shape, x.q)
        self.inputs.append(x.value)
        self.computed.append(x)
        return x

    def add(self, op, operands, like, shape, **options):
        indices = [x and self._index(x) for x in operands]
        y = Operand(like.type, like.q, np.empty(shape, like.type))
        y.index = self.net.add(op, *indices, type=y.type, shape=y.shape, q=y.q, **options)
        return y

    def _index(self, x):
        if hasattr(x, "index"):
            return x.index
        if x.type == "float32" and x.value.ndim > 1 and self.d.integer(0, 3) == 0:
            half = self.net.constant(x.value, "float16")
            return self.net.add("DEQUANTIZE", half, type="float32", shape=x.shape)
        return self.net.constant(x.value, x.type, q=x.q)

    def grow(self, name, x=None):
        x = x or self.d.choice(*self.computed, *[self.computed[-1]] * 4)
        self.computed.append(y := LAYERS[name](self, self.d, x))
        return y

    def partner(self, x, shape):
        """A tensor to meet `x`: one that there is, a new branch, an input or a constant."""
        d, earlier = self.d, [y for y in self.computed if y.shape == shape and y is not x]
        match d.integer(0, 4):
            case 0 | 1 if earlier:
                return d.choice(*earlier)
            case 0 | 1 | 2 if shape[:3] == x.shape[:3]:
                return convolution(self, d, x, shape[3], strides=[1], padding="SAME")
            case 3:
                return self.input(shape)
        return d.tensor(shape)

    def file(self):
        read = {index for node in self.net.nodes for index in node.inputs}
        made = [x.index for x in self.computed if x.index not in self.net.inputs]
        wanted = [index for index in made if index not in read or self.d.integer(0, 5) == 0]
        return file_of(self.net.returning(*wanted))


def _window(d, x, strides=(1, 1, 2, 2, 3), padding=None, dilates=True, size=None):
    """A window that fits, the number of its positions, and its options."""
    size = size or d.choice((1, 1), (3, 3), (3, 3), (5, 5), d.shape(2, 2, 5), (9, 8))
    dilations = [d.choice(1, 1, 1, 2, 3) if dilates else 1 for _ in size]
    spans = [(cells - 1) * dilation + 1 for cells, dilation in zip(size, dilations, strict=True)]
    fits = all(span <= n for span, n in zip(spans, x.shape[1:3], strict=True))
    padding = padding or d.choice("SAME", "VALID" if fits else "SAME")
    options, positions = {"padding": padding, "fused_activation_function": d.activation()}, []
    for axis, n, span, dilation in zip("hw", x.shape[1:3], spans, dilations, strict=True):
        options[f"stride_{axis}"] = stride = d.choice(*strides)
        options |= {f"dilation_{axis}_factor": dilation} if dilates else {}
        positions.append(-(-(n - (span - 1) * (padding == "VALID")) // stride))
    return size, (x.shape[0], *positions), options


def _weighted(d, x, shape, axis):
    """Weights, a bias, and an output that they seldom saturate."""
    (w, bias), out, _ = layer(d, x, shape, axis)
    if x.q:
        return [w, bias.having(bias.value % 4000 - 2000)], out
    return [w.having(w.value * (3 * shape[axis] / w.value.size) ** 0.5), bias], out


@_layer
def convolution(network, d, x, outputs=None, groups=1, **window):
    size, positions, options = _window(d, x, **window)
    outputs = outputs or d.choice(*CHANNELS)
    operands, out = _weighted(d, x, (outputs, *size, x.shape[3] // groups), 0)
    return network.add("CONV_2D", [x, *operands], out, (*positions, outputs), **options)


@_layer
def grouped(network, d, x):
    groups = d.choice(*[n for n in range(2, 18) if x.shape[3] % n == 0] or [1])
    return convolution(network, d, x, groups * d.choice(1, 3, 8, 20), groups)


@_layer
def depthwise(network, d, x):
    size, positions, options = _window(d, x, *d.choice((), ([1], "SAME")))
    options["depth_multiplier"] = d.choice(1, 1, 1, 2, 3)
    outputs = x.shape[3] * options["depth_multiplier"]
    operands, out = _weighted(d, x, (1, *size, outputs), 3)
    return network.add("DEPTHWISE_CONV_2D", [x, *operands], out, (*positions, outputs), **options)


@_layer
def transposed(network, d, x):
    size, outputs, padding = d.shape(2, 2, 4), d.choice(*CHANNELS[:7]), d.choice("SAME", "VALID")
    strides = [d.integer(1, 3 if n < 12 else 1) for n in x.shape[1:3]]
    large = [
        (n - 1) * stride + (cells if padding == "VALID" else d.integer(1, stride))
        for n, stride, cells in zip(x.shape[1:3], strides, size, strict=True)
    ]
    shape = x.shape[0], *large, outputs
    (w, bias), out = _weighted(d, x, (outputs, *size, x.shape[3]), 0)
    options = {"padding": padding, "stride_h": strides[0], "stride_w": strides[1]}
    return network.add("TRANSPOSE_CONV", [constant(shape), w, x, bias], out, shape, **options)


def _reshaped(network, x, shape):
    return network.add("RESHAPE", [x, constant(shape)], x, shape)


@_layer
def dense(network, d, x):
    kept, outputs = d.choice(1, 3), d.choice(*CHANNELS, x.shape[3])
    rows, depth = math.prod(x.shape[:kept]), math.prod(x.shape[kept:])
    operands, out = _weighted(d, x, (outputs, depth), 0)
    options = {"fused_activation_function": d.activation()}
    y = network.add("FULLY_CONNECTED", [x, *operands], out, (rows, outputs), **options)
    return _reshaped(network, y, (*x.shape[:kept], *[1] * (3 - kept), outputs))


@_layer
def pool(network, d, x):
    (height, width), positions, options = _window(d, x, dilates=False)
    options |= {"filter_height": height, "filter_width": width}
    op = d.choice("AVERAGE_POOL_2D", "MAX_POOL_2D")
    return network.add(op, [x], x, (*positions, x.shape[3]), **options)


@_layer
def reduction(network, d, x):
    op = d.choice("MEAN", "MEAN", "SUM", "REDUCE_MAX")
    axes = d.choice([1, 2], [1, 2], [3], [1], [2, 3])
    shape = [1 if axis in axes else n for axis, n in enumerate(x.shape)]
    out = x if op == "REDUCE_MAX" else d.choice(x, d.output())
    return network.add(op, [x, constant(axes)], out, shape, keep_dims=True)


@_layer
def binary(network, d, x):
    shape = d.choice(x.shape, x.shape, tuple(d.choice(n, 1) for n in x.shape))
    operands = [x, network.partner(x, shape)][:: d.choice(1, -1)]
    options = {"fused_activation_function": d.activation()}
    return network.add(d.choice("ADD", "SUB", "MUL"), operands, d.output(), x.shape, **options)


@_layer
def activation(network, d, x):
    op = d.choice("RELU", "RELU6", "HARD_SWISH", "LEAKY_RELU", "PRELU", "LOGISTIC", "TANH")
    fixed = {"LOGISTIC": fixed_output(d.kind, 1, 0), "TANH": fixed_output(d.kind, 2, 128)}
    slopes = [d.tensor((1, 1, x.shape[3]), span=2)] * (op == "PRELU")
    options = {"alpha": d.between(0.01, 2)} if op == "LEAKY_RELU" else {}
    return network.add(op, [x, *slopes], fixed.get(op) or d.output(), x.shape, **options)


def _quantized_like(network, x, like):
    return x if x.q == like.q else network.add("QUANTIZE", [x], like, x.shape)


@_layer
def quantize(network, d, x):
    if not x.q:
        return activation(network, d, x)
    if d.flag():
        x = network.add("DEQUANTIZE", [x], Operand("float32"), x.shape)
    return network.add("QUANTIZE", [x], d.output(), x.shape)


@_layer
def pad(network, d, x):
    margins = np.int32([[d.choice(0, 0, 1, 2) * (axis > 0) for _ in "ab"] for axis in range(4)])
    return network.add("PAD", [x, constant(margins)], x, x.shape + margins.sum(axis=1))


@_layer
def concatenation(network, d, x):
    axis, parts = d.choice(3, 3, 1, 2), [x]
    for _ in range(d.integer(1, 2)):
        size = d.choice(x.shape[axis], d.integer(1, 20))
        other = network.partner(x, (*x.shape[:axis], size, *x.shape[axis + 1 :]))
        parts.insert(d.integer(0, 1), d.choice(x, *[_quantized_like(network, other, x)] * 4))
    shape = *x.shape[:axis], sum(part.shape[axis] for part in parts), *x.shape[axis + 1 :]
    return network.add("CONCATENATION", parts, x, shape, axis=axis)


@_layer
def resize(network, d, x):
    op, mode = d.choice("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR"), d.integer(0, 2)
    size = d.choice(d.shape(2, 2, 20), [min(2 * n, 28) for n in x.shape[1:3]])
    options = {"align_corners": mode == 1, "half_pixel_centers": mode == 2}
    return network.add(op, [x, constant(size)], x, (x.shape[0], *size, x.shape[3]), **options)


@_layer
def softmax(network, d, x):
    return network.add("SOFTMAX", [x], fixed_output(d.kind, 1, 0), x.shape, beta=d.between(0.2, 2))


@_layer
def rearrange(network, d, x):
    order = [0, *(1 + d.random.permutation(3))]
    shape = [x.shape[axis] for axis in order]
    if d.flag():
        return _reshaped(network, x, shape)
    return network.add("TRANSPOSE", [x, constant(order)], x, shape)


@_layer
def cut(network, d, x):
    axis = d.integer(1, 3)
    size = x.shape[axis]

    def having(length):
        return *x.shape[:axis], length, *x.shape[axis + 1 :]

    match d.integer(0, 2):
        case 0:
            starts = [d.integer(0, n - 1) for n in x.shape]
            shape = [d.integer(1, n - start) for n, start in zip(x.shape, starts, strict=True)]
            return network.add("SLICE", [x, constant(starts), constant(shape)], x, shape)
        case 1:
            counts = constant([2 if n == axis else 1 for n in range(4)])
            return network.add("TILE", [x, counts], x, having(2 * size))
    shape = *x.shape[:axis], 2, *x.shape[axis:]
    pair = network.add("PACK", [x, x], x, shape, axis=axis, values_count=2)
    return _reshaped(network, pair, having(2 * size))


@_layer
def update(network, d, x):
    """As of a KV cache, at a position that may lie outside."""
    sizes = [n + d.choice(0, 0, 1, 9) for n in x.shape]
    cache = network.input(sizes, x)
    if d.flag():
        cache = pad(network, d, cache)
    starts = Operand("int32", None, np.int32([d.integer(-2, 11) for _ in sizes]))
    starts.index = network.net.input("int32", [4])
    network.inputs.append(starts.value)
    return network.add("DYNAMIC_UPDATE_SLICE", [cache, x, starts], x, cache.shape)


@_layer
def attention(network, d, x):
    columns, is_transposed = d.choice(*CHANNELS), d.flag()
    matrix = (x.shape[3], columns)[:: -1 if is_transposed else 1]
    keys, shape = network.input((*x.shape[:2], *matrix)), (*x.shape[:3], columns)
    return network.add("BATCH_MATMUL", [x, keys], d.output(span=100), shape, adj_y=is_transposed)
