"""The fixed-point primitives of TFLite's integer kernels, on int32 words.

`Qi.f` is a number with i integer bits and f fraction bits.
"""

import math
from typing import Any

import jax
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
    # Before 0.12, JAX cannot partition a program that holds `mulhi`.
    if xp is np or (jax.__version_info__ < (0, 12) and jax.device_count() > 1):
        with jax.enable_x64(True):
            return ((xp.asarray(a, np.int64) * xp.asarray(b, np.int64)) >> 32).astype(np.int32)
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


def shift_right_up(x: Array, bits: Array | int) -> Array:
    """The same with ties up, as NEON's rounding shifts have it."""
    xp = namespace(bits)
    return (x >> bits) + ((x >> xp.maximum(bits - 1, 0)) & xp.minimum(bits, 1))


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


def multiply_16(a: Array, b: Array) -> Array:
    """`a * b / 2^15`, with ties up, for 16-bit values."""
    return ((a * b + 2**14) >> 15).clip(None, 2**15 - 1)


def shorten(mantissa: Array) -> Array:
    """A Q0.31 mantissa in Q0.15."""
    return np.minimum((mantissa.astype(np.int64) + 2**15) >> 16, 2**15 - 1).astype(np.int32)


def divide_toward_zero(x: Array, divisor: Array | int) -> Array:
    """As C divides integers, for a positive divisor."""
    return namespace(x).sign(x) * (abs(x) // divisor)


def x86_int32(x: Array) -> Array:
    """A float cast as on x86, where whatever int32 cannot hold becomes its lowest value."""
    return namespace(x).where(abs(x) < 2.0**31, x, float(INT32_MIN)).astype(np.int32)


def arm_int32(x: Array) -> Array:
    """A float cast as on Arm, which saturates, and makes a NaN zero."""
    xp = namespace(x)
    return xp.where(
        x >= 2.0**31, np.int32(INT32_MAX), x86_int32(xp.where(x == x, x, np.float32(0)))
    )


def exact_log2(scale: float) -> int | None:
    """The power of two that a scale is, with the slack that TFLite allows."""
    power = float(np.log2(scale))
    return round(power) if abs(power - round(power)) < 1e-3 else None


def in_vectors(lanes: int, vectorized: Array, one_by_one: Array, first_axis: int = 0) -> Array:
    """For a kernel whose vector code rounds otherwise than its code for the values left over.

    It starts anew for each entry of the axes before `first_axis`.
    """
    xp, run = namespace(vectorized, one_by_one), vectorized.shape[first_axis:]
    size = math.prod(run)
    if isinstance(size, int) and size % lanes == 0:
        return vectorized
    is_left_over = xp.arange(size, dtype=np.int32).reshape(run) >= size - size % lanes
    return xp.where(is_left_over, one_by_one, vectorized)
