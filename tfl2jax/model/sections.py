"""Replays a long trace in sections, since XLA:CPU is slow to order one long run of kernels."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Jaxpr, Literal

from tfl2jax import limits
from tfl2jax.arrays import Array

_MOST_UNDIVIDED = 4096
_LENGTH = 512
"""Both count equations."""


def is_long(jaxpr: Jaxpr) -> bool:
    return len(jaxpr.eqns) > _MOST_UNDIVIDED


def replay(jaxpr: Jaxpr, constants: Sequence[Array], arguments: Sequence[Array]) -> list[Array]:
    if not is_long(jaxpr):
        return jax.core.eval_jaxpr(jaxpr, constants, *arguments)
    values: dict[Any, Array] = dict(
        zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *arguments], strict=True)
    )
    for section in _sections(jaxpr):
        operands = [values[variable] for variable in section.invars]
        run = functools.partial(jax.core.eval_jaxpr, section, (), *operands)
        # XLA writes calls out again, but not a branch whose condition it cannot see.
        always = lax.optimization_barrier(np.True_)
        results = lax.cond(always, run, functools.partial(_zeros, section.outvars))
        values.update(zip(section.outvars, results, strict=True))
    return [x.val if isinstance(x, Literal) else values[x] for x in jaxpr.outvars]


def _zeros(variables: Sequence[Any]) -> list[Array]:
    return [jnp.zeros(variable.aval.shape, variable.aval.dtype) for variable in variables]


def _variables(atoms: Sequence[Any]) -> list[Any]:
    return [atom for atom in atoms if not isinstance(atom, Literal)]


def _sections(jaxpr: Jaxpr) -> Iterator[Jaxpr]:
    """They end where few bytes are in use, since those have to be stored."""
    equations: list[Any] = jaxpr.eqns
    count = len(equations)
    last_read = {x: place for place, e in enumerate(equations) for x in _variables(e.invars)}
    last_read.update(dict.fromkeys(_variables(jaxpr.outvars), count))
    changes = np.zeros(count + 1)
    for place, equation in enumerate(equations):
        for x in equation.outvars:
            size = limits.size_in_bytes(x.aval.shape, x.aval.dtype)
            changes[place] += size
            changes[last_read.get(x, place)] -= size
    in_use, starts = changes.cumsum(), range(_LENGTH, count - _LENGTH, _LENGTH)
    cuts = [start + int(in_use[start : start + _LENGTH // 2].argmin()) + 1 for start in starts]
    for start, stop in itertools.pairwise([0, *cuts, count]):
        own = equations[start:stop]
        written = dict.fromkeys(x for equation in own for x in equation.outvars)
        read = dict.fromkeys(x for e in own for x in _variables(e.invars) if x not in written)
        needed = [x for x in written if last_read.get(x, 0) >= stop]
        names = jaxpr.debug_info._replace(arg_names=None, result_paths=None)
        yield Jaxpr((), list(read), needed, own, debug_info=names)
