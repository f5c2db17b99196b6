"""Comparisons."""

import operator
from collections.abc import Callable

from tfl2jax.arrays import Array
from tfl2jax.ops.registry import op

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


for _name, _relation in _RELATIONS.items():
    op(_name, "T, T -> bool", T="float32 int32 bool", relation=_relation)(compare)
