"""The loop nests of the three kinds of kernel: elementwise, reduction and product.

The last tile along an axis overlaps its neighbour, so there is no code for remainders.
"""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from tfl2jax.codegen import expressions, instructions, tiling
from tfl2jax.codegen.assembly import Value, literal, scalar_type
from tfl2jax.codegen.expressions import Expr, Product
from tfl2jax.codegen.operands import Operands
from tfl2jax.codegen.schedule import Reduction, Step
from tfl2jax.codegen.targets import Target
from tfl2jax.codegen.tiles import GROUP, Index, Kernel, Tile, element_type, vectors_of
from tfl2jax.codegen.views import Access, Buffer, Shape, View, reshaping


def kernel(
    step: Step, operands: Operands, target: Target, samples: int, strides: Mapping[Buffer, int]
) -> Kernel:
    """For so many samples, which lie these strides apart. Other buffers serve them all."""

    def batched(access: Access) -> Access:
        buffer, (shape, own, offset), shifts = access
        view = View.of((samples, *shape), (strides.get(buffer, 0), *own), offset)
        return Access(buffer, view, tuple(map(batched, shifts)))

    product, code = step.value.product, Kernel(operands, target)
    destination = batched(step.destination)
    views = [destination.view, *(batched(source).view for source in step.sources)]
    rank = len(destination.view.shape)
    shape = (
        _merged(views, 0, rank - 1) + views[0].shape[-1:] if product else _merged(views, 0, rank)
    )
    reduced = _merged(views[1:], rank, None) if step.reduction else ()

    def prepared(access: Access) -> Access:
        return batched(access).moved(reshaping(shape + reduced))

    value, destination = (
        expressions.with_accesses(step.value, prepared),
        destination.moved(reshaping(shape)),
    )
    if product:
        _product(
            code,
            value,
            destination,
            replace(product, x=prepared(product.x), weights=prepared(product.weights)),
        )
    elif step.reduction:
        _reduction(code, value, destination, step.reduction, reduced)
    else:
        _elementwise(code, value, destination)
    return code


def _merged(views: Sequence[View], start: int, stop: int | None) -> Shape:
    """Some axes, with neighbours joined wherever all the views allow it."""
    sizes: list[int] = []
    before: list[int] = []
    for axis in range(len(views[0].shape))[start:stop]:
        if (size := views[0].shape[axis]) > 1:
            strides = [view.strides[axis] for view in views]
            joins = before == [size * stride for stride in strides]
            sizes.append(size * sizes.pop() if joins else size)
            before = strides
    return tuple(sizes) or (1,)


def _origins(code: Kernel, shape: Shape, extents: Sequence[int]) -> Iterator[list[Index]]:
    """Yields once, inside the loops."""
    if not shape:
        yield []
        return
    size, extent = shape[0], extents[0]
    with code.loop(-(-size // extent)) as index:
        start = index if isinstance(index, int) else code.binary("mul nuw nsw", index, extent)
        if size % extent and isinstance(start, Value):
            start = code.intrinsic("umin", start, literal(size - extent))
        for inner in _origins(code, shape[1:], extents[1:]):
            yield [start, *inner]


def _elementwise(code: Kernel, value: Expr, destination: Access) -> None:
    extents = tiling.elementwise(code.target, value, destination)
    vectors = vectors_of(extents, code.target.lanes, is_folded=True)
    for origin in _origins(code, destination.view.shape, extents):
        Tile(code, origin, vectors).store(value, destination)


def _reduction(
    code: Kernel, value: Expr, destination: Access, reduction: Reduction, reduced: Shape
) -> None:
    lanes, extents = code.target.lanes, tiling.elementwise(code.target, value, destination)
    vectors = vectors_of(extents, lanes, is_folded=True)
    lowest, highest = expressions.bounds_of(value.dtype)
    identity = {"add": 0, "max": lowest, "min": highest}[reduction.op]
    for origin in _origins(code, destination.view.shape, extents):
        totals = [literal(identity, scalar_type(value.dtype), lanes)] * len(vectors)
        for indices in _carrying(code, reduced, totals):
            terms = Tile(code, [*origin, *indices], vectors).lanes(value)
            totals[:] = (
                instructions.combine(code, reduction.op, *pair)
                for pair in zip(totals, terms, strict=True)
            )
        Tile(code, origin, vectors).put(totals, destination)


def _carrying(code: Kernel, counts: Sequence[int], carried: list[Value]) -> Iterator[list[Index]]:
    """Yields once, inside loops that hand some values on."""
    if not counts:
        yield []
        return
    with code.loop(counts[0], carried) as index:
        for inner in _carrying(code, counts[1:], carried):
            yield [index, *inner]


def _product(code: Kernel, value: Expr, destination: Access, product: Product) -> None:
    *positions, outputs = product.shape
    plan, lanes = tiling.product(code.target, value, destination, product), code.target.lanes

    def pixels() -> Iterator[list[Index]]:
        return _origins(code, tuple(positions), plan.extents)

    def channels() -> Iterator[tuple[Index, int]]:
        """Weights are packed in whole blocks, so the last channels get a tile of their own."""
        span = plan.blocks * lanes
        whole, rest = divmod(outputs, span)
        if whole:
            yield from ((start, span) for (start,) in _origins(code, (whole * span,), [span]))
        if rest:
            yield whole * span, rest

    if plan.keeps_weights:
        tiles = ((origin, part) for part in channels() for origin in pixels())
    else:
        tiles = ((origin, part) for origin in pixels() for part in channels())
    for origin, (start, span) in tiles:
        _product_tile(code, value, destination, product, [*origin, start], (*plan.extents, span))


def _accumulated(value: Expr) -> tuple[Expr, Expr]:
    """The expression that the registers end up with, and what they start from: the bias."""
    nodes = expressions.in_order(value)
    sums = next(x for x in nodes if x.op == "sums")
    match [x for x in nodes if sums in x.operands]:
        case [reader] if reader.op == "add" and reader.operands[1].is_constant:
            return reader, reader.operands[1]
    return sums, expressions.scalar(0, sums.dtype)


def _product_tile(
    code: Kernel,
    value: Expr,
    destination: Access,
    product: Product,
    origin: list[Index],
    extents: Shape,
) -> None:
    vectors = vectors_of(extents, code.target.lanes, is_folded=False)
    accumulated, bias = _accumulated(value)
    sums = list(Tile(code, origin, vectors).lanes(bias))
    _accumulate(code, product, origin, extents, sums)
    for at in range(0, len(sums), GROUP):
        epilogue = Tile(code, origin, vectors[at : at + GROUP])
        epilogue.values[accumulated] = sums[at : at + GROUP]
        epilogue.store(value, destination)
        code.forget()


def _accumulate(
    code: Kernel, product: Product, origin: list[Index], extents: Shape, sums: list[Value]
) -> None:
    """Each step broadcasts one word of each pixel's terms, and multiplies it by each block's."""
    target, lanes = code.target, code.target.lanes
    scalar, word = element_type(product.x), product.word
    lane_scalar, blocks = sums[0].scalar, -(-extents[-1] // lanes)
    pixels = [
        product.x.view.at(at) - product.x.view.offset
        for at in itertools.product(*map(range, extents[:-1]))
    ]
    run = product.words_in_a_run
    unrolled = tiling.unrolled(run, len(sums))
    counts = [*product.taps.shape[:-1], run // unrolled]
    x_strides = [*product.taps.strides[:-1], unrolled * word]
    w_strides = [stride * unrolled * word * lanes for stride in View.dense(counts).strides]
    x_start, w_start = (
        code.at(*code.locate(side, origin), scalar) for side in (product.x, product.weights)
    )
    block_stride = math.prod(counts) * unrolled * word * lanes
    for indices in _carrying(code, counts, sums):
        x, w = (
            _advanced(code, *side, indices, scalar)
            for side in ((x_start, x_strides), (w_start, w_strides))
        )
        for step in range(unrolled):
            rows = [
                code.at(w, n * block_stride + step * word * lanes, scalar) for n in range(blocks)
            ]
            weights = [code.load(row, lane_scalar, lanes) for row in rows]
            for place, pixel in enumerate(pixels):
                terms = code.splat(
                    code.load(code.at(x, pixel + step * word, scalar), lane_scalar), lanes
                )
                for n, block in enumerate(weights, place * blocks):
                    sums[n] = instructions.multiply_add(code, target, word, sums[n], terms, block)
            code.barrier()


def _advanced(
    code: Kernel, start: Value, strides: Sequence[int], indices: Sequence[Index], scalar: str
) -> Value:
    for index, stride in zip(indices, strides, strict=True):
        if isinstance(index, Value):
            start = code.at(start, code.binary("mul nsw", index, stride), scalar)
    return start
