"""Builds expressions. On the way it folds constants, works out bounds, and simplifies.

No step here changes a value: integers wrap round as in XLA, and floats are never reassociated.
"""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tfl2jax.codegen.expressions import (
    ANYTHING,
    BOOL,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    INT32,
    Bounds,
    Expr,
    bounds_of,
    constant,
    lane_type,
    scalar,
    shape_of,
    union,
)
from tfl2jax.quant import fixed_point

Operand = Expr | int | float
DOTS = "dot_pairs", "dot_bytes"
"""Operations that add some products to their first operand."""

_FAR_FROM_OVERFLOW = 1e30
_ROUNDING_MARGIN = 2.0**-20
"""Relative, and well above what one operation in float32 can err by."""


def _at_corners(function: Callable[..., Any]) -> Callable[..., Bounds]:
    """The bounds of a function that is monotonic in each operand."""

    def bounds(*operands: Bounds) -> Bounds:
        results = [function(*corner) for corner in itertools.product(*operands)]
        return min(results), max(results)

    return bounds


def _of_and(*operands: Bounds) -> Bounds:
    limits = [high for low, high in operands if low >= 0]
    if limits:
        return 0, min(limits)
    low, high = union(operands)
    return -(1 << (~low).bit_length()), max(high, 0)


def _of_abs(x: Bounds) -> Bounds:
    return max(x[0], -x[1], 0), max(-x[0], x[1])


def _of_rounding(x: Bounds) -> Bounds:
    return math.floor(x[0]), math.ceil(x[1])


def _unknown(*_: Bounds) -> Bounds:
    return ANYTHING


class Operation(NamedTuple):
    fold: Callable[..., Any]
    bounds: Callable[..., Bounds] = _unknown


COMPARISONS = "lt", "le", "gt", "ge", "eq", "ne"
OPERATIONS = {
    "add": Operation(np.add, _at_corners(operator.add)),
    "sub": Operation(np.subtract, _at_corners(operator.sub)),
    "mul": Operation(np.multiply, _at_corners(operator.mul)),
    "div": Operation(np.divide),
    "mulhi": Operation(fixed_point.high_word, _at_corners(lambda a, b: a * b >> 32)),
    "min": Operation(np.minimum, _at_corners(min)),
    "max": Operation(np.maximum, _at_corners(max)),
    "and": Operation(np.bitwise_and, _of_and),
    "or": Operation(np.bitwise_or),
    "xor": Operation(np.bitwise_xor),
    "shl": Operation(np.left_shift, _at_corners(operator.lshift)),
    "shr": Operation(np.right_shift, _at_corners(operator.rshift)),
    "clz": Operation(fixed_point.leading_zeros, lambda _: (0, 32)),
    "abs": Operation(np.abs, _of_abs),
    "sqrt": Operation(np.sqrt),
    "floor": Operation(np.floor, _of_rounding),
    "ceil": Operation(np.ceil, _of_rounding),
    "round": Operation(fixed_point.round_away, _of_rounding),
    "roundeven": Operation(np.rint, _of_rounding),
    **{name: Operation(getattr(operator, name)) for name in COMPARISONS},
}
_COMMUTATIVE = frozenset(["add", "mul", "mulhi", "min", "max"])


def _as_expressions(operands: Sequence[Operand]) -> list[Expr]:
    dtype = next(x.dtype for x in operands if isinstance(x, Expr))
    return [x if isinstance(x, Expr) else scalar(x, dtype) for x in operands]


def folded(function: Callable[..., Any], dtype: np.dtype[Any], *operands: Expr) -> Expr:
    with np.errstate(all="ignore"):
        result = np.asarray(function(*(x.values for x in operands))).astype(dtype)
    return constant(result, shape_of(operands))


def _checked(bounds: Bounds, dtype: np.dtype[Any]) -> Bounds:
    """Bounds from exact arithmetic, given that integers wrap round and floats are rounded."""
    low, high = bounds
    if dtype.kind == "f":
        if max(-low, high) >= _FAR_FROM_OVERFLOW:
            return ANYTHING
        return low - abs(low) * _ROUNDING_MARGIN, high + abs(high) * _ROUNDING_MARGIN
    widest = bounds_of(dtype)
    return bounds if widest[0] <= low and high <= widest[1] else widest


def _intersection(a: Bounds, b: Bounds) -> Bounds:
    return max(a[0], b[0]), min(a[1], b[1])


def apply(op: str, *given: Operand) -> Expr:
    """One of `OPERATIONS`. The amount of a shift must be in range: see `shift`."""
    operation = OPERATIONS[op]
    operands = _as_expressions(given)
    dtype = BOOL if op in COMPARISONS else operands[0].dtype
    if all(x.is_constant for x in operands):
        return folded(operation.fold, dtype, *operands)
    if op in _COMMUTATIVE and operands[0].is_constant:
        operands.reverse()
    is_bounded = all(math.isfinite(x.bounds[1]) for x in operands)
    exact = operation.bounds(*(x.bounds for x in operands)) if is_bounded else ANYTHING
    plain = Expr(op, dtype, _checked(exact, dtype), tuple(operands))
    if op in ("min", "max"):
        return _extremum(plain)
    if dtype.kind == "i" and op in _INTEGER_RULES and (simpler := _INTEGER_RULES[op](*operands)):
        simpler.bounds = _intersection(simpler.bounds, plain.bounds)
        return simpler
    return plain


add, sub, mul, div = (functools.partial(apply, op) for op in ("add", "sub", "mul", "div"))


def clamp(x: Expr, low: Operand, high: Operand) -> Expr:
    return apply("min", apply("max", x, low), high)


def _extremum(plain: Expr) -> Expr:
    a, b = plain.operands
    for lower, upper in ((a, b), (b, a)):
        if lower.bounds[1] <= upper.bounds[0]:
            return lower if plain.op == "min" else upper
    return plain


def _offset(x: Expr) -> tuple[Expr, Expr] | None:
    """The two parts of `x + constant`."""
    is_offset = x.op == "add" and x.operands[1].is_constant
    return (x.operands[0], x.operands[1]) if is_offset else None


def sum_bounds(*terms: Expr) -> Bounds:
    return sum(x.bounds[0] for x in terms), sum(x.bounds[1] for x in terms)


def _cannot_wrap(*terms: Expr) -> bool:
    bounds = sum_bounds(*terms)
    return _checked(bounds, terms[0].dtype) == bounds


def _add_integers(a: Expr, b: Expr) -> Expr | None:
    """Constants move outward through sums, where they meet, and inward through all else."""
    if b.bounds == (0, 0):
        return a
    if parts := _offset(a):
        x, offset = parts
        return add(x, add(offset, b)) if b.is_constant else add(add(x, b), offset)
    if parts := _offset(b):
        x, offset = parts
        return add(add(a, x), offset)
    if not b.is_constant:
        return None
    if a.op in ("min", "max"):
        is_free = all(_absorbs_constants(x) for x in a.operands[1:])
        if is_free and all(_cannot_wrap(x, b) for x in a.operands):
            return apply(a.op, *(add(x, b) for x in a.operands))
    if a.op == "shr":
        shifted, amount = a.operands
        return _add_before_shifting(shifted, amount, b)
    if a.op in DOTS:
        start, *factors = a.operands
        return dot(a.op, add(start, b), factors, sum_bounds(a, b))
    return None


def _add_before_shifting(x: Expr, amount: Expr, term: Expr) -> Expr | None:
    """A zero point then joins the constant that rounds."""
    if not (amount.is_constant and _offset(x)):
        return None
    if max(map(abs, term.bounds)) << amount.bounds[1] >= 2**30:
        return None
    scaled = apply("shl", term, amount)
    return apply("shr", add(x, scaled), amount) if _cannot_wrap(x, scaled) else None


def dot(op: str, start: Expr, factors: Sequence[Expr], bounds: Bounds) -> Expr:
    return Expr(op, INT32, _checked(bounds, INT32), (start, *factors))


def _absorbs_constants(x: Expr) -> bool:
    return x.is_constant or _offset(x) is not None


def _subtract_integers(a: Expr, b: Expr) -> Expr | None:
    return add(a, sub(0, b)) if b.is_constant else None


def _shift_integers(a: Expr, amount: Expr) -> Expr | None:
    return a if amount.bounds == (0, 0) else None


def _shift_left(a: Expr, amount: Expr) -> Expr | None:
    if a.op == "shl":
        x, earlier = a.operands
        if earlier.bounds[1] + amount.bounds[1] < 32:
            return apply("shl", x, add(earlier, amount))
    return _shift_integers(a, amount)


_INTEGER_RULES: dict[str, Callable[..., Expr | None]] = {
    "add": _add_integers,
    "sub": _subtract_integers,
    "mul": lambda a, b: a if b.bounds == (1, 1) else None,
    "shl": _shift_left,
    "shr": _shift_integers,
}


def shift(op: str, x: Expr, amount: Expr) -> Expr:
    """As in XLA, an amount that is negative or too large shifts every bit out."""
    most = 8 * x.dtype.itemsize - 1
    if amount.lies_in((0, most)):
        return apply(op, x, amount)
    safe = clamp(amount, 0, most)
    all_out = 0 if op == "shl" else apply("shr", x, most)
    return where(apply("eq", safe, amount), apply(op, x, safe), all_out)


def where(condition: Expr, if_true: Operand, if_false: Operand) -> Expr:
    a, b = _as_expressions([if_true, if_false])
    if condition.op == "scalar":
        return a if condition.value else b
    if condition.is_constant and a.is_constant and b.is_constant:
        return folded(np.where, a.dtype, condition, a, b)
    return Expr("select", a.dtype, union([a.bounds, b.bounds]), (condition, a, b))


def wrapped(x: Expr, dtype: np.dtype[Any]) -> Expr:
    """Keeps the bits that a narrow type has."""
    if dtype == FLOAT16:
        return _rounded_to_half(x)
    low, high = bounds_of(dtype)
    if dtype == x.dtype or x.lies_in((low, high)):
        return x
    return add(apply("and", sub(x, low), high - low), low)


def _rounded_to_half(x: Expr) -> Expr:
    if x.is_constant:
        return folded(lambda values: np.asarray(values, FLOAT16), FLOAT32, x)
    is_half = x.op == "half" or (x.access and x.access.buffer.dtype == FLOAT16)
    return x if is_half else Expr("half", FLOAT32, ANYTHING, (x,))


def cast(x: Expr, dtype: np.dtype[Any]) -> Expr:
    """As in XLA: integers wrap round, and floats saturate, with NaN as zero."""
    if dtype == BOOL:
        return x if x.dtype == BOOL else apply("ne", x, 0)
    if x.dtype.kind == "f" and dtype.kind != "f":
        return _saturated(x, dtype)
    if dtype == FLOAT32 and x.dtype == FLOAT64:
        if exact := _as_float32(x):
            return exact
        if x.op in ("div", "sqrt"):  # Rounding these twice cannot change them.
            narrow = [found for found in map(_as_float32, x.operands) if found]
            if len(narrow) == len(x.operands):
                return div(*narrow) if x.op == "div" else apply("sqrt", *narrow)
    return wrapped(convert(x, lane_type(dtype)), dtype)


def convert(x: Expr, dtype: np.dtype[Any]) -> Expr:
    """A float must lie within the integer type."""
    if x.dtype == dtype:
        return x
    if x.is_constant:
        return folded(np.asarray, dtype, x)
    is_widened_int32 = x.op == "convert" and x.operands[0].dtype == INT32 and x.dtype != FLOAT32
    if is_widened_int32 and dtype == INT32:
        return x.operands[0]
    is_cut = dtype.kind == "i" and math.isfinite(x.bounds[1])
    bounds = _of_rounding(x.bounds) if is_cut else x.bounds
    return Expr("convert", dtype, _checked(bounds, dtype), (x,))


def _as_float32(x: Expr) -> Expr | None:
    if x.is_constant:
        narrow = convert(x, FLOAT32)
        return narrow if np.all(narrow.values == x.values) else None
    return x.operands[0] if x.op == "convert" and x.operands[0].dtype == FLOAT32 else None


def _saturated(x: Expr, dtype: np.dtype[Any]) -> Expr:
    low, high = bounds_of(dtype)
    if x.lies_in((low, high)):
        return convert(x, lane_type(dtype))
    last_below = np.nextafter(x.dtype.type(high + 1), x.dtype.type(0))
    without_nan = where(apply("eq", x, x), x, 0)
    inside = convert(clamp(without_nan, low, last_below), lane_type(dtype))
    inside.bounds = low, high
    return inside if last_below >= high else where(apply("ge", x, high + 1), high, inside)


def divide_integers(a: Expr, b: Expr) -> Expr:
    """Toward zero. Vector units only divide floats, and float64 is exact for int32."""
    quotient = div(convert(a, FLOAT64), convert(b, FLOAT64))
    if b.bounds[0] > 0:
        quotient.bounds = min(a.bounds[0], 0), max(a.bounds[1], 0)
        return cast(quotient, INT32)
    # As in XLA, dividing by 0 gives -1, and negating wraps round.
    by_nonzero = where(apply("eq", b, -1), sub(0, a), cast(quotient, INT32))
    return where(apply("eq", b, 0), -1, by_nonzero)
