"""Elementwise functions of one operand."""

import numpy as np

from tfl2jax.arrays import Array, Namespace
from tfl2jax.ops.facts import ELEMENTWISE, TABULATED
from tfl2jax.ops.registry import Require, op
from tfl2jax.quant import (
    Conventions,
    Encoding,
    Output,
    Quantized,
    fixed_point,
    functions,
    rounding,
    tables,
)
from tfl2jax.quant.floats import quotient, root


def apply(*operands: Array, name_in_numpy: str, xp: Namespace) -> Array:
    return getattr(xp, name_in_numpy)(*operands)


for _op, _name, _kinds in (
    ("ABS", "abs", "float signed"),
    ("CEIL", "ceil", "float"),
    ("COS", "cos", "float"),
    ("EXP", "exp", "float"),
    ("FLOOR", "floor", "float"),
    ("LOG", "log", "float"),
    ("LOGICAL_NOT", "logical_not", "bool"),
    ("NEG", "negative", "float signed"),
    ("SIN", "sin", "float"),
    ("SQUARE", "square", "float signed"),
    ("TANH", "tanh", "float"),
):
    op(_op, "T -> T", T=_kinds, name_in_numpy=_name, facts=ELEMENTWISE)(apply)

for _op, _name in (("REAL", "real"), ("IMAG", "imag"), ("COMPLEX_ABS", "abs")):
    op(_op, "complex64 -> float32", name_in_numpy=_name, facts=ELEMENTWISE)(apply)
    op(_op, "complex128 -> float64", name_in_numpy=_name, facts=ELEMENTWISE)(apply)


@op("SQRT", "T -> T", T="float", facts=ELEMENTWISE)
def square_root(x: Array) -> Array:
    return root(x)


@op("RSQRT", "T -> T", T="float", facts=ELEMENTWISE)
def inverse_root(x: Array) -> Array:
    """XLA's own is an approximation, whose last bit is often off."""
    return quotient(x.dtype.type(1), root(x))


@op("ROUND", "T -> T", T="float", facts=ELEMENTWISE)
def round_to_even(x: Array, *, xp: Namespace) -> Array:
    """LiteRT rounds up from the floor, so a small negative value becomes a positive zero."""
    return xp.where((x < 0) & (x >= -0.5), x.dtype.type(0), xp.rint(x))


@op("SIGN", "T -> T", T="float signed", facts=ELEMENTWISE)
def sign(x: Array, *, xp: Namespace) -> Array:
    return xp.where(x == 0, x.dtype.type(0), xp.sign(x))


@op("ABS", "T -> T", T="q", facts=ELEMENTWISE)
def absolute_quantized(x: Quantized, *, to: Output) -> Array:
    return to.requantized(abs(x.steps), x.scale, x.limit)


@op("NEG", "T -> T", T="q", facts=ELEMENTWISE)
def negate_quantized(x: Quantized, *, to: Output) -> Array:
    return to.requantized(-x.steps, x.scale, x.limit)


@op("LOG", "T -> T", T="q", facts=TABULATED)
def log_quantized(x: Quantized, *, out: Encoding, conventions: Conventions) -> Array:
    lowest = np.float32(out.limits()[0] - out.zero_point) * np.float32(out.scale)
    return tables.through_table(
        x, lambda v: np.where(v > 0, tables.in_c("logf")(v), lowest), out, conventions.multiply_add
    )


@op("SQRT", "T -> T", T="q", facts=ELEMENTWISE)
def root_quantized(x: Quantized, *, out: Encoding, require: Require) -> Array:
    def truncated(x: Quantized) -> Array:
        return out.codes(fixed_point.x86_int32(np.sqrt(x.real.clip(0)) / np.float32(out.scale)))

    require(x.steps >= 0, "a negative value")
    return tables.tabulate(x, truncated)


@op("RSQRT", "T -> T", T="q8", facts=ELEMENTWISE)
def inverse_root_8_bit(x: Quantized, *, out: Encoding, require: Require) -> Array:
    def entries(x: Quantized) -> Array:
        mantissa, exponent = functions.inverse_root(x.steps)
        fine = rounding.twice_by(np.ones_like(x.steps), mantissa, exponent + 20)
        to_output, shift = fixed_point.split_multiplier(1 / (np.sqrt(x.scale) * out.scale))
        steps = rounding.twice_by(fine, to_output, np.maximum(shift - 20, -31))
        return out.codes(np.where(x.steps > 0, steps, np.int32(255)))

    require(x.steps >= 0, "a negative value")
    return tables.tabulate(x, entries)


@op("RSQRT", "qint16 -> qint16", facts=ELEMENTWISE)
def inverse_root_16_bit(
    x: Quantized, *, out: Encoding, conventions: Conventions, require: Require
) -> Array:
    require(x.steps >= 0, "a negative value")
    highest = (32767 - out.zero_point) * np.float32(out.scale)
    return tables.through_table(
        x, lambda v: np.where(v > 0, 1 / np.sqrt(v), highest), out, conventions.multiply_add
    )
