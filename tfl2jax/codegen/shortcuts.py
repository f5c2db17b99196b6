"""Cheaper forms of the expressions that end in a byte. Each is used only where it is proved equal.

An expression of one or two bytes is tried on every input. For a sum's rescaling, see `rescaling`.
"""

import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tfl2jax.codegen import algebra, expressions, instructions, rescaling
from tfl2jax.codegen.expressions import BYTE, INT32, Expr
from tfl2jax.codegen.schedule import BYTE_BIAS, INT8, UINT8, Step
from tfl2jax.codegen.targets import Target
from tfl2jax.codegen.views import Shape

_CLAMPS = "min", "max"
_WORTH_TRYING = 6
"""Operations. A table, and an affine form, each cost almost as many."""


def look_up(target: Target, table: NDArray[Any], index: Expr, shape: Shape = ()) -> Expr:
    if index.is_constant:
        return expressions.constant(table[index.values], shape)
    bounds = expressions.constant(table, table.shape).bounds
    if table.dtype in (INT8, UINT8) and index.lies_in(BYTE):
        bias = BYTE_BIAS if table.dtype == INT8 else 0
        entries = np.resize(table.astype(np.int32) + bias, 256).astype(np.uint8)
        stored = instructions.byte_table(target, entries)
        biased = bounds[0] + bias, bounds[1] + bias
        return algebra.sub(Expr("permute", INT32, biased, (index,), value=stored), bias)
    dtype = expressions.lane_type(table.dtype)
    return Expr("gather", dtype, bounds, (index,), value=table.astype(dtype))


def cheapest(step: Step, target: Target) -> Step:
    sources = _byte_sources(step.value)

    @functools.cache
    def visit(x: Expr) -> Expr:
        if not x.operands:
            return x
        return shortcut(x) or x.with_operands(map(visit, x.operands))

    def shortcut(x: Expr) -> Expr | None:
        if not _is_byte(x):
            return None
        inner = _without_clamps(x)
        if (found := sources[inner]) and len(_between(inner, found)) >= _WORTH_TRYING:
            return _by_trying_all(target, x, {source: visit(source) for source in found})
        form = rescaling.match(inner) if target.directed_fma else None
        return form and rescaling.in_floats(form, visit(form.x), x.bounds)

    return step._replace(value=visit(step.value))


def _is_byte(x: Expr) -> bool:
    """Whether it has at most 256 values."""
    return x.dtype == INT32 and bool(x.bounds[1] - x.bounds[0] <= BYTE[1])


def _without_clamps(x: Expr) -> Expr:
    while x.op in _CLAMPS and x.operands[1].op == "scalar":
        x = x.operands[0]
    return x


def _byte_sources(root: Expr) -> Mapping[Expr, Sequence[Expr] | None]:
    """For each expression, the bytes that it is a function of, if those are at most two."""
    sources: dict[Expr, Sequence[Expr] | None] = {}
    for x in expressions.in_order(root):
        if x.dtype != INT32:
            sources[x] = None
            continue
        own = [sources[operand] for operand in x.operands]
        is_plain = x.op == "scalar" or x.op in algebra.OPERATIONS
        joined = [*dict.fromkeys(source for each in own for source in each or ())]
        is_tracked = is_plain and None not in own and len(joined) <= (1 if x.op in _CLAMPS else 2)
        is_source = x.op in ("load", "permute", *_CLAMPS) and _is_byte(x) and not x.is_constant
        sources[x] = joined if is_tracked else [x] if is_source else None
    return sources


def _between(root: Expr, sources: Sequence[Expr]) -> list[Expr]:
    """The operations that lead from the sources to the root, in order."""
    before = set(expressions.in_order(*sources))
    return [x for x in expressions.in_order(root) if x.operands and x not in before]


def _by_trying_all(target: Target, x: Expr, sources: Mapping[Expr, Expr]) -> Expr | None:
    """Each source comes with what computes it from now on."""
    grid = np.ix_(*(np.arange(s.bounds[0], s.bounds[1] + 1, dtype=INT32) for s in sources))
    values = dict(zip(sources, grid, strict=True))
    slopes = dict(zip(sources, np.eye(len(sources)), strict=True))
    for node in _between(x, list(sources)):
        operands = [values.get(operand, operand.value) for operand in node.operands]
        values[node] = algebra.OPERATIONS[node.op].fold(*operands)
        slopes[node] = _slope(node, [slopes.get(operand, 0.0) for operand in node.operands])
    if len(sources) == 1 and target.permute_bytes:
        ((source, computed),) = sources.items()
        table = (values[x] - x.bounds[0]).astype(UINT8)
        index = algebra.sub(computed, source.bounds[0])
        return algebra.add(look_up(target, table, index), x.bounds[0])
    return _affine(x, values[x], slopes[x], grid, list(sources.values()))


def _slope(x: Expr, slopes: Sequence[Any]) -> Any:
    """How fast it grows with each source, rounding and clamping apart. It is only a guess."""
    factor = float(x.operands[-1].value or 0)
    match x.op:
        case "add":
            return slopes[0] + slopes[1]
        case "sub":
            return slopes[0] - slopes[1]
        case "mul":
            return slopes[0] * factor
        case "mulhi":
            return slopes[0] * factor / 2**32
        case "shl":
            return slopes[0] * 2**factor
        case "shr":
            return slopes[0] / 2**factor
    return slopes[0] * (x.op in _CLAMPS)


def _affine(
    x: Expr,
    wanted: NDArray[Any],
    slopes: NDArray[Any],
    grid: Sequence[NDArray[Any]],
    sources: Sequence[Expr],
) -> Expr | None:
    """`(a * A + b * B + C) >> bits`, if some constants give what is wanted all over the grid."""
    low, high = x.bounds
    reach = sum(abs(slope) * (axis.size - 1) for slope, axis in zip(slopes, grid, strict=True))
    bits = 31 - math.ceil(reach + 1).bit_length()
    # Counted from the middle of the range, the results need one bit less.
    middle = (low + high) // 2
    steps = (wanted.astype(np.int64) - middle) << max(bits, 0)
    floors = np.where(wanted > low, steps, -(2**62))
    ceilings = np.where(wanted < high, steps + (2**bits - 1), 2**62)
    nearest = ([math.floor(s), math.floor(s) + 1] for s in slopes * 2.0**bits)
    for factors in itertools.product(*nearest) if bits > 0 else ():
        linear = sum(axis * np.int64(factor) for axis, factor in zip(grid, factors, strict=True))
        offset = int(np.max(floors - linear))
        extremes = int(np.min(linear)) + offset, int(np.max(linear)) + offset, *factors
        if offset <= np.min(ceilings - linear) and max(map(abs, extremes)) < 2**31:
            total = functools.reduce(algebra.add, map(algebra.mul, sources, factors))
            shifted = algebra.apply("shr", algebra.add(total, np.int64(offset).astype(INT32)), bits)
            return algebra.add(algebra.clamp(shifted, low - middle, high - middle), middle)
    return None
