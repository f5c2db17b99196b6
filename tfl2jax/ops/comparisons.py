"""Comparisons, and choices by them."""

import operator
from collections.abc import Callable

import numpy as np

from tfl2jax.arrays import Array, Namespace
from tfl2jax.ops.facts import ELEMENTWISE, PER_SAMPLE
from tfl2jax.ops.registry import moves, op
from tfl2jax.quant import Quantized, rounding

Relation = Callable[[Array, Array], Array]

_RELATIONS: dict[str, Relation] = {
    "EQUAL": operator.eq,
    "NOT_EQUAL": operator.ne,
    "LESS": operator.lt,
    "LESS_EQUAL": operator.le,
    "GREATER": operator.gt,
    "GREATER_EQUAL": operator.ge,
}


def compare(a: Array, b: Array, *, relation: Relation) -> Array:
    return relation(a, b)


def compare_quantized(a: Quantized, b: Quantized, *, relation: Relation) -> Array:
    """8-bit codes are compared in units of 1/256, so that finer scales merge neighbours."""
    if a.codes.dtype == np.int16:
        common = 2 * max(a.scale, b.scale)
        return relation(*(rounding.twice(x.steps << 14, x.scale, common) for x in (a, b)))
    return relation(*(rounding.twice(x.steps << 8, x.scale) for x in (a, b)))


for _name, _relation in _RELATIONS.items():
    _kinds = "float integer bool" + " string" * (_name in ("EQUAL", "NOT_EQUAL"))
    op(_name, "T, T -> bool", T=_kinds, relation=_relation, facts=ELEMENTWISE)(compare)
    op(_name, "T, T -> bool", T="q", relation=_relation, facts=ELEMENTWISE)(compare_quantized)


@moves("SELECT_V2", "bool, T, T -> T", facts=ELEMENTWISE)
def select(condition: Array, a: Array, b: Array, *, xp: Namespace) -> Array:
    return xp.where(condition, a, b)


@moves("SELECT", "bool, T, T -> T", facts=PER_SAMPLE)
def select_rows(condition: Array, a: Array, b: Array, *, xp: Namespace) -> Array:
    """A vector of conditions goes with the first axis."""
    return xp.where(condition.reshape(condition.shape + (1,) * (a.ndim - condition.ndim)), a, b)
