"""Runs a network's late layers on more samples at a time than its early ones.

A CNN starts with large pictures, of which few fit the cache. It ends with small ones and heavy
weights, which XLA:CPU packs anew for each tile.
"""

import functools
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import lax

from tfl2jax.arrays import Array
from tfl2jax.model import jaxprs, sections
from tfl2jax.model.jaxprs import Values
from tfl2jax.model.programs import Trace

_LEAST_SAVING = 2**20
"""In bytes of weights."""


def best_cut(trace: Trace, tile: int, room: int) -> int | None:
    """The place from which a larger `tile` saves the most, if that is worthwhile."""
    jaxpr = trace.jaxpr
    savings, last_read = np.zeros(len(jaxpr.eqns) + 1), jaxprs.last_reads(jaxpr)
    for x in filter(last_read.__contains__, jaxpr.constvars):
        savings[last_read[x]] += jaxprs.bytes_of([x])
    for place, equation in enumerate(jaxpr.eqns):
        is_product = equation.primitive in (lax.dot_general_p, lax.conv_general_dilated_p)
        if is_product and tile * (size := jaxprs.bytes_of(equation.outvars)) > room:
            savings[place] -= size / 2
    after_each = savings[:0:-1].cumsum()[::-1] - jaxprs.bytes_in_use(jaxpr)
    return int(after_each.argmax()) + 1 if after_each.max(initial=0) >= _LEAST_SAVING else None


def replay(trace: Trace, cut: int, early_tile: int, constants: Sequence[Array], inputs: Any) -> Any:
    """Inputs and results are stacks of samples."""
    jaxpr = trace.jaxpr
    handed_on = {x for x, place in jaxprs.last_reads(jaxpr).items() if place >= cut}
    early = jaxprs.part(jaxpr, jaxpr.eqns[:cut], handed_on)
    late = jaxprs.part(jaxpr, jaxpr.eqns[cut:], set(jaxprs.variables(jaxpr.outvars)))
    bound = functools.partial(jaxprs.bound, jaxpr, trace.unbundled(constants))

    def begin(sample: list[Array]) -> Any:
        return lax.optimization_barrier(OrderedDict(sections.run(early, bound(sample))))

    def finish(sample: list[Array], middle: Values) -> Any:
        values = bound(sample) | middle
        values |= sections.run(late, values)
        return trace.structured([jaxprs.value_of(atom, values) for atom in jaxpr.outvars])

    samples = jax.tree.leaves(inputs)
    middle = lax.map(begin, samples, batch_size=early_tile if early_tile > 1 else None)
    return jax.vmap(finish)(samples, middle)
