"""Transcendental functions in float32, as arithmetic. They miss by a few last bits."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial

from tfl2jax.codegen.algebra import add, apply, clamp, convert, div, folded, mul, sub, where
from tfl2jax.codegen.expressions import FLOAT32, INT32, Expr, bounds_of, scalar

_LOG_2_HEAD = 355 / 512
"""So short that its product with an exponent is exact."""
_ROUNDER = 1.5 * 2**23 + 127
"""A sum with it is rounded to an integer, and has a biased exponent in its lowest bits."""
_HALF_OCTAVE = 0.35
_ERFC_UNDERFLOWS = 9.38


def _fitted(function: Callable[..., Any], degree: int, low: float, high: float) -> Sequence[float]:
    """Coefficients that are nearly the best."""
    fit = Chebyshev.interpolate(function, degree, [low, high])
    return list(map(float, fit.convert(kind=Polynomial).coef))


@functools.cache
def _expm1_over_x() -> Sequence[float]:
    return _fitted(lambda x: np.expm1(x) / x, 5, -_HALF_OCTAVE, _HALF_OCTAVE)


@functools.cache
def _erfc_factor() -> Sequence[float]:
    """Of `t = 1 / (x + 2)`: what makes `erfc(x)` of `t * exp(-x * x)`."""

    def factor(t: float) -> float:
        x = 1 / t - 2
        return math.erfc(x) * math.exp(x * x) / t

    return _fitted(np.vectorize(factor), 8, 1 / (_ERFC_UNDERFLOWS + 2), 1 / 2)


def _polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    """The constant term comes first."""
    *lower, highest = coefficients
    return functools.reduce(lambda y, c: add(mul(y, x), c), lower[::-1], scalar(highest, FLOAT32))


def _exp_in_parts(x: Expr, sign: int = 1) -> tuple[Expr, Expr]:
    """`exp(sign * x)` as a factor near 1, and an integer float plus `_ROUNDER`, its exponent."""
    biased = add(mul(x, sign / math.log(2)), _ROUNDER)
    n = sub(biased, _ROUNDER)
    rest = add(mul(n, sign * (_LOG_2_HEAD - math.log(2))), add(mul(n, -sign * _LOG_2_HEAD), x))
    coefficients = [c * sign**power for power, c in enumerate([1, *_expm1_over_x()])]
    return _polynomial(rest, coefficients), biased


def _bitcast(x: Expr, dtype: np.dtype[Any]) -> Expr:
    if x.is_constant:
        return folded(lambda values: values.view(dtype), dtype, x)
    return Expr("bitcast", dtype, bounds_of(dtype), (x,))


def _power_of_two(biased: Expr) -> Expr:
    """For an exponent from -127, which gives zero, to 128, which gives infinity."""
    return _bitcast(apply("shl", _bitcast(biased, INT32), 23), FLOAT32)


def exp(x: Expr) -> Expr:
    # The polynomial carries a NaN through. Two factors reach further than one could.
    near_one, biased = _exp_in_parts(clamp(x, -104, 89))
    half = add(mul(sub(biased, _ROUNDER), 0.5), _ROUNDER)
    other_half = add(sub(biased, half), _ROUNDER)
    return mul(mul(near_one, _power_of_two(half)), _power_of_two(other_half))


def expm1(x: Expr) -> Expr:
    series = mul(x, _polynomial(x, _expm1_over_x()))
    return where(apply("lt", apply("abs", x), _HALF_OCTAVE), series, sub(exp(x), 1))


def logistic(x: Expr) -> Expr:
    near_one, biased = _exp_in_parts(clamp(x, -88.5, 88), sign=-1)
    return div(1, add(mul(near_one, _power_of_two(biased)), 1))


def tanh(x: Expr) -> Expr:
    grown = expm1(mul(clamp(x, -10, 10), 2))
    return div(grown, add(grown, 2))


def erfc(x: Expr) -> Expr:
    size = apply("min", apply("abs", x), _ERFC_UNDERFLOWS)
    t = div(1, add(size, 2))
    near_one, biased = _exp_in_parts(mul(size, size), sign=-1)
    tail = mul(mul(mul(t, _polynomial(t, _erfc_factor())), near_one), _power_of_two(biased))
    return where(apply("lt", x, 0), sub(2, tail), tail)


def log(x: Expr) -> Expr:
    """Of a power of two, times a factor within half an octave of 1."""
    bits = _bitcast(x, INT32)
    exponent = apply("shr", sub(bits, np.float32(0.5**0.5).view(INT32).item()), 23)
    near_one = _bitcast(sub(bits, apply("shl", exponent, 23)), FLOAT32)
    ratio = div(sub(near_one, 1), add(near_one, 1))
    rest = mul(ratio, _polynomial(mul(ratio, ratio), [2 / n for n in range(1, 10, 2)]))
    result = add(mul(convert(exponent, FLOAT32), math.log(2)), rest)
    result = where(apply("lt", x, math.inf), result, x)
    return where(apply("lt", x, 0), math.nan, where(apply("eq", x, 0), -math.inf, result))


FUNCTIONS = {f.__name__: f for f in (exp, expm1, logistic, tanh, erfc, log)}
