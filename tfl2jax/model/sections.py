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
        run = functools.partial(jax.core.eval_jaxpr, section, (), *operands)
        # XLA writes calls out again, but not a branch whose condition it cannot see.
        always = lax.optimization_barrier(np.True_)
        results = lax.cond(always, run, functools.partial(_zeros, section.outvars))
        values.update(zip(section.outvars, results, strict=True))
    return [jaxprs.value_of(atom, values) for atom in jaxpr.outvars]


def _zeros(variables: Sequence[Any]) -> list[Array]:
    return [jnp.zeros(variable.aval.shape, variable.aval.dtype) for variable in variables]


def _sections(jaxpr: Jaxpr) -> Iterator[Jaxpr]:
    """They end where few bytes are in use, since those have to be stored."""
    count, last_read = len(jaxpr.eqns), jaxprs.last_reads(jaxpr)
    changes = np.zeros(count + 1)
    for place, equation in enumerate(jaxpr.eqns):
        for x in equation.outvars:
            changes[place] += (size := jaxprs.bytes_of([x]))
            changes[last_read.get(x, place)] -= size
    in_use, starts = changes.cumsum(), range(_LENGTH, count - _LENGTH, _LENGTH)
    cuts = [start + int(in_use[start : start + _LENGTH // 2].argmin()) + 1 for start in starts]
    for start, stop in itertools.pairwise([0, *cuts, count]):
        own = jaxpr.eqns[start:stop]
        needed = {x for equation in own for x in equation.outvars if last_read.get(x, 0) >= stop}
        yield jaxprs.part(jaxpr, own, needed)
