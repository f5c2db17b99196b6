"""Chooses the tile that a kernel keeps in registers, by rough counts of cycles."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tfl2jax.codegen import expressions
from tfl2jax.codegen.expressions import Expr, Product
from tfl2jax.codegen.targets import Target
from tfl2jax.codegen.tiles import GROUP
from tfl2jax.codegen.views import Access, Shape

CACHE_BYTES = 2**20
"""About what a core has to itself."""
_LATENCY = 4
"""Of a multiply-add, in cycles. Two of them start in each."""
_MOST_BLOCKS = 8


def _ceil(count: int, unit: int) -> int:
    return -(-count // unit)


def _tileable(shape: Shape, views: Sequence[Access]) -> list[int]:
    """The sizes, but 1 for each axis along which one of these moves."""
    return [1 if any(x.view.strides[axis] for x in views) else n for axis, n in enumerate(shape)]


def elementwise(target: Target, value: Expr, destination: Access) -> list[int]:
    """A tile's size along each axis: some channels of some neighbouring pixels."""
    shape, sources, lanes = destination.view.shape, expressions.accesses(value), target.lanes
    *_, width, depth = 1, *_tileable(shape, [table for x in sources for table in x.shifts])
    varying = [x.buffer for x in sources if x.buffer.role != "constant"]
    has_window = len(varying) > len(set(varying)) + 1
    room = lanes * (target.registers // 4 if has_window else GROUP)
    unit = GROUP if destination.buffer.dtype.itemsize == 1 else 1

    def cost(tile: tuple[int, int]) -> float:
        columns, span = tile
        vectors = _ceil(columns * span, lanes)
        # A window's weights and its edge are loaded once for all the columns.
        shared = 0.7 * min(math.lcm(span, lanes) // lanes, vectors) if has_window else 0
        pieces = 0.1 * columns if span < depth else 0
        each = 0.8 * vectors + 0.2 * unit * _ceil(vectors, unit) + shared + pieces + 0.5
        return _ceil(width, columns) * _ceil(depth, span) * each

    spans = [*range(lanes, min(depth, room + 1), lanes), *[depth] * (depth <= room)]
    tiles = ((n, span) for span in spans for n in range(1, min(width, room // span) + 1))
    return [*[1] * len(shape), *min(tiles, key=cost)][-len(shape) :]


class ProductTiling(NamedTuple):
    extents: Shape
    """Along each axis of the positions."""
    blocks: int
    """Vectors of outputs."""
    keeps_weights: bool
    """Whether the weights of a tile stay in cache while all pixels pass, or the other way round."""


def _rectangles(sizes: Sequence[int], most: int) -> Iterator[Shape]:
    """Part of a row, or a few rows."""
    *outer, inner = [axis for axis, size in enumerate(sizes) if size > 1] or [0]
    for columns in range(1, min(sizes[inner], most) + 1):
        is_whole = outer and columns == sizes[inner]
        for rows in range(1, min(sizes[outer[-1]], most // columns) + 1 if is_whole else 2):
            extents = {outer[-1]: rows} if outer else {}
            yield tuple((extents | {inner: columns}).get(axis, 1) for axis in range(len(sizes)))


def product(target: Target, value: Expr, destination: Access, product: Product) -> ProductTiling:
    *positions, outputs = product.shape
    tables = [table for x in expressions.accesses(value) for table in x.shifts]
    sizes = _tileable(tuple(positions), [product.weights, *tables])
    all_blocks = _ceil(outputs, target.lanes)
    words = math.prod(product.taps.shape[:-1]) * product.words_in_a_run
    spare = target.registers - 1 - (product.word > 1 and not target.dot_pairs)

    def cycles(pixels: int, blocks: int) -> float:
        step = max(pixels * blocks / 2, (pixels + blocks) / 1.7, _LATENCY + 1)
        return words * step + 2 * GROUP * _ceil(pixels * blocks, GROUP) + 20 if blocks else 0

    def cost(tile: tuple[Shape, int]) -> float:
        extents, blocks = tile
        whole, rest = divmod(all_blocks, blocks)
        pixels, count = math.prod(extents), math.prod(map(_ceil, positions, extents))
        return count * (whole * cycles(pixels, blocks) + 1.05 * cycles(pixels, rest))

    tiles = (
        (extents, blocks)
        for blocks in range(min(all_blocks, _MOST_BLOCKS), 0, -1)
        for extents in _rectangles(sizes, min(spare // blocks - 1, 28))
    )
    return ProductTiling(*min(tiles, key=cost), product.weights.buffer.nbytes > CACHE_BYTES // 4)


def unrolled(words: int, sums: int) -> int:
    """How many steps of a product to write out. A loop of few instructions, or turns, is slow."""
    most = 4 if sums < 16 or words <= 4 else 1
    return max(n for n in range(1, most + 1) if words % n == 0)
