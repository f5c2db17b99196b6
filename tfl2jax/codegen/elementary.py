"""Transcendental functions in float32, as arithmetic. They miss by a few last bits."""

import functools
import math
from collections.abc import Sequence

from tfl2jax.codegen.algebra import add, apply, clamp, convert, div, mul, power_of_two, sub, where
from tfl2jax.codegen.expressions import FLOAT32, INT32, Expr, scalar

_LOG_2_HEAD = 355 / 512
"""So short that its product with an exponent is exact."""
_INVERSE_FACTORIALS = [1 / math.factorial(n) for n in range(8)]


def _polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    """The constant term comes first."""
    *lower, highest = coefficients
    return functools.reduce(lambda y, c: add(mul(y, x), c), lower[::-1], scalar(highest, FLOAT32))


def _reduced(x: Expr) -> tuple[Expr, Expr]:
    """`n` and `r`, where `x = n * log(2) + r`. Beyond these bounds `exp` is zero or infinite."""
    x = clamp(x, -104, 89)
    n = apply("roundeven", mul(x, 1 / math.log(2)))
    return n, add(mul(n, _LOG_2_HEAD - math.log(2)), add(mul(n, -_LOG_2_HEAD), x))


def exp(x: Expr) -> Expr:
    n, rest = _reduced(x)
    # The polynomial carries a NaN through. Two factors reach further than one could.
    exponent = convert(n, INT32)
    half = apply("shr", exponent, 1)
    near_one = _polynomial(rest, _INVERSE_FACTORIALS)
    return mul(mul(near_one, power_of_two(half)), power_of_two(sub(exponent, half)))


def expm1(x: Expr) -> Expr:
    series = mul(x, _polynomial(x, _INVERSE_FACTORIALS[1:]))
    return where(apply("lt", apply("abs", x), 0.35), series, sub(exp(x), 1))


def logistic(x: Expr) -> Expr:
    return div(1, add(exp(mul(x, -1)), 1))


def tanh(x: Expr) -> Expr:
    grown = expm1(mul(clamp(x, -10, 10), 2))
    return div(grown, add(grown, 2))


FUNCTIONS = {"exp": exp, "expm1": expm1, "logistic": logistic, "tanh": tanh}
