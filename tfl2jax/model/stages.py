"""Runs several steps of a stream stage by stage, so that each weight is read once for them all.

Only what lies on a cycle through the state has to go one step at a time. In a streaming CNN that
is just the delay lines, and the layers between them take all the steps as one batch.
"""

import functools
import graphlib
import itertools
from collections import ChainMap, OrderedDict, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Jaxpr
from scipy import sparse

from tfl2jax.arrays import Array
from tfl2jax.model import jaxprs
from tfl2jax.model.jaxprs import Values
from tfl2jax.model.programs import Trace

_HEAVY_BYTES = 2**17
"""Lighter weights stay in the cache from one step to the next."""


class _Stage(NamedTuple):
    part: Jaxpr
    updates: dict[Any, Any]
    """What each of its variables of the state becomes. Without any, its steps are independent."""


class Stages:
    def __init__(self, trace: Trace):
        self._trace, self._step = trace, trace.jaxpr
        before = self._step.invars[: len(trace.arguments[0])]
        after = self._step.outvars[len(trace.results.results) :]
        self._updates = dict(zip(before, after, strict=False))
        varying, self._varying, fixed = set(self._step.invars), [], []
        for equation in self._step.eqns:
            if varying.isdisjoint(jaxprs.variables(equation.invars)):
                fixed.append(equation)
            else:
                self._varying.append(equation)
                varying.update(equation.outvars)
        self._fixed = jaxprs.part(self._step, fixed)

    @functools.cached_property
    def _stages(self) -> list[_Stage]:
        return list(self._split())

    def _split(self) -> Iterator[_Stage]:
        """The nodes of the graph are the equations, and then the variables of the state."""
        equations, states = self._varying, dict(enumerate(self._updates, len(self._varying)))
        writers = {x: place for place, e in enumerate(equations) for x in e.outvars}
        writers.update(zip(states.values(), states, strict=True))
        reads = [e.invars for e in equations] + [[x] for x in self._updates.values()]
        sources = [[writers[x] for x in jaxprs.variables(own) if x in writers] for own in reads]
        for cycle, groups in itertools.groupby(
            _cycles_in_order(sources), lambda group: group[-1] in states and group
        ):
            places = list(itertools.chain(*groups))
            own = [equations[place] for place in places if place not in states]
            carried = [states[place] for place in cycle or () if place in states]
            yield _Stage(jaxprs.part(self._step, own), {x: self._updates[x] for x in carried})

    def are_worthwhile(self) -> bool:
        """Whether most weights are outside the cycles, and outweigh the copies of the state."""
        step = self._step
        if (weights := jaxprs.bytes_of(step.constvars)) < _HEAVY_BYTES:
            return False
        # Steps past the last are computed too, and a loop might never end on their values.
        if jaxprs.calls_python(step) or {"while", "cond"}.intersection(jaxprs.primitives(step)):
            return False
        batched = {x for part, updates in self._stages if not updates for x in part.invars}
        shared = jaxprs.bytes_of(batched.intersection(step.constvars))
        rest = weights - shared
        return shared >= max(_HEAVY_BYTES, rest, 4 * jaxprs.bytes_of(self._updates))

    def replay(self, constants: Sequence[Array], state: Any, inputs: Any, is_real: Array) -> Any:
        """Inputs and results are stacks of steps. Only the real ones change the state."""
        step, count = self._step, len(self._updates)
        fixed = dict(zip(step.constvars, self._trace.unbundled(constants), strict=True))
        fixed |= jaxprs.run(self._fixed, fixed)
        states = dict(zip(self._updates, jax.tree.leaves(state), strict=True))
        stacks = dict(zip(step.invars[count:], jax.tree.leaves(inputs), strict=True))
        for stage in self._stages:
            read = jaxprs.variables([*stage.part.invars, *stage.updates.values()])
            steps = is_real, OrderedDict((x, stacks[x]) for x in read if x in stacks)
            once = functools.partial(_once, stage, fixed)
            if stage.updates:
                last, new = lax.scan(
                    once, OrderedDict((x, states[x]) for x in stage.updates), steps
                )
                states |= last
            else:
                _, new = jax.vmap(once)(OrderedDict(), steps)
            stacks |= new

        def stacked(atom: Any) -> Array:
            if jaxprs.variables([atom]) and atom in stacks:
                return stacks[atom]
            return lax.broadcast(jaxprs.value_of(atom, fixed), is_real.shape)

        results = self._trace.structured(list(map(stacked, step.outvars)))
        return results._replace(
            state=jax.tree.unflatten(jax.tree.structure(state), states.values())
        )


def _once(stage: _Stage, fixed: Values, state: Values, step: Any) -> tuple[Any, Values]:
    """The state after a step, and all that later stages may read of it."""
    is_real, inputs = step
    values = ChainMap(state, inputs, fixed)
    new = state | jaxprs.run(stage.part, values)
    after = OrderedDict(
        (x, jnp.where(is_real, jaxprs.value_of(update, values.new_child(new)), state[x]))
        for x, update in stage.updates.items()
    )
    return after, new


def _cycles_in_order(sources: Sequence[Sequence[int]]) -> Iterator[list[int]]:
    """A graph's strongly connected components, each after those that it reads."""
    edges = sparse.lil_array((len(sources) + 1,) * 2, dtype=bool)
    for node, own in enumerate(sources):
        edges[node, own] = True
    _, labels = sparse.csgraph.connected_components(edges, connection="strong")
    members, order = defaultdict(list), graphlib.TopologicalSorter[int]()
    for node, own in enumerate(sources):
        members[labels[node]].append(node)
        order.add(labels[node], *np.setdiff1d(labels[own], labels[node]))
    return (members[label] for label in order.static_order())
