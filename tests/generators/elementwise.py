"""Elementwise ops, activations and conversions."""

import numpy as np

from generators.drawing import Q8, Case, Operand, generates


def pair(d, most=5):
    shape = d.shape(1, most) if d.flag() else (d.integer(50, 70), 60)
    return [d.tensor(d.broadcastable(shape)), d.maybe_constant(d.tensor(d.broadcastable(shape)))]


def many(d, kind=None, **kwargs):
    return d.tensor((*d.shape(0, 2, 3), 300), kind, **kwargs)


@generates("ADD SUB MUL", f"float32 int32 {Q8}")
def arithmetic(d):
    return Case(pair(d), d.output(span=16), fused_activation_function=d.activation())


@generates("EQUAL NOT_EQUAL LESS LESS_EQUAL GREATER GREATER_EQUAL", "float32 int32")
def comparison(d):
    return Case(pair(d, most=4), Operand("bool"))


@generates("RELU RELU6 RELU_N1_TO_1 RELU_0_TO_1", f"float32 {Q8}")
def activation(d):
    return Case([many(d, span=d.choice(8, 40, 600))], d.output())


def probabilities(d, kind=None):
    out = d.output(kind)
    if out.q:
        out.q = (1 / 32768, 0) if out.type == "int16" else (1 / 256, -128 * (out.type == "int8"))
    return out


@generates("LOGISTIC", f"float32 {Q8}")
def logistic(d):
    return Case([many(d, span=16)], probabilities(d))


@generates("SOFTMAX", f"float32 {Q8}")
def softmax(d):
    x = d.tensor((*d.shape(0, 3), d.choice(1, 2, 10, 300)), span=d.choice(1, 8, 100, 1000))
    return Case([x], probabilities(d), beta=d.choice(1.0, d.between(0.1, 10)))


@generates("QUANTIZE", Q8)
def quantize(d):
    x, out = many(d, "float32"), d.output()
    ties = (d.random.randint(-300, 300, 100) + 0.5) * np.float32(out.scale)
    x.value[..., :105] = [*ties, np.nan, np.inf, -np.inf, 1e10, -1e10][:105] if out.q[1] >= 0 else 0
    x.value[..., :100] = ties
    return Case([x], out)


@generates("QUANTIZE", Q8)
def requantize(d):
    x, out = many(d), d.output(d.choice(*Q8.split()))
    out.q = d.choice(out.scale, x.scale), out.q[1]
    return Case([x], out)


@generates("DEQUANTIZE", f"float16 {Q8}")
def dequantize(d):
    return Case([many(d)], Operand("float32"))
