"""Elementwise arithmetic on two operands, which broadcast."""

import functools
import operator
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tfl2jax.arrays import Array, Namespace, is_symbolic
from tfl2jax.ops.facts import ELEMENTWISE, with_fixed_scale
from tfl2jax.ops.registry import Require, op
from tfl2jax.ops.unary import apply
from tfl2jax.quant import Output, Quantized, fixed_point, floats, functions
from tfl2jax.quant.fixed_point import multiply, shift_right
from tfl2jax.quant.rounding import Promise

Combine = Callable[[Array, Array], Array]


@op(
    "ADD",
    "T, T -> T",
    T="float integer",
    symbolic=True,
    ignores="pot_scale_int16",
    combine=operator.add,
    facts=ELEMENTWISE,
)
@op(
    "SUB",
    "T, T -> T",
    T="float integer",
    symbolic=True,
    ignores="pot_scale_int16",
    combine=operator.sub,
    facts=ELEMENTWISE,
)
@op(
    "MUL",
    "T, T -> T",
    T="float integer complex64",
    symbolic=True,
    combine=operator.mul,
    facts=ELEMENTWISE,
)
def arithmetic(a: Array, b: Array, *, combine: Combine, to: Output) -> Array:
    result = combine(a, b)
    return result if is_symbolic(a, b) else to.saturate(result)


for _op, _name, _kinds in (
    ("ATAN2", "arctan2", "float"),
    ("BITWISE_XOR", "bitwise_xor", "integer"),
    ("LOGICAL_AND", "logical_and", "bool"),
    ("LOGICAL_OR", "logical_or", "bool"),
    ("POW", "power", "float"),
    ("STABLEHLO_ADD", "add", "float integer"),
    ("STABLEHLO_AND", "bitwise_and", "integer bool"),
    ("STABLEHLO_MULTIPLY", "multiply", "float integer"),
    ("STABLEHLO_SHIFT_LEFT", "left_shift", "integer"),
):
    op(_op, "T, T -> T", T=_kinds, name_in_numpy=_name, facts=ELEMENTWISE)(apply)


op("STABLEHLO_MAXIMUM", "T, T -> T", T="float integer bool", facts=ELEMENTWISE)(floats.larger)
op("STABLEHLO_MINIMUM", "T, T -> T", T="float integer bool", facts=ELEMENTWISE)(floats.smaller)


@op(
    "MAXIMUM",
    "T, T -> T",
    T="float integer",
    raw=True,
    symbolic=True,
    is_max=True,
    facts=ELEMENTWISE,
)
@op(
    "MINIMUM",
    "T, T -> T",
    T="float integer",
    raw=True,
    symbolic=True,
    is_max=False,
    facts=ELEMENTWISE,
)
def extremum(a: Array, b: Array, *, is_max: bool) -> Array:
    """Unlike StableHLO's, these keep a NaN on the right, and pass over one on the left."""
    if is_symbolic(a, b):
        return np.frompyfunc(jax.core.max_dim if is_max else jax.core.min_dim, 2, 1)(a, b)
    return floats.larger(b, a) if is_max else floats.smaller(b, a)


@op("ADD_N", "T... -> T", T="float integer", facts=ELEMENTWISE)
def add_all(*terms: Array, to: Output) -> Array:
    return functools.reduce(lambda total, term: to.saturate(total + term), terms)


@op("SQUARED_DIFFERENCE", "T, T -> T", T="float signed", facts=ELEMENTWISE)
def squared_difference(a: Array, b: Array) -> Array:
    return (a - b) * (a - b)


@op("DIV", "T, T -> T", T="float", facts=ELEMENTWISE)
def divide(a: Array, b: Array, *, to: Output) -> Array:
    return to.saturate(floats.quotient(a, b))


@op("DIV", "T, T -> T", T="signed", facts=ELEMENTWISE)
def divide_integers(a: Array, b: Array, *, to: Output, xp: Namespace, require: Require) -> Array:
    """Toward zero, as converters expect of it. NNAPI's op of this name rounds down."""
    require(b != 0, "a division by zero")
    lowest, highest = floats.finite_extremes(a.dtype)
    overflows = (a == lowest) & (b == -1)
    return to.activation(xp.where(overflows, highest, (a - xp.fmod(a, b)) // b))


@op("FLOOR_DIV", "T, T -> T", T="float", facts=ELEMENTWISE)
def divide_down(a: Array, b: Array, *, xp: Namespace) -> Array:
    # A quotient that only rounds up to a whole number does not count as one.
    with jax.enable_x64(True):
        wide_a, wide_b = a.astype(np.float64), b.astype(np.float64)
        nearest = xp.rint(wide_a / wide_b)
        whole = xp.where(nearest * wide_b == wide_a, nearest, xp.floor(wide_a / wide_b))
        return floats.narrowed(whole, a.dtype)


@op(
    "FLOOR_DIV",
    "T, T -> T",
    T="signed",
    symbolic=True,
    combine=operator.floordiv,
    facts=ELEMENTWISE,
)
@op(
    "FLOOR_MOD",
    "T, T -> T",
    T="float signed",
    symbolic=True,
    combine=operator.mod,
    facts=ELEMENTWISE,
)
def floored(a: Array, b: Array, *, combine: Combine, require: Require) -> Array:
    if b.dtype.kind == "i":
        require(b != 0, "a division by zero")
    return combine(a, b)


@op("POW", "T, T -> T", T="signed", facts=ELEMENTWISE)
def power_of_integers(a: Array, b: Array, *, xp: Namespace, require: Require) -> Array:
    require(b >= 0, "a negative exponent")
    return xp.power(a, b)


@op("RIGHT_SHIFT", "T, T -> T", T="integer", facts=ELEMENTWISE)
def right_shift(a: Array, b: Array) -> Array:
    return a >> b.clip(0, 8 * a.dtype.itemsize - 1)


@op("ADD", "T, T -> T", T="q", combine=operator.add, facts=ELEMENTWISE)
@op("SUB", "T, T -> T", T="q", combine=operator.sub, facts=ELEMENTWISE)
def add_quantized(
    a: Quantized, b: Quantized, *, combine: Combine, pot_scale_int16: bool, to: Output
) -> Array:
    powers = [fixed_point.exact_log2(scale) for scale in (a.scale, b.scale, to.encoding.scale)]
    shifts = [
        powers[2] - power for power in powers[:2] if power is not None and powers[2] is not None
    ]
    if to.bits == 16 and pot_scale_int16 and len(shifts) == 2 and min(shifts) == 0:
        steps = combine(
            shift_right(a.steps, min(shifts[0], 31)), shift_right(b.steps, min(shifts[1], 31))
        )
        return to.encoding.codes(steps, to.activation)
    return add_on_one_scale(a, b, combine=combine, to=to)


def add_on_one_scale(a: Quantized, b: Quantized, *, combine: Combine, to: Output) -> Array:
    bits = 15 if to.bits == 16 else 20
    terms, scale = _on_one_scale(a, b, bits, to)
    return to.codes(combine(*terms), scale, limit=max(a.limit, b.limit) << bits)


def _on_one_scale(a: Quantized, b: Quantized, bits: int, to: Output) -> tuple[list[Array], float]:
    """Both operands as multiples of a scale that is about `bits` bits finer, and that scale."""
    common = 2 * max(a.scale, b.scale)
    terms = [
        x.steps << (bits - 1)
        if 2 * x.scale == common
        else to.conventions.narrow(x.steps << bits, x.scale, common, Promise(x.limit << bits))
        for x in (a, b)
    ]
    return terms, common / 2**bits


@op("SQUARED_DIFFERENCE", "T, T -> T", T="q", facts=ELEMENTWISE)
def squared_difference_quantized(a: Quantized, b: Quantized, *, to: Output) -> Array:
    if to.bits == 16:
        common = 2 * max(a.scale, b.scale)
        terms, scale = [to.conventions.narrow(x.steps, x.scale, common) for x in (a, b)], common
    else:
        terms, scale = _on_one_scale(a, b, 7, to)
    return to.codes(squared_difference(*terms), scale * scale)


@op("MUL", "T, T -> T", T="q", facts=ELEMENTWISE)
def multiply_quantized(a: Quantized, b: Quantized, *, to: Output) -> Array:
    return to.codes(a.steps * b.steps, a.scale * b.scale, a.limit * b.limit)


@op("MUL", "qint16, qint16 -> q8", facts=with_fixed_scale(ELEMENTWISE))
def multiply_to_8_bits(a: Quantized, b: Quantized, *, to: Output) -> Array:
    """A recurrent cell's last step, whose kernel takes all three for fractions of one."""
    return to.encoding.codes(
        shift_right(fixed_point.multiply_16(a.steps, b.steps), 8), to.activation
    )


@op("DIV", "T, T -> T", T="q", facts=ELEMENTWISE)
def divide_quantized(
    a: Quantized, b: Quantized, *, shift_wraps: bool = False, to: Output, require: Require
) -> Array:
    """A shift past 31 bits leaves nothing, but in TFLite Micro it wraps round."""
    require(b.steps != 0, "a division by zero")
    dividend = jnp.where(b.steps < 0, -a.steps, a.steps)
    inverse, shift = functions.reciprocal(jnp.maximum(abs(b.steps), 1), integer_bits=31)
    room = lax.clz(jnp.where(dividend < 0, -2 * dividend - 1, 2 * dividend + 1))
    mantissa, exponent = fixed_point.split_multiplier(a.scale / (b.scale * to.encoding.scale))
    quotient, shift = (
        multiply(multiply(dividend << room, inverse), mantissa),
        shift + room - exponent,
    )
    tiny = (quotient >> (shift & 31)) + (quotient >= 0).astype(np.int32) if shift_wraps else 0
    steps = jnp.where(shift > 31, tiny, shift_right(quotient, shift.clip(0, 31)))
    return to.encoding.codes(steps.clip(-(2**30), 2**30), to.activation)
