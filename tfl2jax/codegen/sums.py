"""Sums of a few terms, by the dot-product instructions where the terms allow it."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tfl2jax.codegen import algebra
from tfl2jax.codegen.expressions import BYTE, INT32, WORD_BYTES, Expr, bounds_of, scalar
from tfl2jax.codegen.targets import Target

_INT8, _INT16 = bounds_of(np.dtype(np.int8)), bounds_of(np.dtype(np.int16))


def total(columns: Sequence[Sequence[Expr]], target: Target) -> Expr:
    """Terms go together by column of a window, since neighbouring windows share whole columns."""
    terms = [term for row in zip(*columns, strict=True) for term in row]
    if not all(map(_is_short_product, terms)):
        total: Expr = functools.reduce(algebra.add, terms)
        return total
    sums = scalar(0, INT32)
    step = WORD_BYTES if target.dot_bytes and _are_byte_products(terms) else 1
    for start in range(0, len(columns[0]), step):
        for column in columns:
            sums = _accumulated(sums, column[start : start + step], target)
    return sums


def term(x: Expr, target: Target) -> Expr:
    """One of a long sum. Where it is a product of int16, that is quicker than one of int32."""
    is_short = x.op == "mul" and x.dtype == INT32 and all(f.lies_in(_INT16) for f in x.operands)
    if not (is_short and target.multiply_pairs):
        return x
    first, second = x.operands
    halves = algebra.apply("and", first, 0xFFFF), second
    return algebra.dot("dot_pairs", scalar(0, INT32), halves, x.bounds)


def _is_short_product(x: Expr) -> bool:
    is_weighted = x.op == "mul" and x.dtype == INT32 and x.operands[1].is_constant
    return is_weighted and all(factor.lies_in(_INT16) for factor in x.operands)


def _are_byte_products(terms: Sequence[Expr]) -> bool:
    values, weights = zip(*(term.operands for term in terms), strict=True)
    is_stored = all(x.access and not x.access.shifts for x in values)
    return (
        is_stored
        and values[0].access.buffer.dtype == np.uint8
        and all(x.lies_in(BYTE) for x in values)
        and all(w.lies_in(_INT8) for w in weights)
    )


def _accumulated(sums: Expr, terms: Sequence[Expr], target: Target) -> Expr:
    values, weights = zip(*(term.operands for term in terms), strict=True)
    bounds = algebra.sum_bounds(sums, *terms)
    if len(terms) == 1 and not target.multiply_pairs:
        return algebra.add(sums, *terms)
    if len(terms) == 1:
        # The upper half of the weight is zero, so that of the value does not count.
        return algebra.dot(
            "dot_pairs", sums, [algebra.apply("and", *weights, 0xFFFF), *values], bounds
        )
    if target.dot_offset:
        sums = algebra.add(
            sums, algebra.mul(functools.reduce(algebra.add, weights), target.dot_offset)
        )
    return algebra.dot(
        "dot_bytes", sums, [algebra.folded(_as_word, INT32, *weights), *values], bounds
    )


def _as_word(*weights: NDArray[Any]) -> Any:
    return sum((w & 0xFF) << 8 * place for place, w in enumerate(weights))
