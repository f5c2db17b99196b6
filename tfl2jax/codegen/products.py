"""The kernel of a convolution or a matrix product, with its epilogue.

The sums of a tile stay in vector registers, or in those of a matrix unit, until they are complete.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from tfl2jax.codegen import expressions, loops, matrices, memory, tiling
from tfl2jax.codegen.assembly import Value
from tfl2jax.codegen.expressions import Expr, Product
from tfl2jax.codegen.loops import Index
from tfl2jax.codegen.terms import Terms
from tfl2jax.codegen.tiles import GROUP, Kernel, Tile, element_type, vectors_of
from tfl2jax.codegen.tiling import ProductTiling
from tfl2jax.codegen.views import Access, Shape, View
from tfl2jax.limits import ceil_div


def emit(code: Kernel, value: Expr, destination: Access, product: Product) -> None:
    plan = tiling.product(code.target, value, product)
    nest = _Nest(code, value, destination, product, plan)
    if not plan.rows:
        for origin, extents in nest.tiles():
            nest.in_vectors(origin, extents)
        return
    with matrices.configured(code, plan.rows, plan.words) as unit:
        for origin, extents in nest.tiles():
            nest.in_matrices(unit, origin, extents)


class _Turn(NamedTuple):
    """Points at the next terms of a tile's first pixel, and at what each block has for them."""

    x: Value
    weights: list[Value]
    scales: list[Value]
    zero_points: list[Value]


@dataclass(frozen=True)
class _Nest:
    code: Kernel
    value: Expr
    destination: Access
    product: Product
    plan: ProductTiling

    def tiles(self) -> Iterator[tuple[list[Index], Shape]]:
        """The origin and the extents of each, along the positions and the outputs."""
        # The loop over the outputs lies outside those whose positions should share its weights.
        shape, extents = self.product.shape[:-1], self.plan.extents
        code, span = self.code, self.plan.blocks * self.code.target.lanes
        outer = self.product.grouping_axes if self.plan.keeps_weights else len(shape)
        counts = loops.counts_of(shape, extents)
        shared = loops.best_to_share(
            [*counts[:outer], self.product.shape[-1] // span, *counts[outer:]]
        )
        for group in loops.origins(code, shape[:outer], extents[:outer], shared):
            for start, size in self._outputs(span, are_shared=shared == outer):
                for at in loops.origins(code, shape[outer:], extents[outer:], shared - outer - 1):
                    yield [*group, *at, start], (*extents, size)

    def _outputs(self, span: int, *, are_shared: bool) -> Iterator[tuple[Index, int]]:
        """Weights are packed in whole blocks, so the last outputs get a tile of their own."""
        (whole, rest), axis = divmod(self.product.shape[-1], span), 0 if are_shared else -1
        if whole:
            for (start,) in loops.origins(self.code, [whole * span], [span], axis):
                yield start, span
        if rest:
            for _ in loops.origins(self.code, [1], [1], axis):
                yield whole * span, rest

    def _steps(self, origin: list[Index], blocks: int, carried: list[Value]) -> Iterator[_Turn]:
        """Loops over the terms."""
        code, product, words = self.code, self.product, self.plan.words
        counts = [*product.taps.shape[:-1], product.words_in_a_run // words]
        weights = (words - product.has_zero_point_word) * product.word * (product.bits or 8) // 8
        weights //= product.weights.buffer.dtype.itemsize if product.bits else 1
        x_strides = [*product.taps.strides[:-1], words * product.word]
        starts = {x: code.at(*code.locate(x, origin), element_type(x)) for x in product.accesses}

        def in_blocks(packed: Access, each: int, indices: list[Index]) -> list[Value]:
            scalar, turn = element_type(packed), each * code.target.lanes
            strides = [stride * turn for stride in View.dense(counts).strides]
            first = loops.advanced(code, starts[packed], strides, indices, scalar)
            block, size = math.prod(counts) * turn, packed.buffer.dtype.itemsize
            for n in range(blocks, 2 * blocks) if self.plan.prefetches else ():
                memory.prefetch(code, code.at(first, n * block, scalar), turn * size)
            return [code.at(first, n * block, scalar) for n in range(blocks)]

        zero_points = [
            code.at(starts[product.zero_points], n * code.target.lanes, "float")
            for n in range(blocks)
            if product.zero_points
        ]
        for indices in loops.carrying(code, counts, carried):
            x = loops.advanced(code, starts[product.x], x_strides, indices, element_type(product.x))
            scales = in_blocks(product.scales, 1, indices) if product.scales else []
            yield _Turn(x, in_blocks(product.weights, weights, indices), scales, zero_points)

    def _pixels(self) -> list[int]:
        """How far the terms of each pixel of a tile lie from those of its first."""
        view = self.product.x.view._replace(offset=0)
        return list(map(view.at, itertools.product(*map(range, self.plan.extents))))

    def in_vectors(self, origin: list[Index], extents: Shape) -> None:
        code = self.code
        vectors = vectors_of(extents, code.target.lanes, is_folded=False)
        accumulated, bias = _accumulated(self.value)
        sums = list(Tile(code, origin, vectors).lanes(bias))
        for turn in self._steps(origin, len(sums) // math.prod(extents[:-1]), sums):
            pixels = [code.at(turn.x, at, element_type(self.product.x)) for at in self._pixels()]
            terms = Terms(code, self.product, pixels, turn.weights, turn.zero_points)
            if self.product.sums_runs_apart:
                terms.add_run(turn.scales, sums)
            else:
                terms.add_words(self.plan.words, sums)
        for at in range(0, len(sums), GROUP):
            epilogue = Tile(code, origin, vectors[at : at + GROUP])
            epilogue.values[accumulated] = sums[at : at + GROUP]
            epilogue.store(self.value, self.destination)
            code.forget()

    def in_matrices(self, unit: matrices.Unit, origin: list[Index], extents: Shape) -> None:
        code, lanes, pixels = self.code, self.code.target.lanes, self._pixels()
        firsts, blocks = pixels[:: self.plan.rows], ceil_div(extents[-1], lanes)
        unit.clear(len(firsts), blocks)
        for x, weights, *_ in self._steps(origin, blocks, []):
            unit.multiply([code.at(x, first) for first in firsts], pixels[1], weights)
        sums = unit.spill(len(firsts), blocks)

        *positions, span = extents
        columns = min(GROUP // blocks, self.plan.rows)
        last = max(axis for axis, size in enumerate(positions) if size > 1)
        part = [columns if axis == last else 1 for axis in range(len(positions))]
        vectors = vectors_of((*part, span), lanes, is_folded=False)
        strides = View.dense((*positions, blocks * lanes)).strides[:-1]
        for at in loops.origins(code, positions, part):
            first = loops.advanced(code, sums, strides, at, "i32")
            start = [loops.plus(code, *pair) for pair in zip(origin, [*at, 0], strict=True)]
            epilogue = Tile(code, start, vectors)
            epilogue.values[_sums_in(self.value)] = [
                code.load(code.at(first, n * lanes, "i32"), "i32", lanes)
                for n in range(len(vectors))
            ]
            epilogue.store(self.value, self.destination)


def _sums_in(value: Expr) -> Expr:
    return next(x for x in expressions.in_order(value) if x.op == "sums")


def _accumulated(value: Expr) -> tuple[Expr, Expr]:
    """The expression that the registers end up with, and what they start from: the bias."""
    sums = _sums_in(value)
    match [x for x in expressions.in_order(value) if sums in x.operands]:
        case [reader] if reader.op == "add" and reader.operands[1].is_constant:
            return reader, reader.operands[1]
    return sums, expressions.scalar(0, sums.dtype)
