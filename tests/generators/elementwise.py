"""Elementwise ops, activations and conversions."""

import numpy as np

from generators.drawing import Q8, Case, Operand, Q, constant, generates


def pair(d, most=5, like=None):
    shape = d.shape(1, most) if d.flag() else (d.integer(50, 70), 60)
    a, b = (d.filled(like or d.output(), d.broadcastable(shape)) for _ in range(2))
    return [a, d.maybe_constant(b)]


def many(d, kind=None, **kwargs):
    return d.tensor((*d.shape(0, 2, 3), 300), kind, **kwargs)


def at_least(x, steps):
    zero = x.q[1] if x.q else 0
    return x.having(np.maximum(x.value, zero + steps))


@generates("ADD SUB MUL", f"float32 int32 int64 {Q}")
@generates("ADD MUL", "float16 int16")
@generates("MUL", "complex64 uint32")
def arithmetic(d):
    activation = (
        "NONE" if d.kind == "complex64" else d.activation() if d.kind != "uint32" else "NONE"
    )
    return Case(
        pair(d),
        d.output(span=16),
        fused_activation_function=activation,
        **{"pot_scale_int16": False} if d.op != "MUL" else {},
    )


@generates("ADD SUB", "qint16")
def powers_of_two(d):
    a, b = (d.tensor([500]) for _ in range(2))
    a.q, b.q = [(2.0**-12, 0), (2.0 ** -d.integer(12, 16), 0)][:: d.choice(1, -1)]
    return Case([a, b], Operand("int16", (2.0**-12, 0)), fused_activation_function=d.activation())


@generates("MUL", "qint16")
def narrowing(d):
    return Case([d.tensor([500]), d.tensor([500])], d.output(d.choice(*Q8.split()), span=2))


@generates("DIV", f"float32 int32 {Q}")
@generates("FLOOR_DIV FLOOR_MOD", "float32 int8 int16 int32")
def division(d):
    a, b = pair(d)
    zero = b.q[1] if b.q else 0
    b = b.having(np.where(b.value == zero, zero ^ 1, b.value))
    options = {"fused_activation_function": d.activation()} if d.op == "DIV" else {}
    return Case([a, b], d.output(span=d.choice(4, 30)), **options)


@generates("POW", "float32 int32")
def power(d):
    a, b = pair(d, most=4)
    return Case(
        [a if a.type == "int32" else a.having(abs(a.value)), b.having(abs(b.value) % 5)], d.output()
    )


@generates("MAXIMUM MINIMUM", f"float32 int32 int64 {Q}")
@generates("LOGICAL_AND LOGICAL_OR", "bool")
@generates("BITWISE_XOR RIGHT_SHIFT", "int8 uint8 int16 uint16 int32 uint32")
def same_scale(d):
    return Case(pair(d, 4, like := d.output()), like)


@generates("ATAN2", "float32 float64")
@generates("STABLEHLO_ADD STABLEHLO_MULTIPLY STABLEHLO_MAXIMUM STABLEHLO_MINIMUM", "float32 int32")
@generates("STABLEHLO_AND", "bool int8 int32")
@generates("STABLEHLO_SHIFT_LEFT", "int16 int32")
@generates("ADD_N", "float32 int32")
def same_shape(d):
    shape = d.shape()
    a, b, *more = (d.tensor(shape) for _ in range(d.integer(2, 4) if d.op == "ADD_N" else 2))
    return Case([a, b.having(abs(b.value) % 15) if "SHIFT" in d.op else b, *more], d.output())


@generates("SQUARED_DIFFERENCE", "float32 int32 qint8")
def squared_difference(d):
    return Case(pair(d, most=4), d.output(span=64))


@generates("EQUAL NOT_EQUAL LESS LESS_EQUAL GREATER GREATER_EQUAL", f"float32 int32 int64 {Q}")
def comparison(d):
    return Case(pair(d, most=4), Operand("bool"))


@generates("SELECT SELECT_V2", f"float32 int64 bool {Q}")
def select(d):
    # Where every operand has one value, LiteRT goes by the stored shape, which these files lack.
    shape, like = (*d.shape(1, 3), d.integer(2, 6)), d.output()
    shapes = [d.choice(shape, shape[:1], ()), shape, shape]
    condition, a, b = (
        [d.broadcastable(shape), shape, d.broadcastable(shape)] if d.op != "SELECT" else shapes
    )
    return Case([d.tensor(condition, "bool"), d.filled(like, a), d.filled(like, b)], like)


@generates("ABS", "float32 int32 int16 qint8 qint16")
@generates("NEG", "float32 int32 int64")
@generates("SIGN", "float32 float64 int32")
@generates("SIN COS FLOOR CEIL ROUND SQUARE", "float32")
@generates("LOGICAL_NOT", "bool")
@generates("RELU RELU6", f"float32 {Q}")
@generates("RELU_N1_TO_1 RELU_0_TO_1 HARD_SWISH", f"float32 {Q8}")
@generates("EXP", "float32 qint8 qint16")
@generates("ELU", "float32 qint8")
def unary(d):
    x = many(d, span=d.choice(8, 8, 40, 600) if "RELU" in d.op else 8)
    x.value.flat[:4] = x.value.flat[:4] if x.type != "float32" else [0.5, 1.5, -2.5, 0]
    return Case([x], d.choice(d.output(), d.output(), x.like()))


@generates("SQRT RSQRT LOG", "float32 qint8 qint16")
def of_positive(d):
    x = many(d)
    return Case([at_least(x, 0 if x.q else 1e-3)], d.output())


@generates("REAL IMAG COMPLEX_ABS", "complex64 complex128")
def part(d):
    return Case([many(d)], Operand("float32" if d.kind == "complex64" else "float64"))


@generates("GELU", f"float32 {Q}")
def gelu(d):
    return Case([many(d)], d.output(), approximate=d.flag())


@generates("LEAKY_RELU", f"float32 {Q}")
def leaky_relu(d):
    return Case([many(d)], d.output(), alpha=d.between(0.01, 2))


@generates("PRELU", f"float32 {Q}")
def parametric_relu(d):
    x = d.tensor((*d.shape(1, 3), 50))
    alpha = d.tensor(
        d.broadcastable(x.shape), "qint8" if x.type == "int16" else None, 2, x.type == "int16"
    )
    return Case([x, d.maybe_constant(alpha)], d.output())


def fixed_output(kind, span, zero_point):
    """An output whose quantization the op prescribes; the zero point is given as for uint8."""
    if not kind.startswith("q"):
        return Operand(kind)
    if kind == "qint16":
        return Operand("int16", (2.0**-15, 0))
    return Operand(kind[1:], (span / 256, zero_point - 128 * (kind == "qint8")))


@generates("LOGISTIC TANH", f"float32 {Q}")
def sigmoid(d):
    return Case(
        [many(d, span=16)], fixed_output(d.kind, *((1, 0) if d.op == "LOGISTIC" else (2, 128)))
    )


def logits(d):
    return d.tensor((*d.shape(0, 3), d.choice(1, 2, 10, 300)), span=d.choice(1, 8, 100, 1000))


@generates("SOFTMAX", f"float32 {Q}")
def softmax(d):
    out = fixed_output(d.kind, 1, 0)
    if d.kind in Q8 and d.flag():
        out = Operand("int16", (2.0**-16, -32768))
    return Case([logits(d)], out, beta=d.choice(1.0, d.between(0.1, 10)))


@generates("SOFTMAX LOG_SOFTMAX", Q8)
def many_rows(d):
    """Kernels differ in about one value of a thousand."""
    out = fixed_output(d.kind, *((1, 0) if d.op == "SOFTMAX" else (16, 255)))
    options = {"beta": 1.0} if d.op == "SOFTMAX" else {}
    return Case([d.tensor((2000, d.choice(5, 17)), span=8)], out, **options)


@generates("LOG_SOFTMAX", f"float32 {Q8}")
def log_softmax(d):
    return Case([logits(d)], fixed_output(d.kind, 16, 255))


@generates("L2_NORMALIZATION", f"float32 {Q8}")
def l2_normalization(d):
    return Case([d.tensor((*d.shape(0, 3), d.choice(1, 2, 40)))], fixed_output(d.kind, 2, 128))


@generates("LOCAL_RESPONSE_NORMALIZATION", "float32")
def local_response(d):
    options = {name: d.between(0.2, 2) for name in ("bias", "alpha", "beta")}
    return Case([d.tensor(d.shape(4, 4, 9))], d.output(), radius=d.integer(0, 10), **options)


@generates("QUANTIZE", Q)
def quantize(d):
    x, out = many(d, "float32"), d.output()
    x.value[..., :100] = (d.random.randint(-300, 300, 100) + 0.5) * np.float32(out.scale)
    x.value[..., 100:105] = np.nan, np.inf, -np.inf, 1e10, -1e10
    if d.flag():
        x.value, out.q = (
            x.value.reshape(-1, 3),
            ([d.scale(out.scale) for _ in range(3)], out.q[1], 1),
        )
        out.fields = {"shape": x.shape}
    return Case([x], out)


@generates("QUANTIZE", f"{Q} qint32")
def requantize(d):
    targets = {"qint16": "qint8 qint16 qint32", "qint32": "qint8 qint16"}.get(d.kind, Q)
    x, out = (
        many(d, "qint16" if d.kind == "qint32" else None),
        d.output(kind := d.choice(*targets.split())),
    )
    if d.kind == "qint32":
        x = Operand("int32", x.q, x.value.astype(np.int32))
    out.q = d.choice(x.scale / 50 if kind == "qint32" else out.scale, x.scale), out.q[1]
    return Case([x], out)


@generates("DEQUANTIZE", f"float16 {Q} qint4 qint2 quint4")
def dequantize(d):
    x = many(d)
    if d.kind in Q8 and d.flag():
        x.q = [d.scale(x.scale) for _ in range(300)], x.q[1], len(x.shape) - 1
    return Case([x.constant() if x.type[-1] in "24" else x], Operand("float32"))


CASTS = "bool int8 uint8 int16 uint16 int32 uint32 int64 float16 float32 float64 complex64"


@generates("CAST", CASTS)
def cast(d):
    x, to = many(d, span=d.choice(8, 1000)), d.choice(*CASTS.split())
    return Case([x], Operand(to))


@generates("BITCAST", "float32 int32 uint32")
def bitcast(d):
    return Case([many(d)], Operand(d.choice("int32", "uint32", "int16", "uint8")))


@generates("FAKE_QUANT", "float32")
def fake_quant(d):
    return Case(
        [many(d)],
        d.output(),
        min=-d.between(0.1, 4),
        max=d.between(0.1, 4),
        num_bits=d.choice(4, 8, 16),
    )


@generates("BUCKETIZE", "float32 int32 int64 float64")
def bucketize(d):
    return Case([many(d)], Operand("int32"), boundaries=sorted(d.random.randint(-8, 8, 5) / 2))


@generates("RFFT2D", "float32")
def fourier(d):
    lengths = [2 ** d.integer(0, 3), 2 ** d.integer(1, 4)]
    return Case([d.tensor(d.shape(2, 4, 10)), constant(lengths)], Operand("complex64"))


@generates("STABLEHLO_RNG_BIT_GENERATOR", "uint32 int32 uint64")
def random_bits(d):
    algorithm = d.choice("DEFAULT", "PHILOX", "THREEFRY")
    seed = d.random.randint(0, 2**62, 2 + (algorithm != "THREEFRY" and d.flag()), np.uint64)
    outputs = [
        Operand("uint64", fields={"shape": seed.shape}),
        Operand(d.kind, fields={"shape": d.shape()}),
    ]
    return Case([Operand("uint64", None, seed)], outputs, algorithm=algorithm)


@generates("ADD SUB MUL", "qint8 quint8")
def with_a_tiny_operand(d):
    """As a layer norm's epsilon is. XNNPACK leaves such a node to LiteRT's own kernels."""
    a, b = d.tensor((41, 51)), d.tensor(d.choice((), (41, 51)), span=d.choice(1e-3, 1e-5))
    return Case([a, b], d.choice(d.output(), Operand(a.type, (2 * a.scale, a.q[1]))))
