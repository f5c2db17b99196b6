"""A traced rule as a flat list of equations."""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax
from numpy.typing import NDArray

from tfl2jax.arrays import Array, is_traced
from tfl2jax.codegen.views import Shape

_CALLS = {"jit": "jaxpr", "custom_jvp_call": "call_jaxpr", "closed_call": "call_jaxpr"}
"""The parameter that holds each one's body."""
_IDENTITIES = frozenset(["copy", "optimization_barrier", "pvary", "stop_gradient"])
_KEEP_CONSTANTS = frozenset(["broadcast_in_dim", "convert_element_type", "reshape"])


def _split(x: Array, *, axis: int, sizes: Sequence[int]) -> list[Array]:
    ends = itertools.accumulate(map(int, sizes), initial=0)
    return [lax.slice_in_dim(x, *span, axis=axis) for span in itertools.pairwise(ends)]


def _unstack(x: Array, *, axis: int) -> list[Array]:
    return [lax.index_in_dim(x, n, axis, keepdims=False) for n in range(x.shape[axis])]


def _stack(*parts: Array, axis: int) -> Array:
    return lax.concatenate([lax.expand_dims(x, [axis]) for x in parts], axis)


def _tile(x: Array, *, reps: Sequence[int]) -> Array:
    pairs = [size for pair in zip(reps, x.shape, strict=True) for size in pair]
    spread = lax.broadcast_in_dim(x, pairs, range(1, len(pairs), 2))
    return spread.reshape(tuple(map(operator.mul, reps, x.shape)))


_EXPANSIONS: dict[str, Callable[..., Any]] = {
    "split": _split,
    "unstack": _unstack,
    "stack": _stack,
    "tile": _tile,
}
"""Primitives that simpler ones can stand for."""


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


def needed(equations: Sequence[Equation], results: Sequence[Value]) -> list[Equation]:
    wanted, kept = set(results), []
    for equation in reversed(equations):
        if not wanted.isdisjoint(equation.results):
            wanted.update(equation.operands)
            kept.append(equation)
    return kept[::-1]


def _before_widening(x: Value, equations: Sequence[Equation]) -> Value:
    casts = (e for e in reversed(equations) if e.primitive == "convert_element_type")
    return next((e.operands[0] for e in casts if e.results[0] is x), x)


def flatten(
    closed: Any,
    operands: Sequence[Value],
    equations: list[Equation],
    captured: Callable[[Array], Value] | None = None,
) -> list[Value]:
    """Appends a jaxpr's equations, with its calls written out, and returns its results.

    `captured` stands in for what it has from an outer trace, such as a subgraph's weights.
    """
    jaxpr = closed.jaxpr
    values = dict(zip(jaxpr.invars, operands, strict=True))
    for variable, constant in zip(jaxpr.constvars, closed.consts, strict=True):
        if captured and is_traced(constant):
            values[variable] = captured(constant)
        else:
            values[variable] = Value.of(constant, variable.aval.dtype)

    def read(atom: Any) -> Value:
        return Value.of(atom.val, atom.aval.dtype) if hasattr(atom, "val") else values[atom]

    for eqn in jaxpr.eqns:
        name, inputs = eqn.primitive.name, list(map(read, eqn.invars))
        if name in _CALLS:
            results = flatten(eqn.params[_CALLS[name]], inputs, equations)
        elif name in _EXPANSIONS:
            expansion = functools.partial(_EXPANSIONS[name], **eqn.params)
            shapes = (jax.ShapeDtypeStruct(x.shape, x.dtype) for x in inputs)
            results = flatten(jax.make_jaxpr(expansion)(*shapes), inputs, equations)
        elif name in _IDENTITIES:
            results = inputs
        else:
            if name == "tfl2jax_words":
                inputs = [_before_widening(inputs[0], equations)]
            is_constant = name in _KEEP_CONSTANTS and inputs[0].is_constant
            results = [Value(x.aval.shape, x.aval.dtype, None, is_constant) for x in eqn.outvars]
            equations.append(Equation(name, eqn.params, inputs, results))
        values.update(zip(eqn.outvars, results, strict=True))
    return list(map(read, jaxpr.outvars))
