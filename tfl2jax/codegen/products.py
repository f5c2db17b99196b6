"""The kernel of a convolution or a matrix product, with its epilogue.

The sums of a tile stay in vector registers, or in those of a matrix unit, until they are complete.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from tfl2jax.codegen import expressions, instructions, loops, matrices, tiling
from tfl2jax.codegen.assembly import Value
from tfl2jax.codegen.expressions import Expr, Product
from tfl2jax.codegen.loops import Index
from tfl2jax.codegen.tiles import GROUP, Kernel, Tile, element_type, vectors_of
from tfl2jax.codegen.tiling import ProductTiling
from tfl2jax.codegen.views import Access, Shape, View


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

    def _steps(
        self, origin: list[Index], blocks: int, carried: list[Value]
    ) -> Iterator[tuple[Value, list[Value]]]:
        """Loops over the terms. Points at the next words of the first pixel, and of each block."""
        code, product, words = self.code, self.product, self.plan.words
        scalar, terms = element_type(product.x), words * product.word
        counts = [*product.taps.shape[:-1], product.words_in_a_run // words]
        x_strides = [*product.taps.strides[:-1], terms]
        w_strides = [stride * terms * code.target.lanes for stride in View.dense(counts).strides]
        block_stride = math.prod(counts) * terms * code.target.lanes
        x_start = code.at(*code.locate(product.x, origin), scalar)
        w_start = code.at(*code.locate(product.weights, origin), scalar)
        for indices in loops.carrying(code, counts, carried):
            x = loops.advanced(code, x_start, x_strides, indices, scalar)
            w = loops.advanced(code, w_start, w_strides, indices, scalar)
            yield x, [code.at(w, block * block_stride, scalar) for block in range(blocks)]

    def _pixels(self) -> list[int]:
        """How far the terms of each pixel of a tile lie from those of its first."""
        view = self.product.x.view._replace(offset=0)
        return list(map(view.at, itertools.product(*map(range, self.plan.extents))))

    def in_vectors(self, origin: list[Index], extents: Shape) -> None:
        code = self.code
        vectors = vectors_of(extents, code.target.lanes, is_folded=False)
        accumulated, bias = _accumulated(self.value)
        sums = list(Tile(code, origin, vectors).lanes(bias))
        for x, blocks in self._steps(origin, len(sums) // math.prod(extents[:-1]), sums):
            for word in range(self.plan.words):
                self._multiply_word(x, blocks, word, sums)
        for at in range(0, len(sums), GROUP):
            epilogue = Tile(code, origin, vectors[at : at + GROUP])
            epilogue.values[accumulated] = sums[at : at + GROUP]
            epilogue.store(self.value, self.destination)
            code.forget()

    def _multiply_word(self, x: Value, blocks: list[Value], word: int, sums: list[Value]) -> None:
        """Broadcasts one word of each pixel's terms, and multiplies it by each block's."""
        code, lanes, size = self.code, self.code.target.lanes, self.product.word
        scalar, lane = element_type(self.product.x), sums[0].scalar
        weights = [code.load(code.at(w, word * size * lanes, scalar), lane, lanes) for w in blocks]
        for place, pixel in enumerate(self._pixels()):
            terms = code.splat(code.load(code.at(x, pixel + word * size, scalar), lane), lanes)
            for n, block in enumerate(weights, place * len(blocks)):
                sums[n] = instructions.multiply_add(code, code.target, size, sums[n], terms, block)
        code.barrier()

    def in_matrices(self, unit: matrices.Unit, origin: list[Index], extents: Shape) -> None:
        code, lanes, pixels = self.code, self.code.target.lanes, self._pixels()
        firsts, blocks = pixels[:: self.plan.rows], -(-extents[-1] // lanes)
        unit.clear(len(firsts), blocks)
        for x, weights in self._steps(origin, blocks, []):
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
