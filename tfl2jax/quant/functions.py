"""Transcendental functions in fixed point, step for step as TFLite's integer kernels have them."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tfl2jax.arrays import Array, namespace
from tfl2jax.quant import fixed_point
from tfl2jax.quant.fixed_point import (
    INT32_MAX,
    constant,
    leading_zeros,
    multiply,
    shift_left,
    shift_right,
)
from tfl2jax.quant.tables import look_up


class Word(NamedTuple):
    """The same recipes run on 32 bits and on 16. Either is held in int32."""

    bits: int
    """Not counting the sign."""
    multiply: Callable[[Array, Array], Array]

    @property
    def largest(self) -> int:
        return (1 << self.bits) - 1

    def constant(self, real: float, integer_bits: int = 0) -> Array:
        return shift_right(constant(real, 31 - integer_bits), 31 - self.bits)


LONG, SHORT = Word(31, multiply), Word(15, fixed_point.multiply_16)


def exp_of_negative(a: Array, integer_bits: int, word: Word = LONG) -> Array:
    """`exp(a)` without integer bits, for `a <= 0`."""
    xp, times, one = namespace(a), word.multiply, 1 << (word.bits - integer_bits)
    # A Taylor series round -1/8 covers the last quarter; each bit of the rest is one factor.
    last_quarter = (a & (one // 4 - 1)) - one // 4
    u = shift_left(last_quarter, integer_bits, word.largest) + word.constant(1 / 8)
    u2 = times(u, u)
    higher = times(shift_right(times(u2, u2), 2) + times(u2, u), word.constant(1 / 3))
    centre = word.constant(np.exp(-1 / 8))
    result = xp.minimum(centre + times(centre, u + shift_right(higher + u2, 1)), word.largest)
    for power in range(-2, min(5, integer_bits)):
        is_set = ((last_quarter - a) & int(one * 2.0**power)) != 0
        result = xp.where(is_set, times(result, word.constant(np.exp(-(2.0**power)))), result)
    if integer_bits > 5:
        result = xp.where(a < -32 * one, 0, result)
    return xp.where(a == 0, np.int32(word.largest), result)


def two_over_one_plus(a: Array, word: Word = LONG) -> Array:
    """`2 / (1 + a)` with two integer bits, for `0 <= a < 1`, by three Newton steps."""
    times, half = word.multiply, (a >> 1) + (1 << (word.bits - 1))
    estimate = word.constant(48 / 17, 2) + times(half, word.constant(-32 / 17, 2))
    for _ in range(3):
        error = (1 << (word.bits - 2)) - times(half, estimate)
        estimate = estimate + shift_left(times(estimate, error), 2, word.largest)
    return estimate


def reciprocal(x: Array, integer_bits: int) -> tuple[Array, Array]:
    """For `x > 0`, a Q0.31 value and the right shift that turns it into `1 / x`."""
    zeros = leading_zeros(x)
    return shift_left(two_over_one_plus((x << zeros) & INT32_MAX), 1), integer_bits - zeros


def inverse_root(x: Array) -> tuple[Array, Array]:
    """The mantissa and the exponent of `1 / sqrt(x)`, by five Newton steps."""
    xp = namespace(x)
    quarterings = (x >= 2**29).astype(np.int32)
    value = xp.maximum(x, 1) >> (2 * quarterings)
    pairs = (leading_zeros(value) - 1) // 2 - 1
    half, shift = shift_right((value << (2 * pairs)) >> 1, 1), 11 + quarterings - pairs
    estimate = xp.full_like(x, 2**28)
    for _ in range(5):
        cube = shift_left(multiply(multiply(estimate, estimate), estimate), 6)
        estimate = shift_left(multiply(estimate, np.int32(3 << 27)) - multiply(half, cube), 3)
    mantissa = multiply(estimate, constant(np.sqrt(0.5))) << xp.maximum(-shift, 0)
    return xp.where(x <= 1, np.int32(INT32_MAX), mantissa), xp.where(
        x <= 1, 0, -xp.maximum(shift, 0)
    )


def log_from_one(x: Array) -> Array:
    """`log(x)` in Q5.26, for Q12.19 `x >= 1`: a power of two, and a rational fit for the rest."""
    xp, fourth_root = namespace(x), 2**0.25
    # Of two ways to normalize x, half a power of two apart, the one nearer to the fit's centre.
    room = leading_zeros(x) - 1
    other_room = leading_zeros(multiply(x, constant(np.sqrt(0.5)))) - 1
    saturates = x > INT32_MAX >> other_room
    rest = xp.minimum(
        shift_left(multiply(x << room, constant(np.sqrt(0.5))), 1),
        xp.where(saturates, np.int32(INT32_MAX), x << other_room),
    )
    power = xp.maximum(((11 - room) << 25) + 2**23, ((12 - other_room) << 25) - 2**23)
    centre = constant(1 / fourth_root)
    mean, q = (rest >> 1) + (centre >> 1) + ((rest | centre) & 1), 2 * (rest - centre)
    q2 = multiply(q, q)
    numerator = multiply(q, rest) + multiply(multiply(q, q2), constant(11 / 240 * fourth_root))
    inner = constant(2 / fourth_root - fourth_root) + q + multiply(q2, constant(fourth_root / 20))
    denominator = multiply(mean, inner) + multiply(q, constant(fourth_root / 4))
    fraction = multiply(shift_right(numerator, 6), shift_left(two_over_one_plus(denominator), 1))
    return shift_left(multiply(power, constant(np.log(2))) + fraction, 1)


def sigmoid(a: Array, integer_bits: int, word: Word) -> Array:
    """Without integer bits, like `tanh`. Both are for building tables on the host."""
    doubled = two_over_one_plus(exp_of_negative(-abs(a), integer_bits, word), word)
    above = shift_left(doubled, 1, word.largest)
    return np.select([a > 0, a < 0], [above, word.largest - above], 1 << (word.bits - 1))


def tanh(a: Array, integer_bits: int, word: Word) -> Array:
    doubled = two_over_one_plus(exp_of_negative(-abs(a), integer_bits + 1, word), word)
    return np.sign(a) * shift_left(doubled - (1 << (word.bits - 2)), 2, word.largest)


@functools.cache
def _on_every_int16(function: Callable[[Array, int, Word], Array], integer_bits: int) -> Array:
    return function(np.arange(-(2**15), 2**15, dtype=np.int32), integer_bits, SHORT).astype(
        np.int16
    )


def gate_sigmoid(a: Array) -> Array:
    """The recurrent ops' sigmoid, from Q3.12 to Q0.15."""
    return look_up(_on_every_int16(sigmoid, 3), a + 2**15).astype(np.int32)


def gate_tanh(a: Array, integer_bits: int = 3) -> Array:
    """The recurrent ops' tanh, from 16 bits to Q0.15."""
    return look_up(_on_every_int16(tanh, integer_bits), a + 2**15).astype(np.int32)


# fmt: off
_RAISED_ENTRIES = [
    4, 8, 12, 14, 15, 16, 17, 19, 20, 21, 22, 25, 27, 28, 29, 30,
    31, 33, 34, 35, 37, 39, 40, 41, 43, 44, 45, 46, 49, 50, 54, 62,
    63, 64, 66, 82, 86, 93, 100, 103, 112, 116, 135, 255,
]
# fmt: on
"""Where TFLite's table of the sigmoid is one above the rounded value."""


def _interpolated_sigmoid(x: Array, fraction_bits: int, ceiling: int) -> Array:
    """`2^(16 + fraction_bits) * sigmoid(x / 24)` for `x >= 0`."""
    table = np.round(2**16 / (1 + np.exp(-np.arange(256) / 24))).astype(np.int32)
    table[_RAISED_ENTRIES] += 1
    index, fraction = x >> fraction_bits, x & ((1 << fraction_bits) - 1)
    low, slope = (look_up(values, index.clip(0, 254)) for values in (table, np.diff(table)))
    return namespace(x).where(index >= 255, ceiling, (low << fraction_bits) + fraction * slope)


def table_sigmoid(u: Array) -> Array:
    """The int16 activation, from multiples of 1/12288 to Q0.15, like `table_tanh`."""
    above = _interpolated_sigmoid(abs(u), 9, 32767 << 10)
    return namespace(u).where(u >= 0, above + 512, 2**25 + 511 - above) >> 10


def table_tanh(u: Array) -> Array:
    above = _interpolated_sigmoid(abs(u), 8, 65535 << 8) - 2**23
    return namespace(u).where(u >= 0, above + 128, 127 - above) >> 8
