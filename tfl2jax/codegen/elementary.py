"""Transcendental functions in float32, as arithmetic. They miss by a few last bits."""

import functools
import math
from collections.abc import Sequence

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial

from tfl2jax.codegen.algebra import add, apply, clamp, div, folded, mul, sub, where
from tfl2jax.codegen.expressions import ANYTHING, FLOAT32, INT32, Expr, bounds_of, scalar

_LOG_2_HEAD = 355 / 512
"""So short that its product with an exponent is exact."""
_ROUNDER = 1.5 * 2**23 + 127
"""A sum with it is rounded to an integer, and has a biased exponent in its lowest bits."""
_HALF_OCTAVE = 0.35


@functools.cache
def _expm1_over_x() -> Sequence[float]:
    """Coefficients that are nearly the best, up to half an octave from zero."""
    fit = Chebyshev.interpolate(lambda x: np.expm1(x) / x, 5, [-_HALF_OCTAVE, _HALF_OCTAVE])
    return list(map(float, fit.convert(kind=Polynomial).coef))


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


def _power_of_two(biased: Expr) -> Expr:
    """For an exponent from -127, which gives zero, to 128, which gives infinity."""
    if biased.is_constant:
        return folded(lambda x: (x.view(INT32) << 23).view(FLOAT32), FLOAT32, biased)
    bits = apply("shl", Expr("bitcast", INT32, bounds_of(INT32), (biased,)), 23)
    return Expr("bitcast", FLOAT32, ANYTHING, (bits,))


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


FUNCTIONS = {"exp": exp, "expm1": expm1, "logistic": logistic, "tanh": tanh}
