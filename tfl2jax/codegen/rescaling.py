"""Requantizes by two float multiply-adds, in half the instructions that integers take.

The rule's integers compute `floor(x * slope + offset)`, with a slope of 31 bits. Two floats hold
that slope exactly, and the second multiply-add rounds down, which cannot change a floor. So only
the first one errs, by very little. That changes no result unless the line crosses an integer within
this error of an integer `x`, and the distance is measured at every crossing.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tfl2jax.codegen import algebra, expressions
from tfl2jax.codegen.expressions import ANYTHING, FLOAT32, INT32, Bounds, Expr, bounds_of
from tfl2jax.codegen.views import Shape

Integers = NDArray[Any]

_EXACT_IN_FLOAT = 2**24
_LARGEST = 2**30
_MOST_CHANNELS = 2**13
"""With more, the proof takes long, and is likely to fail."""
_ZERO = expressions.scalar(0, INT32)


class Rescaling(NamedTuple):
    """`((mulhi(x << left, mantissa) + half + (nudge if x < 0)) >> right) + whole`"""

    x: Expr
    left: Expr
    mantissa: Expr
    half: Expr
    nudge: Expr
    right: Expr
    whole: Expr


def _split(x: Expr, op: str) -> tuple[Expr, Expr]:
    """`x` as this operation with a constant, which is zero if there is no such operation."""
    is_match = x.op == op and x.operands[1].is_constant
    return (x.operands[0], x.operands[1]) if is_match else (x, _ZERO)


def match(root: Expr) -> Rescaling | None:
    shifted, whole = _split(root, "add")
    total, right = _split(shifted, "shr")
    total, half = _split(total, "add")
    product, *others = total.operands if total.op == "add" else [total]
    scaled, mantissa = _split(product, "mulhi")
    x, left = _split(scaled, "shl")
    nudge = _ZERO
    for other in others:
        mask, nudge = _split(other, "and")
        signed, bits = _split(mask, "shr")
        if mask is other or signed is not x or bits.bounds != (31, 31):
            return None
    if scaled is product or mantissa.bounds[0] < 0:
        return None
    return Rescaling(x, left, mantissa, half, nudge, right, whole)


def _bias(x: Expr) -> Expr:
    """The constant among the terms of a sum."""
    if x.op in algebra.DOTS:
        return _bias(x.operands[0])
    return x if x.is_constant else _split(x, "add")[1]


class _Line(NamedTuple):
    """`(x * mantissa + offset) / unit` from `first` to `last`, by channel, in Python ints."""

    mantissa: Integers
    offset: Integers
    unit: Integers
    first: Integers
    last: Integers

    def floor_at(self, x: Integers) -> Any:
        return (x * self.mantissa + self.offset) // self.unit

    def crossing(self, level: Any) -> Any:
        """The nearest `x` to where it reaches this level."""
        mantissa = np.maximum(self.mantissa, 1)
        return (level * self.unit - self.offset + mantissa // 2) // mantissa

    def seen_from(self, origin: Integers, level: Integers) -> "_Line":
        offset = origin * self.mantissa + self.offset - level * self.unit
        return self._replace(offset=offset, first=self.first - origin, last=self.last - origin)

    def flattened(self, where: NDArray[Any], level: Integers) -> "_Line":
        offset = np.where(where, level * self.unit, self.offset)
        return self._replace(mantissa=np.where(where, 0, self.mantissa), offset=offset)

    @property
    def coefficients(self) -> list[NDArray[Any]]:
        """The slope's upper 24 bits, its other bits, and the offset."""
        fine = self.mantissa % 2**7
        return [(n / self.unit).astype(float) for n in (self.mantissa - fine, fine, self.offset)]


def _lines(form: Rescaling) -> list[_Line] | None:
    """One, or one for each sign of `x`. `None` if the rule's integers might overflow."""
    bias = _bias(form.x)
    arrays = np.broadcast_arrays(*(np.atleast_1d(c.values) for c in (bias, *form[1:])))
    if form.x.bounds == bounds_of(INT32) or arrays[0].size > _MOST_CHANNELS:
        return None
    centre, left, mantissa, half, nudge, right, whole = (a.astype(object) for a in arrays)
    first, last = (centre + (form.x.bounds[end] - bias.bounds[end]) for end in (0, 1))
    period = 1 << (32 - left)
    shifted_out = (first + period // 2) // period * period
    totals = (abs((x - shifted_out) * mantissa // period + half) for x in (first, last))
    largest = np.maximum(*totals) + abs(nudge)
    fits = (largest < 2**31) & ((largest >> right) + abs(whole) < _LARGEST // 2)
    if not np.all(fits & (last - shifted_out < period // 2)):
        return None
    unit = period << right
    offset = half * period + whole * unit - shifted_out * mantissa
    line = _Line(mantissa, offset, unit, first, last)
    if not nudge.any():
        return [line]
    negative = line._replace(offset=offset + nudge * period, last=np.minimum(last, -1))
    return [negative, line._replace(first=np.maximum(first, 0))]


def in_floats(form: Rescaling, x: Expr, bounds: Bounds) -> Expr | None:
    """The same values once they are clamped to these bounds, if that can be proved.

    `x` is what computes the form's own from now on.
    """
    if max(map(abs, bounds)) >= _EXACT_IN_FLOAT or not (lines := _lines(form)):
        return None
    first, last = lines[0].first, lines[-1].last
    lowest = np.min([line.floor_at(first) for line in lines], axis=0).clip(*bounds)
    highest = np.max([line.floor_at(last) for line in lines], axis=0).clip(*bounds)
    is_flat = lowest == highest
    # Floats are finest near zero, so `x` counts from where the result is zero, if that is near.
    zero, bottom, top = map(lines[-1].crossing, (0, lowest, highest))
    distance = np.maximum(*(abs(end.clip(first, last) - zero) for end in (bottom, top)))
    level = np.where(is_flat | (distance < _EXACT_IN_FLOAT // 2), 0, highest)
    origin = np.where(is_flat, first, lines[-1].crossing(level))
    lines = [line.flattened(is_flat, lowest).seen_from(origin, level) for line in lines]
    fits = np.maximum(last - origin, origin - first).max() < _LARGEST
    if not (fits and all(_has_margin(line, bounds, level) for line in lines)):
        return None
    shape = expressions.shape_of([_bias(form.x), *form[1:]])
    return algebra.clamp(_expression(x, shape, lines, origin, level), *bounds)


def _has_margin(line: _Line, bounds: Bounds, level: Integers) -> bool:
    """Whether, in each channel, it crosses every level clear of every integer `x`."""
    matters = (line.mantissa > 0) & (line.first <= line.last)
    columns = *line.coefficients, line.first, line.last, level
    coarse, fine, offset, first, last, zero = (x[matters].astype(float) for x in columns)
    slope, levels = coarse + fine, np.arange(bounds[0] + 1.0, bounds[1] + 1.0)
    crossings = ((levels[:, None] - zero - offset) / slope).clip(first - 0.5, last + 0.5)
    reach = abs(crossings).max(axis=0, initial=0) + 1
    # The roundings of the offset and of the first multiply-add, and those of this very check.
    error = 2.0**-23 * (abs(offset) + reach * fine) / slope + 2.0**-50 * reach
    margin = abs(crossings - np.rint(crossings)).min(axis=0, initial=1)
    return bool(np.all((margin > error) & (reach < _EXACT_IN_FLOAT)))


def _expression(
    x: Expr, shape: Shape, lines: list[_Line], origin: Integers, level: Integers
) -> Expr:
    def integers(values: Integers) -> Expr:
        return expressions.constant(values.astype(np.int64).astype(INT32), shape)

    def floats(line: _Line) -> list[Expr]:
        return [expressions.constant(x.astype(FLOAT32), shape) for x in line.coefficients]

    x = algebra.sub(x, integers(origin))
    coarse, fine, offset = floats(lines[-1])
    if len(lines) > 1:
        is_negative = algebra.apply("lt", x, integers((-origin).clip(*bounds_of(INT32))))
        offset = algebra.where(is_negative, floats(lines[0])[-1], offset)
    real = Expr("convert", FLOAT32, ANYTHING, (x,))
    small = Expr("fma", FLOAT32, ANYTHING, (real, fine, offset))
    total = Expr("fma_down", FLOAT32, ANYTHING, (real, coarse, small))
    result = Expr("floor_to_integer", INT32, (-_LARGEST, _LARGEST), (total,))
    return algebra.add(result, integers(level))
