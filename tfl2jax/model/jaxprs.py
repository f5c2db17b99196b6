"""Takes traces apart."""

from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Jaxpr, Literal
from numpy.typing import NDArray

from tfl2jax import limits
from tfl2jax.arrays import Array

Values = dict[Any, Array]
"""By variable. JAX sorts the keys of a plain dict, so as a pytree it must be an `OrderedDict`."""


def variables(atoms: Iterable[Any]) -> list[Any]:
    return [atom for atom in atoms if not isinstance(atom, Literal)]


def bound(jaxpr: Jaxpr, constants: Sequence[Array], arguments: Sequence[Array]) -> Values:
    return dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *arguments], strict=True))


def value_of(atom: Any, values: Mapping[Any, Array]) -> Array:
    return atom.val if isinstance(atom, Literal) else values[atom]


def bytes_of(atoms: Iterable[Any]) -> int:
    return sum(limits.size_in_bytes(atom.aval.shape, atom.aval.dtype) for atom in atoms)


def primitives(jaxpr: Jaxpr) -> Iterator[str]:
    """The name of each equation's, those within loops and calls too."""
    for equation in jaxpr.eqns:
        yield equation.primitive.name
        for values in equation.params.values():
            for inner in values if isinstance(values, tuple) else (values,):
                yield from primitives(inner) if hasattr(inner, "eqns") else ()


def calls_python(jaxpr: Jaxpr) -> bool:
    return bool(jaxpr.effects) or any("callback" in name for name in primitives(jaxpr))


def last_reads(jaxpr: Jaxpr) -> dict[Any, int]:
    """The place of the last equation to read each variable. Results are read after them all."""
    places = {x: place for place, e in enumerate(jaxpr.eqns) for x in variables(e.invars)}
    return places | dict.fromkeys(variables(jaxpr.outvars), len(jaxpr.eqns))


def bytes_in_use(jaxpr: Jaxpr) -> NDArray[Any]:
    """After each equation, those of the results so far that are still to be read."""
    changes, last_read = np.zeros(len(jaxpr.eqns) + 1), last_reads(jaxpr)
    for place, equation in enumerate(jaxpr.eqns):
        for x in equation.outvars:
            changes[place] += (size := bytes_of([x]))
            changes[last_read.get(x, place)] -= size
    return changes[:-1].cumsum()


def part(whole: Jaxpr, equations: Sequence[Any], needed: Container[Any] | None = None) -> Jaxpr:
    """Some equations as a function, from all that they read to all, or the needed, results."""
    written = dict.fromkeys(x for equation in equations for x in equation.outvars)
    read = dict.fromkeys(x for e in equations for x in variables(e.invars) if x not in written)
    names = whole.debug_info._replace(arg_names=None, result_paths=None)
    return Jaxpr(
        (),
        list(read),
        [x for x in written if needed is None or x in needed],
        equations,
        debug_info=names,
    )


def run(part: Jaxpr, values: Mapping[Any, Array]) -> Values:
    results = jax.core.eval_jaxpr(part, (), *(values[x] for x in part.invars))
    return dict(zip(part.outvars, results, strict=True))
