"""A traced rule as a flat list of equations."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tfl2jax.arrays import is_traced
from tfl2jax.codegen.views import Shape

_CALLS = {"jit": "jaxpr", "custom_jvp_call": "call_jaxpr", "closed_call": "call_jaxpr"}
"""The parameter that holds each one's body."""
_IDENTITIES = frozenset(["copy", "pvary", "stop_gradient"])
_KEEP_CONSTANTS = frozenset(["broadcast_in_dim", "convert_element_type", "reshape"])


@dataclass(frozen=True, eq=False)
class Value:
    shape: Shape
    dtype: np.dtype[Any]
    data: NDArray[Any] | None = None
    is_constant: bool = False
    """Also where its data is another constant's, in another shape or type."""

    @classmethod
    def of(cls, constant: Any, dtype: np.dtype[Any]) -> "Value":
        data = np.asarray(constant, dtype)
        return cls(data.shape, dtype, data, is_constant=True)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)


class Equation(NamedTuple):
    primitive: str
    params: Mapping[str, Any]
    operands: Sequence[Value]
    results: Sequence[Value]


def is_plain(closed: Any) -> bool:
    """Whether a jaxpr has no effects, and captures nothing from an outer trace."""
    return not closed.effects and not is_traced(*closed.consts)


def flatten(closed: Any, operands: Sequence[Value], equations: list[Equation]) -> list[Value]:
    """Appends a jaxpr's equations, with its calls written out, and returns its results."""
    jaxpr = closed.jaxpr
    values = dict(zip(jaxpr.invars, operands, strict=True))
    for variable, constant in zip(jaxpr.constvars, closed.consts, strict=True):
        values[variable] = Value.of(constant, variable.aval.dtype)

    def read(atom: Any) -> Value:
        return Value.of(atom.val, atom.aval.dtype) if hasattr(atom, "val") else values[atom]

    for eqn in jaxpr.eqns:
        name, inputs = eqn.primitive.name, list(map(read, eqn.invars))
        if name in _CALLS:
            results = flatten(eqn.params[_CALLS[name]], inputs, equations)
        elif name in _IDENTITIES:
            results = inputs
        else:
            is_constant = name in _KEEP_CONSTANTS and inputs[0].is_constant
            results = [Value(x.aval.shape, x.aval.dtype, None, is_constant) for x in eqn.outvars]
            equations.append(Equation(name, eqn.params, inputs, results))
        values.update(zip(eqn.outvars, results, strict=True))
    return list(map(read, jaxpr.outvars))
