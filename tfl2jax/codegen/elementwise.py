"""JAX's elementwise primitives as expressions."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from tfl2jax.codegen import algebra, elementary
from tfl2jax.codegen.algebra import apply, where
from tfl2jax.codegen.equations import Equation
from tfl2jax.codegen.expressions import BOOL, FLOAT32, FLOAT64, INT32, Expr, bounds_of, scalar


def _divide(a: Expr, b: Expr) -> Expr:
    return algebra.div(a, b) if a.dtype.kind == "f" else algebra.divide_integers(a, b)


def _remainder(a: Expr, b: Expr) -> Expr:
    return algebra.sub(a, algebra.mul(algebra.divide_integers(a, b), b))


def _sign(x: Expr) -> Expr:
    if x.dtype.kind != "f":
        return algebra.clamp(x, -1, 1)
    return where(apply("gt", x, 0), 1, where(apply("lt", x, 0), -1, x))


def _power(x: Expr, *, y: int) -> Expr:
    return functools.reduce(algebra.mul, [x] * y)


def _round(x: Expr, *, rounding_method: Any) -> Expr:
    return apply("round" if rounding_method.name == "AWAY_FROM_ZERO" else "roundeven", x)


def _cast(x: Expr, *, new_dtype: np.dtype[Any]) -> Expr:
    return algebra.cast(x, new_dtype)


def _as_precise_as_float32(x: Expr) -> Expr:
    return algebra.cast(algebra.cast(x, FLOAT32), FLOAT64)


_AS_THEY_ARE = "add sub mul mulhi min max and or xor abs sqrt floor ceil clz"
_FUNCTIONS: dict[str, Callable[..., Expr]] = {
    **{op: functools.partial(apply, op) for op in (*_AS_THEY_ARE.split(), *algebra.COMPARISONS)},
    **elementary.FUNCTIONS,
    "clamp": lambda low, x, high: algebra.clamp(x, low, high),
    "convert_element_type": _cast,
    "div": _divide,
    "tfl2jax_dot_pairs": lambda *pair: algebra.dot(
        "dot_pairs", scalar(0, INT32), pair, bounds_of(INT32)
    ),
    "integer_pow": _power,
    "neg": lambda x: algebra.mul(x, -1),
    "not": lambda x: apply("xor", x, True if x.dtype == BOOL else -1),
    "reduce_precision": _as_precise_as_float32,
    "rem": _remainder,
    "round": _round,
    "rsqrt": lambda x: algebra.div(1, apply("sqrt", x)),
    "select_n": lambda condition, if_false, if_true: where(condition, if_true, if_false),
    "shift_left": functools.partial(algebra.shift, "shl"),
    "shift_right_arithmetic": functools.partial(algebra.shift, "shr"),
    "sign": _sign,
    "square": lambda x: algebra.mul(x, x),
}
PRIMITIVES = _FUNCTIONS.keys()
_PARAMETERS = "new_dtype", "rounding_method", "y"
_UNROLLED_POWERS = range(1, 5)
_ON_BOOLEANS = frozenset("and or xor not eq ne select_n convert_element_type".split())


def is_covered(equation: Equation) -> bool:
    name, dtype = equation.primitive, equation.operands[0].dtype
    if name == "select_n":
        return dtype == BOOL and len(equation.operands) == 3
    if dtype == BOOL:
        return name in _ON_BOOLEANS
    if name in elementary.FUNCTIONS:
        return dtype == FLOAT32
    if name in ("mulhi", "clz", "rem"):
        return dtype == INT32
    if name == "shift_right_arithmetic":
        return dtype.kind == "i"
    if name == "integer_pow":
        return equation.params["y"] in _UNROLLED_POWERS
    if name == "reduce_precision":  # Rules only use this before a cast to float32.
        return dtype == FLOAT64 and equation.params["mantissa_bits"] == 23
    if name == "div":
        return dtype.kind == "f" or dtype == INT32
    return True


def expression(equation: Equation, operands: list[Expr]) -> Expr:
    params = {key: value for key, value in equation.params.items() if key in _PARAMETERS}
    result = _FUNCTIONS[equation.primitive](*operands, **params)
    return algebra.wrapped(result, equation.results[0].dtype)
