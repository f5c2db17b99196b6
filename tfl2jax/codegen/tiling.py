"""Chooses the tile that a kernel keeps in registers, by rough counts of cycles."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tfl2jax.codegen import expressions, matrices
from tfl2jax.codegen.expressions import FLOAT32, WORD_BYTES, Expr, Product
from tfl2jax.codegen.schedule import Step
from tfl2jax.codegen.targets import Target
from tfl2jax.codegen.tiles import GROUP
from tfl2jax.codegen.views import Access, Shape
from tfl2jax.limits import ceil_div

CACHE_BYTES = 2**20
"""About what a core has to itself."""
_LATENCY = 4
"""Of a multiply-add, in cycles. Two of them start in each."""
_MOST_BLOCKS, _MOST_PIXELS = 6, 28
_GATHERED_STRIDE, _FEW_SOURCES = 4, 4
"""Closer values are picked from whole vectors, and squares of more sources would be spilled."""
ENOUGH_SUMS = 2 * _LATENCY
"""With one output, as in a zero point's sums, more pixels would only take longer to compile."""


def _tileable(shape: Shape, views: Sequence[Access]) -> list[int]:
    """The sizes, but 1 for each axis along which one of these moves."""
    return [1 if any(x.view.strides[axis] for x in views) else n for axis, n in enumerate(shape)]


def cycles(target: Target, step: Step) -> float:
    """About how long a step takes, with as much as its weights take to come from memory."""
    terms, product = expressions.in_order(step.value), step.value.product
    shapes = [step.destination.view.shape, *(x.access.view.shape for x in terms if x.access)]
    vectors = max(map(math.prod, shapes)) / target.lanes
    if not product:
        return vectors * len(terms) / 2
    words = math.prod(product.taps.shape) / product.word
    return vectors * (len(terms) + words) / 2 + product.weights.buffer.nbytes / 8


def elementwise(target: Target, value: Expr, destination: Access) -> list[int]:
    """A tile's size along each axis: some channels of some neighbouring pixels."""
    shape, sources, lanes = destination.view.shape, expressions.accesses(value), target.lanes
    sizes = _tileable(shape, [t for x in (*sources, destination) for t in x.shifts])
    if square := _square(sources, sizes, lanes):
        return square
    *_, width, depth = 1, *sizes
    varying = [x.buffer for x in sources if x.buffer.role != "constant"]
    has_window = len(varying) > len(set(varying)) + 1
    room = lanes * (target.registers // 4 if has_window else GROUP)
    unit = GROUP if destination.buffer.dtype.itemsize == 1 else 1

    def cost(tile: tuple[int, int]) -> float:
        columns, span = tile
        vectors = ceil_div(columns * span, lanes)
        # A window's weights and its edge are loaded once for all the columns.
        shared = 0.7 * min(math.lcm(span, lanes) // lanes, vectors) if has_window else 0
        pieces = 0.1 * columns if span < depth else 0
        each = 0.8 * vectors + 0.2 * unit * ceil_div(vectors, unit) + shared + pieces + 0.5
        return ceil_div(width, columns) * ceil_div(depth, span) * each

    spans = [*range(lanes, min(depth, room + 1), lanes), *[depth] * (depth <= room)]
    tiles = ((n, span) for span in spans for n in range(1, min(width, room // span) + 1))
    return [*[1] * len(shape), *min(tiles, key=cost)][-len(shape) :]


def _square(sources: Sequence[Access], sizes: Sequence[int], lanes: int) -> list[int] | None:
    """A tile that is turned in registers, for a transposition that would otherwise gather."""
    *others, last = range(len(sizes))
    apart = (x.view.strides for x in sources if x.view.strides[last] > _GATHERED_STRIDE)
    axes = [axis for strides in apart for axis in others if strides[axis] == 1]
    if not axes or min(sizes[axes[0]], sizes[last]) < lanes or len(sources) > _FEW_SOURCES:
        return None
    return [lanes if axis in (axes[0], last) else 1 for axis in range(len(sizes))]


def as_rows(target: Target, reduced: Shape) -> tuple[Shape, int, int]:
    """The axes around a row, its length, and the size of a short last axis that joins it, or 1."""
    if len(reduced) > 1 and reduced[-1] < target.lanes and target.lanes % reduced[-1] == 0:
        return reduced[:-2], reduced[-2] * reduced[-1], reduced[-1]
    return reduced[:-1], reduced[-1], 1


def runs_along_rows(target: Target, value: Expr, kept: int) -> bool:
    """Whether a reduction's terms lie closer along its last axis than from result to result."""
    sources = expressions.accesses(value)
    is_regular = not any(any(table.view.strides[kept:]) for x in sources for table in x.shifts)

    def scattered(axis: int) -> int:
        return sum(x.view.strides[axis] not in (0, 1) for x in sources)

    shape = sources[0].view.shape
    is_better = scattered(-1) < scattered(kept - 1) or (not scattered(-1) and shape[kept - 1] == 1)
    return is_regular and as_rows(target, shape[kept:])[1] >= target.lanes and is_better


def streams(value: Expr, kept: int) -> list[Access]:
    """The rows of such a reduction that come from outside, and so probably from memory."""
    outside = (x for x in expressions.accesses(value) if x.buffer.role == "input")
    return [x for x in outside if x.view.strides[kept - 1] and x.view.strides[-1] == 1]


def rows(target: Target, value: Expr, shape: Shape) -> list[int]:
    """The tile of such a reduction: some neighbouring results."""
    tables = [table for x in expressions.accesses(value) for table in x.shifts]
    *others, last = _tileable(shape, tables)
    is_light = len(expressions.in_order(value)) <= 10
    _, length, _ = as_rows(target, expressions.accesses(value)[0].view.shape[len(shape) :])
    is_short = length < 32 * target.lanes
    return [
        *[1] * len(others),
        min(last, target.lanes, ENOUGH_SUMS if is_light and is_short else 2),
    ]


class ProductTiling(NamedTuple):
    extents: Shape
    """Along each axis of the positions."""
    blocks: int
    """Vectors of outputs."""
    words: int
    """How many words of terms one turn of the innermost loop takes."""
    rows: int = 0
    """How many pixels a register of the matrix unit holds, if that is used."""
    keeps_weights: bool = False
    """Whether the weights of a tile stay in cache while all pixels pass, or the other way round."""
    prefetches: bool = False
    """Whether each weight is only used once, so that the next tile's should be on their way."""


def product(target: Target, value: Expr, product: Product) -> ProductTiling:
    *positions, outputs = product.shape
    tables = [table for x in expressions.accesses(value) for table in x.shifts]
    sizes = _tileable(tuple(positions), [product.weights, *tables])
    all_blocks = ceil_div(outputs, target.lanes)
    words = math.prod(product.taps.shape[:-1]) * product.words_in_a_run

    def cycles(tile: ProductTiling, blocks: int) -> float:
        pixels = math.prod(tile.extents)
        epilogue = 3 * GROUP * ceil_div(pixels * blocks, GROUP)
        if tile.rows:
            groups = pixels // tile.rows
            step = max(16 * groups * blocks, 1.5 * (pixels + blocks * tile.words), 52)
            return words / tile.words * step + 1.5 * pixels * blocks + 150 + epilogue
        # Weights come from the second level of cache, which is slower.
        step = max(
            (pixels + _unpacking(product)) * blocks / 2, pixels / 1.7 + blocks * 1.2, _LATENCY + 1
        )
        return words * (step + 0.1 * (pixels + blocks)) + 20 + epilogue

    def cost(tile: ProductTiling) -> float:
        whole, rest = divmod(all_blocks, tile.blocks)
        count = math.prod(map(ceil_div, positions, tile.extents))
        total = whole * cycles(tile, tile.blocks) + (1.05 * cycles(tile, rest) if rest else 0)
        return count * total

    tiles = list(_vector_tiles(target, product, sizes, all_blocks))
    if target.has_matrix_unit and product.word == WORD_BYTES and not product.sums_runs_apart:
        tiles += _matrix_tiles(product, sizes, all_blocks)
    best, size = min(tiles, key=cost), WORD_BYTES * words * outputs
    prefetches = size > CACHE_BYTES // 16 and best.extents == tuple(positions)
    return best._replace(keeps_weights=size > CACHE_BYTES // 4, prefetches=prefetches)


def _unpacking(product: Product) -> int:
    """How many instructions make floats of a vector of weights."""
    is_real = product.x.buffer.dtype.kind == "f" and product.weights.buffer.dtype != FLOAT32
    return is_real * (2 + bool(product.bits) + bool(product.zero_points))


def _vector_tiles(
    target: Target, product: Product, sizes: Sequence[int], all_blocks: int
) -> Iterator[ProductTiling]:
    """Part of a row, or a few whole rows."""
    spare = target.registers - 1 - (product.word > 1 and not target.dot_pairs) - bool(product.bits)
    run, (height, width) = product.words_in_a_run, _last_two(sizes)
    for blocks in range(min(all_blocks, _MOST_BLOCKS), 0, -1):
        most = min(
            spare // blocks - 1 - product.has_zero_point_word,
            _MOST_PIXELS if product.shape[-1] > 1 else ENOUGH_SUMS,
        )
        rectangles = [(1, columns) for columns in range(1, min(width, most) + 1)]
        rectangles += [(rows, width) for rows in range(2, min(height, most // width) + 1)]
        for rows, columns in rectangles:
            # A loop of few instructions, or of few turns, is slow.
            is_short = rows * columns * blocks < 16 or run <= 4
            words = run if product.takes_whole_runs else _largest_divisor(run, 4 if is_short else 1)
            yield ProductTiling(_extents(sizes, rows, columns), blocks, words)


def _matrix_tiles(
    product: Product, sizes: Sequence[int], all_blocks: int
) -> Iterator[ProductTiling]:
    """A register takes part of a row, whose pixels lie at equal distances."""
    height, width = _last_two(sizes)
    words = _largest_divisor(product.words_in_a_run, matrices.MOST_ROWS)
    for pixels in range(2, min(width, matrices.MOST_ROWS) + 1):
        for rows, columns in ((1, pixels), (1, matrices.SIDE * pixels), (matrices.SIDE, pixels)):
            if rows <= height and columns <= width:
                blocks = min(all_blocks, matrices.SIDE)
                yield ProductTiling(_extents(sizes, rows, columns), blocks, words, pixels)


def _last_two(sizes: Sequence[int]) -> list[int]:
    """Of those that are more than 1."""
    return [1, 1, *(size for size in sizes if size > 1)][-2:]


def _extents(sizes: Sequence[int], rows: int, columns: int) -> Shape:
    long_axes = [axis for axis, size in enumerate(sizes) if size > 1]
    chosen = dict(zip(reversed(long_axes), (columns, rows), strict=False))
    return tuple(chosen.get(axis, 1) for axis in range(len(sizes)))


def _largest_divisor(count: int, most: int) -> int:
    return max(n for n in range(1, most + 1) if count % n == 0)
