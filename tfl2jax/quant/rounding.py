"""The ways in which runtimes rescale an integer: `x * scale / out_scale`, rounded to int32.

Scales are host values: a number, or one for each entry of the last axis of `x`.
"""

from typing import NamedTuple, Protocol

import jax
import numpy as np
from numpy.typing import ArrayLike

from tfl2jax.arrays import Array, namespace, traced_once
from tfl2jax.quant import fixed_point
from tfl2jax.quant.fixed_point import INT32_MAX, INT32_MIN

UNBOUNDED = 2**31


class Promise(NamedTuple):
    """What the caller knows, which may allow a cheaper formula with the same result."""

    limit: int = UNBOUNDED
    """No `abs(x - centre)` is larger."""
    rectified: bool = False
    """Negative results will be clamped to zero."""
    centre: ArrayLike = 0
    """A layer's bias. In a channel whose weights are all but zero, it is near 2^30."""

    @property
    def largest(self) -> int:
        return self.limit + int(abs(np.asarray(self.centre, float)).max(initial=0))


NO_PROMISE = Promise()


class Rounding(Protocol):
    def __call__(
        self, x: Array, scale: ArrayLike, out_scale: float = 1.0, promise: Promise = NO_PROMISE
    ) -> Array: ...


def twice(
    x: Array, scale: ArrayLike, out_scale: float = 1.0, promise: Promise = NO_PROMISE
) -> Array:
    """A Q0.31 product with ties up, then a shift with ties away from zero."""
    return twice_by(x, *fixed_point.split_multiplier(np.divide(scale, out_scale)), promise)


def twice_by(x: Array, mantissa: Array, exponent: Array, promise: Promise = NO_PROMISE) -> Array:
    """`twice`, by a multiplier that is already split."""
    xp = namespace(exponent)
    left, right = xp.maximum(exponent, 0), xp.maximum(-exponent, 0)
    turns = _turns(promise, left, right) if xp is np else None
    if turns is None:
        return fixed_point.shift_right(fixed_point.multiply(x << left, mantissa), right)
    # With two spare bits, the high word keeps one bit below the first rounding. Both roundings
    # then become one sum and one shift, and the low word is not needed.
    right = np.minimum(right, 30)
    needs_nudge = not promise.rectified and right.any()
    nudge = uniform(np.where(right > 0, -2, 0).astype(np.int32)) if needs_nudge else None
    half = (1 << right) | 1
    if not turns.any():
        return _by_high_word(x, uniform(left + 2), mantissa, half, nudge, right + 1)
    # Shifting the spare bits out takes the turns away, and their share of the result is known.
    known = turns * mantissa + half
    whole = (known + (1 << right)) >> (right + 1)
    rest = (known - (whole << (right + 1))).astype(np.int32)
    shifted = _by_high_word(x, uniform(left + 2), mantissa, rest, nudge, right + 1)
    return shifted + whole.astype(np.int32)


def _turns(promise: Promise, left: Array, right: Array) -> Array | None:
    """The multiple of 2^30 that `x << left` stays so near to that it leaves two bits spare."""
    if promise.largest << int(left.max()) < 2**29:
        return np.zeros((), np.int64)
    if promise.largest << int(left.max()) >= 2**31 or right.max() > 30:
        return None
    centre = np.asarray(promise.centre, np.int64) << left
    turns = (centre + 2**29) >> 30
    reach = abs(centre - (turns << 30)) + (np.int64(promise.limit) << left)
    return turns if reach.max() < 2**29 - 2 else None


@traced_once
def _by_high_word(
    x: Array, left: Array, mantissa: Array, half: Array, nudge: Array | None, right: Array
) -> Array:
    """`nudge` is added where `x` is negative."""
    total = fixed_point.high_word(x << left, mantissa) + half
    return (total if nudge is None else total + ((x >> 31) & nudge)) >> right


def uniform(channels: Array) -> Array:
    """A number in place of equal ones, which compiles to cheaper code."""
    return channels.max() if channels.min() == channels.max() else channels


def twice_up(
    x: Array, scale: ArrayLike, out_scale: float = 1.0, promise: Promise = NO_PROMISE
) -> Array:
    """Like `twice`, but both roundings send ties up, as in LiteRT's optimized products on x86."""
    mantissa, exponent = fixed_point.split_multiplier(np.divide(scale, out_scale))
    if promise.largest << max(int(exponent.max()), 0) < 2**29:
        return twice_by(x, mantissa, exponent, promise._replace(rectified=True))
    return twice_up_by(x, mantissa, exponent)


def twice_up_by(x: Array, mantissa: Array, exponent: Array) -> Array:
    xp = namespace(exponent)
    product = fixed_point.multiply(x << xp.maximum(exponent, 0), mantissa)
    return fixed_point.shift_right_up(product, xp.maximum(-exponent, 0))


def once_up(
    x: Array, scale: ArrayLike, out_scale: float = 1.0, promise: Promise = NO_PROMISE
) -> Array:
    """One rounding of the whole product, with ties up, as in LiteRT's matrix products on Arm."""
    return once_up_by(x, *fixed_point.split_multiplier(np.divide(scale, out_scale)))


def once_up_by(x: Array, mantissa: Array, exponent: Array) -> Array:
    if exponent.max() < -1:
        # The low word lies wholly below the bit that decides the rounding.
        return (fixed_point.high_word(x, mantissa) + (1 << (-2 - exponent))) >> (-1 - exponent)
    right = np.maximum(-exponent, 1)
    x = x << (exponent + right)
    doubled = (fixed_point.high_word(x, mantissa) << 1) + (((x * mantissa) >> 31) & 1)
    return fixed_point.shift_right_up(doubled, right)


def in_float64(
    x: Array, scale: ArrayLike, out_scale: float = 1.0, promise: Promise = NO_PROMISE
) -> Array:
    """A float64 product, with ties away from zero. `x` may be int64."""
    with jax.enable_x64(True):
        product = fixed_point.round_away(x.astype(np.float64) * np.divide(scale, out_scale))
        return product.clip(INT32_MIN // 2, INT32_MAX // 2).astype(np.int32)


def float32_ratio(scale: ArrayLike, out_scale: float) -> Array:
    return np.asarray(scale, np.float32) / np.float32(out_scale)


def in_float32(
    x: Array, scale: ArrayLike, out_scale: float = 1.0, promise: Promise = NO_PROMISE
) -> Array:
    """A float32 product, with ties to even."""
    product = x.astype(np.float32) * float32_ratio(scale, out_scale)
    return namespace(x).rint(product.clip(-(2.0**20), 2.0**20)).astype(np.int32)


def by_15_bits(
    x: Array, scale: ArrayLike, out_scale: float = 1.0, promise: Promise = NO_PROMISE
) -> Array:
    """A multiplier cut to 15 bits, so that `x` may take up to 48, and one rounding with ties up."""
    mantissa, exponent = fixed_point.split_multiplier(np.divide(scale, out_scale))
    short = fixed_point.shorten(mantissa)
    if promise.largest < UNBOUNDED and exponent.max() < -1:
        # The low word lies wholly below the bit that decides the rounding.
        high = fixed_point.high_word(x.astype(np.int32), short << 16)
        return (high + (1 << (-2 - exponent))) >> (-1 - exponent)
    short, shift = short.astype(np.int64), 15 - exponent.astype(np.int64)
    with jax.enable_x64(True):
        return ((x.astype(np.int64) * short + (1 << (shift - 1))) >> shift).astype(np.int32)
