"""Tells whether two traces are the same program, so that other weights need no new compilation."""

from collections.abc import Hashable
from typing import Any

import jax
import numpy as np

_DERIVATIVES = frozenset(["jvp_jaxpr_fun", "fwd_jaxpr_thunk", "bwd", "out_trees", "rule"])
"""Parameters that each trace makes anew, and that a compiled program never uses."""


def _of_jaxpr(jaxpr: Any) -> Hashable:
    """Its structure, with callbacks as the callables themselves."""
    numbers: dict[Any, int] = {}

    def atom(x: Any) -> Hashable:
        name = (
            of_value(np.asarray(x.val))
            if hasattr(x, "val")
            else numbers.setdefault(x, len(numbers))
        )
        return name, x.aval

    def equation(e: Any) -> Hashable:
        params = ((key, of_value(x)) for key, x in e.params.items() if key not in _DERIVATIVES)
        return e.primitive, tuple(map(atom, (*e.invars, *e.outvars))), tuple(params)

    inputs = tuple(map(atom, (*jaxpr.constvars, *jaxpr.invars)))
    return inputs, tuple(map(equation, jaxpr.eqns)), tuple(map(atom, jaxpr.outvars))


def of_value(value: Any) -> Hashable:
    if hasattr(value, "eqns"):
        constants = tuple(map(np.asarray, getattr(value, "consts", ())))
        return _of_jaxpr(getattr(value, "jaxpr", value)), of_value(constants)
    if isinstance(value, tuple | list):
        return tuple(map(of_value, value))
    if isinstance(value, np.ndarray | np.generic | jax.Array):
        return value.dtype, value.shape, value.tobytes()
    try:
        hash(value)
    except TypeError:
        return object()  # Equal to nothing else, so the program is not shared.
    return value.__class__, value
