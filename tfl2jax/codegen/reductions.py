"""The kernel of a sum, a maximum or a minimum, with whatever computes its terms."""

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from tfl2jax.codegen import expressions, instructions, loops, memory, tiling
from tfl2jax.codegen.assembly import Value, literal, literals, scalar_type
from tfl2jax.codegen.expressions import Expr
from tfl2jax.codegen.loops import Index
from tfl2jax.codegen.schedule import Reduction
from tfl2jax.codegen.tiles import Kernel, Tile, element_type, vectors_of
from tfl2jax.codegen.views import Access, Shape


def emit(
    code: Kernel, value: Expr, destination: Access, reduction: Reduction, reduced: Shape
) -> None:
    nest, shape = _Nest(code, value, reduction.op, reduced), destination.view.shape
    if not reduction.is_in_order and tiling.runs_along_rows(code.target, value, len(shape)):
        extents, tile = tiling.rows(code.target, value, shape), nest.along_rows
    else:
        extents, tile = tiling.elementwise(code.target, value, destination), nest.across_rows
    vectors = vectors_of(extents, code.target.lanes, is_folded=True)
    for origin in loops.shared_origins(code, shape, extents):
        Tile(code, origin, vectors).put(tile(origin, extents), destination)


@dataclass(frozen=True)
class _Nest:
    code: Kernel
    value: Expr
    op: str
    reduced: Shape

    @property
    def _identity(self) -> Value:
        lowest, highest = expressions.bounds_of(self.value.dtype)
        number = {"add": 0, "max": lowest, "min": highest}[self.op]
        return literal(number, scalar_type(self.value.dtype), self.code.target.lanes)

    def _combine(self, a: Value, b: Value) -> Value:
        return instructions.combine(self.code, self.op, a, b)

    def across_rows(self, origin: list[Index], extents: Sequence[int]) -> list[Value]:
        """Each lane has a result of its own."""
        vectors = vectors_of(extents, self.code.target.lanes, is_folded=True)
        totals = [self._identity] * len(vectors)
        for indices in loops.carrying(self.code, self.reduced, totals):
            terms = Tile(self.code, [*origin, *indices], vectors).lanes(self.value)
            totals[:] = map(self._combine, totals, terms)
        return totals

    def along_rows(self, origin: list[Index], extents: Sequence[int]) -> list[Value]:
        """Each result has vectors of its own, whose lanes are combined at the end."""
        code, lanes, rows = self.code, self.code.target.lanes, math.prod(extents)
        outer, length, inner = tiling.as_rows(code.target, self.reduced)
        width = min(max(tiling.ENOUGH_SUMS // rows, 1), 4, length // lanes)
        turns, rest = divmod(length, width * lanes)
        totals = [self._identity] * (rows * width)
        streams = tiling.streams(self.value, len(origin))

        def add_terms(start: list[Index], count: int) -> None:
            vectors = vectors_of((*extents, *[1] * len(outer), count), lanes, is_folded=False)
            if inner > 1:
                vectors = np.dstack([vectors[..., :-1], *divmod(vectors[..., -1], inner)])
            terms = Tile(code, [*origin, *start], vectors).lanes(self.value)
            for source in streams if count == width * lanes else ():
                self._prefetch(source, [*origin, *start], len(origin) - 1, rows, count)
            for n, (term, is_used) in enumerate(zip(terms, vectors[..., 0] >= 0, strict=True)):
                if not is_used.all():
                    term = code.select(literals(tuple(is_used), "i1"), term, self._identity)
                row, place = divmod(n, len(terms) // rows)
                totals[row * width + place] = self._combine(totals[row * width + place], term)

        for indices in loops.carrying(code, outer, totals):
            for (turn,) in loops.carrying(code, [turns], totals):
                add_terms(
                    [*indices, loops.times(code, turn, width * lanes // inner)], width * lanes
                )
            if rest:
                add_terms([*indices, (length - rest) // inner], rest)
        by_row = (totals[start : start + width] for start in range(0, len(totals), width))
        return [self._across_lanes([functools.reduce(self._combine, own) for own in by_row])]

    def _prefetch(self, x: Access, at: list[Index], axis: int, rows: int, count: int) -> None:
        """So many terms of each row of the next tile. The CPU cannot follow so many short runs."""
        base, start = self.code.locate(x, at)
        for row in range(rows, 2 * rows):
            address = self.code.at(base, start + row * x.view.strides[axis], element_type(x))
            memory.prefetch(self.code, address, count * x.buffer.dtype.itemsize)

    def _across_lanes(self, vectors: Sequence[Value]) -> Value:
        """One lane for each. Every round halves the vectors, and the lanes that a row has."""
        code, count, lanes = self.code, len(vectors), np.arange(vectors[0].lanes)
        owned = [(x, np.full(len(lanes), row)) for row, x in enumerate(vectors)]

        def halved(distance: int) -> Iterator[tuple[Value, np.ndarray]]:
            is_second = lanes & distance > 0
            for (a, first), (b, second) in zip(owned[::2], [*owned[1::2], owned[-1]], strict=False):
                halves = memory.interleaved(code, a, b, distance)
                yield self._combine(*halves), np.where(is_second, second, first)

        for power in reversed(range(len(lanes).bit_length() - 1)):
            owned = list(halved(2**power))
        ((result, rows),) = owned
        picks = [rows.tolist().index(row) if row < count else None for row in lanes]
        return code.shuffle(result, None, picks)
