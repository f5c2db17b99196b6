"""Replays a long trace in sections, since XLA:CPU is slow to order one long run of kernels."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Jaxpr

from tfl2jax.arrays import Array
from tfl2jax.model import jaxprs
from tfl2jax.model.jaxprs import Values

_MOST_UNDIVIDED = 4096
_LENGTH = 512
"""Both count equations."""


def is_long(jaxpr: Jaxpr) -> bool:
    return len(jaxpr.eqns) > _MOST_UNDIVIDED


def replay(jaxpr: Jaxpr, constants: Sequence[Array], arguments: Sequence[Array]) -> list[Array]:
    if not is_long(jaxpr):
        return jax.core.eval_jaxpr(jaxpr, constants, *arguments)
    values = jaxprs.bound(jaxpr, constants, arguments)
    for section in _sections(jaxpr):
        operands = [values[variable] for variable in section.invars]
        compute = functools.partial(jax.core.eval_jaxpr, section, (), *operands)
        # XLA writes calls out again, but not a branch whose condition it cannot see.
        always = lax.optimization_barrier(np.True_)
        results = lax.cond(always, compute, functools.partial(_zeros, section.outvars))
        values.update(zip(section.outvars, results, strict=True))
    return [jaxprs.value_of(atom, values) for atom in jaxpr.outvars]


def run(part: Jaxpr, values: Values) -> Values:
    """Like `jaxprs.run`, for a part that may be long."""
    return dict(zip(part.outvars, replay(part, (), [values[x] for x in part.invars]), strict=True))


def _zeros(variables: Sequence[Any]) -> list[Array]:
    with jax.enable_x64(True):  # A section may end within a rule that computes in 64 bits.
        return [jnp.zeros(variable.aval.shape, variable.aval.dtype) for variable in variables]


def _sections(jaxpr: Jaxpr) -> Iterator[Jaxpr]:
    """They end where few bytes are in use, since those have to be stored."""
    count, last_read = len(jaxpr.eqns), jaxprs.last_reads(jaxpr)
    in_use, starts = jaxprs.bytes_in_use(jaxpr), range(_LENGTH, count - _LENGTH, _LENGTH)
    cuts = [start + int(in_use[start : start + _LENGTH // 2].argmin()) + 1 for start in starts]
    for start, stop in itertools.pairwise([0, *cuts, count]):
        own = jaxpr.eqns[start:stop]
        needed = {x for equation in own for x in equation.outvars if last_read.get(x, 0) >= stop}
        yield jaxprs.part(jaxpr, own, needed)
