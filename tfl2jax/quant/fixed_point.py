"""The fixed-point primitives of TFLite's integer kernels, on int32 words.

`Qi.f` is a number with i integer bits and f fraction bits.
"""

from typing import Any

import numpy as np
from jax import lax
from numpy.typing import ArrayLike, NDArray

from tfl2jax.arrays import Array, namespace

INT32_MIN, INT32_MAX = -(2**31), 2**31 - 1


def round_away(x: Array) -> Array:
    """The nearest integer, with ties away from zero, as C's `round` gives it."""
    if namespace(x) is not np:
        return lax.round(x, lax.RoundingMethod.AWAY_FROM_ZERO)
    fraction, whole = np.modf(x)
    return whole + np.trunc(2 * fraction)


def split_multiplier(real: ArrayLike) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
    """A Q0.31 mantissa and an exponent of two, whose product is nearest to `real`."""
    fraction, exponent = np.frexp(np.asarray(real, np.float64))
    mantissa = round_away(fraction * 2**31)
    carries = mantissa == 2**31
    mantissa, exponent = np.where(carries, 2**30, mantissa), exponent + carries
    kept = exponent >= -31
    return np.asarray(mantissa * kept, np.int32), np.asarray(exponent * kept, np.int32)


def high_word(a: Array, b: Array) -> Array:
    """The upper 32 bits of a 64-bit product."""
    xp = namespace(a, b)
    if xp is np:
        return (np.multiply(a, b, dtype=np.int64) >> 32).astype(np.int32)
    return lax.mulhi(*xp.broadcast_arrays(xp.asarray(a, np.int32), xp.asarray(b, np.int32)))


def multiply(a: Array, b: Array) -> Array:
    """`a * b / 2^31`, with ties up. The two may not both be -2^31."""
    top_of_low_word = ((a * b) >> 30) & 3
    return (high_word(a, b) << 1) + ((top_of_low_word + 1) >> 1)


def shift_right(x: Array, bits: Array | int) -> Array:
    """`x / 2^bits`, with ties away from zero, for 0 to 31 bits."""
    mask = ~(np.int32(-1) << bits)
    rounds_up = (x & mask) > (mask >> 1) - (x >> 31)
    return (x >> bits) + rounds_up.astype(np.int32)


def shift_left(x: Array, bits: int, largest: int = INT32_MAX) -> Array:
    """`x * 2^bits`, saturating."""
    xp, limit = namespace(x), largest >> bits
    return xp.where(x > limit, np.int32(largest), xp.maximum(x, -limit - 1) << bits)


def leading_zeros(x: Array) -> Array:
    if namespace(x) is not np:
        return lax.clz(x)
    return (32 - np.frexp(x.astype(np.uint32).astype(np.float64))[1]).astype(np.int32)


def constant(real: Any, fraction_bits: int = 31) -> np.int32:
    return np.int32(round(float(real) * (1 << fraction_bits)))


def exp_of_negative(a: Array, fraction_bits: int) -> Array:
    """`exp(a)` in Q0.31, for `a <= 0`."""
    xp, quarter = namespace(a), 1 << (fraction_bits - 2)
    # A Taylor series round -1/8 covers the last quarter; each bit of the rest is one factor.
    last_quarter = (a & (quarter - 1)) - quarter
    u = shift_left(last_quarter, 31 - fraction_bits) + constant(1 / 8)
    u2 = multiply(u, u)
    higher = multiply(shift_right(multiply(u2, u2), 2) + multiply(u2, u), constant(1 / 3))
    centre = constant(np.exp(-1 / 8))
    result = centre + multiply(centre, u + shift_right(higher + u2, 1))
    for power in range(-2, min(5, 31 - fraction_bits)):
        is_set = ((last_quarter - a) & (1 << (fraction_bits + power))) != 0
        result = xp.where(is_set, multiply(result, constant(np.exp(-(2.0**power)))), result)
    return xp.where(a == 0, np.int32(INT32_MAX), result)


def two_over_one_plus(a: Array) -> Array:
    """`2 / (1 + a)` in Q2.29, for Q0.31 `a >= 0`, by three Newton steps."""
    half = (a >> 1) + 2**30
    estimate = constant(48 / 17, 29) + multiply(half, constant(-32 / 17, 29))
    for _ in range(3):
        estimate = estimate + shift_left(multiply(estimate, 2**29 - multiply(half, estimate)), 2)
    return estimate


def reciprocal(x: Array, integer_bits: int) -> tuple[Array, Array]:
    """For `x > 0`, a Q0.31 value and the right shift that turns it into `1 / x`."""
    zeros = leading_zeros(x)
    return shift_left(two_over_one_plus((x << zeros) & INT32_MAX), 1), integer_bits - zeros
