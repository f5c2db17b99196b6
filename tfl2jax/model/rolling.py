"""Turns the repeated blocks of a long trace into a loop, so that each kind compiles once.

Quantized blocks are alike but for their weights and scales, which the loop reads from tables.
"""

import bisect
import functools
import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax
from jax.extend.core import Jaxpr, Literal, Var

from tfl2jax.arrays import Array
from tfl2jax.model import jaxprs, sections
from tfl2jax.model.jaxprs import Values

_SHORTEST, _LONGEST = 32, 1024
"""Of a block. Both count equations."""
_MOST_CARRIED = 8
_HEAVY_BYTES = 2**18
"""The loop copies a block's weights out of their table, which heavier ones cannot afford."""


class _Block(NamedTuple):
    equations: Sequence[Any]
    before: tuple[Any, ...]
    after: tuple[Any, ...]
    """The variables that it takes over, and those that it hands on."""


def rolled(closed: Any) -> Any:
    """Takes and returns what `jax.make_jaxpr` does."""
    jaxpr = closed.jaxpr
    if not sections.is_long(jaxpr) or jaxpr.effects:
        return closed

    def replay(*arguments: Array) -> list[Array]:
        values, done = jaxprs.bound(jaxpr, closed.consts, arguments), 0
        for start, stop, blocks in loops:
            values |= jaxprs.run(jaxprs.part(jaxpr, jaxpr.eqns[done:start]), values)
            values |= _as_loop(jaxpr, blocks, values)
            done = stop
        values |= jaxprs.run(jaxprs.part(jaxpr, jaxpr.eqns[done:]), values)
        return [jaxprs.value_of(atom, values) for atom in jaxpr.outvars]

    if not (loops := list(_loops(jaxpr))):
        return closed
    with jax.enable_x64(True):  # A table of scales may be in float64.
        return jax.make_jaxpr(replay)(*closed.in_avals)


def _loops(jaxpr: Jaxpr) -> Iterator[tuple[int, int, list[tuple[Hashable, _Block]]]]:
    """Each stretch of equations that is worth a loop, with its blocks and their kinds."""
    seams, constants, done = _seams(jaxpr), set(jaxpr.constvars), 0
    alike = defaultdict(list)
    for place, (carried, _) in seams.items():
        alike[tuple(x.aval for x in carried)].append(place)
    for start, (carried, escaped) in seams.items():
        places, cuts = alike[tuple(x.aval for x in carried)], [start]
        while start >= done and (at := bisect.bisect_left(places, cuts[-1] + _SHORTEST)) < len(
            places
        ):
            if places[at] - cuts[-1] > _LONGEST or seams[places[at]].escaped != escaped:
                break
            cuts.append(places[at])
        blocks = [
            _Block(jaxpr.eqns[first:stop], seams[first].carried, seams[stop].carried)
            for first, stop in itertools.pairwise(cuts)
        ]
        if len(blocks) < 8:
            continue
        done, kinds = cuts[-1], [_kind(block, constants) for block in blocks]
        read = constants.intersection(jaxprs.part(jaxpr, jaxpr.eqns[start:done]).invars)
        if 4 * len(set(kinds)) <= len(blocks) and jaxprs.bytes_of(read) <= _HEAVY_BYTES * len(
            blocks
        ):
            yield start, done, list(zip(kinds, blocks, strict=True))


class _Seam(NamedTuple):
    carried: tuple[Any, ...]
    """The results so far that are read soon after."""
    escaped: int
    """How many are read only much later, or returned. A loop cannot compute those."""


def _seams(jaxpr: Jaxpr) -> dict[int, _Seam]:
    """The places between two of the file's ops that few values cross."""
    last_read, equations = jaxprs.last_reads(jaxpr), jaxpr.eqns
    seams, live, escaped = {}, dict[Any, None](), 0
    for place, (equation, following) in enumerate(itertools.pairwise(equations)):
        for x in jaxprs.variables(equation.invars):
            if last_read[x] == place:
                live.pop(x, None)
        for x in filter(last_read.__contains__, equation.outvars):
            if last_read[x] < min(place + _LONGEST, len(equations)):
                live[x] = None
            else:
                escaped += 1
        ends_op = equation.source_info.name_stack != following.source_info.name_stack
        if ends_op and len(live) <= _MOST_CARRIED:
            seams[place + 1] = _Seam(tuple(live), escaped)
    return seams


def _kind(block: _Block, constants: set[Any]) -> Hashable:
    """Equal for blocks that differ only in the values of their constants."""
    own = [*block.before, *(x for equation in block.equations for x in equation.outvars)]
    numbers = dict(zip(own, itertools.count()))

    def name(atom: Any) -> Hashable:
        return (
            atom.aval if isinstance(atom, Literal) or atom in constants else numbers.get(atom, atom)
        )

    steps = ((e.primitive, *e.params.items(), *map(name, e.invars)) for e in block.equations)
    return *steps, *map(name, block.after)


def _as_loop(whole: Jaxpr, blocks: Sequence[tuple[Hashable, _Block]], values: Values) -> Values:
    members: dict[Hashable, list[_Block]] = defaultdict(list)
    rows = []
    for kind, block in blocks:
        rows.append(len(members[kind]))
        members[kind].append(block)
    numbers = dict(zip(members, itertools.count()))
    branches = [_branch(whole, alike, values) for alike in members.values()]

    def step(carried: list[Array], turn: tuple[Array, Array]) -> tuple[list[Array], None]:
        return lax.switch(turn[0], branches, turn[1], carried), None

    turns = np.int32([numbers[kind] for kind, _ in blocks]), np.int32(rows)
    carried, _ = lax.scan(step, [values[x] for x in blocks[0][1].before], turns)
    return dict(zip(blocks[-1][1].after, carried, strict=True))


def _branch(whole: Jaxpr, alike: Sequence[_Block], values: Values) -> Any:
    """A function that computes any one of some blocks of a kind."""
    first, equations = alike[0], []
    tables: Values = {}
    own = {*first.before, *(x for equation in first.equations for x in equation.outvars)}
    for twins in zip(*(block.equations for block in alike), strict=True):
        operands = list(twins[0].invars)
        for place, atoms in enumerate(zip(*(twin.invars for twin in twins), strict=True)):
            if not isinstance(atoms[0], Literal) and (
                atoms[0] in own or all(x is atoms[0] for x in atoms)
            ):
                continue
            table = np.array([jaxprs.value_of(atom, values) for atom in atoms], atoms[0].aval.dtype)
            if table.tobytes() != table[:1].tobytes() * len(table):
                operands[place] = Var(atoms[0].aval)
                tables[operands[place]] = table
        equations.append(twins[0].replace(invars=operands))
    return functools.partial(_run_block, jaxprs.part(whole, equations), first, tables, values)


def _run_block(
    part: Jaxpr, block: _Block, tables: Values, outer: Values, row: Array, carried: list[Array]
) -> list[Array]:
    values = {
        x: lax.dynamic_index_in_dim(table, row, keepdims=False) for x, table in tables.items()
    }
    values.update(zip(block.before, carried, strict=True))
    values |= jaxprs.run(part, outer | values)
    return [values[x] for x in block.after]
