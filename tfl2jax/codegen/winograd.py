"""Winograd's F(2x2, 3x3): 16 products for a square of four pixels, where a convolution has 36.

Larger squares would save more. But this one is exact in integers, errs in floats about as much as
the plain sum, and keeps a NaN within the windows that hold it. Each transform is a sum of strided
views with signs, so that it becomes one kernel.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from tfl2jax.arrays import Array, traced_once
from tfl2jax.codegen.tiling import CACHE_BYTES
from tfl2jax.kernels import Window
from tfl2jax.kernels.portable import total

SQUARES = Window(size=(4, 4), strides=(2, 2), dilations=(1, 1))
"""What each square of results sees."""

_FILTER = np.array([[2, 0, 0], [1, 1, 1], [1, -1, 1], [0, 0, 2]])
"""Twice the usual matrix, so that integers stay whole. Results come out four times too large."""
_MOST_INTEGER_TERMS = 2**31 // (4 * 255 * 255)
_FEWEST_SQUARES, _FEWEST_SQUARES_IN_CACHE = 36, 16
"""With fewer, reading the larger filter costs what the products save."""

Term = tuple[Callable[[Array, int], Array], Any]
"""A view along one axis, and its signs there."""


def is_worthwhile(window: Window, positions: Sequence[int], filters: Array, lanes: int) -> bool:
    outputs, *_, depth = filters.shape
    is_plain = window.size == (3, 3) and window.strides == window.dilations == (1, 1)
    is_exact = filters.dtype.kind == "f" or filters[0].size <= _MOST_INTEGER_TERMS
    size = 2 * filters.size * _type_for(filters).itemsize
    fewest = _FEWEST_SQUARES_IN_CACHE if size <= CACHE_BYTES else _FEWEST_SQUARES
    is_large = math.prod(count // 2 for count in positions) >= fewest and min(positions) > 4
    # The transforms take time for each input and each output, and the products for each pair.
    is_deep = outputs * depth >= lanes * (outputs + depth)
    return is_plain and is_exact and is_large and is_deep


def _type_for(filters: Array) -> np.dtype[Any]:
    return np.dtype(np.float32 if filters.dtype.kind == "f" else np.int16)


def of_filters(filters: Array) -> Array:
    """`[outputs, 3, 3, inputs]` to `[16, outputs, inputs]`."""
    outputs, *_, depth = filters.shape
    matrix = np.kron(_FILTER, _FILTER) / (4 if filters.dtype.kind == "f" else 1)
    cells = filters.transpose(1, 2, 0, 3).reshape(9, -1).astype(np.float32)
    return (
        (matrix.astype(np.float32) @ cells).astype(_type_for(filters)).reshape(16, outputs, depth)
    )


def _cells(start: int, stop: int, step: int = 1) -> Callable[[Array, int], Array]:
    return lambda x, axis: lax.slice_in_dim(x, start, stop, step, axis)


def _in_pairs(x: Array, axis: int) -> Array:
    return x.reshape(*x.shape[:axis], 2, 2, *x.shape[axis + 1 :])


def _partners(x: Array, axis: int) -> Array:
    """Cell 2 goes with the first pair, and cell 1 with the second."""
    return jnp.expand_dims(lax.rev(_cells(1, 3)(x, axis), [axis]), axis + 1)


_INPUT_TERMS: Sequence[Term] = (_in_pairs, [[1]]), (_partners, [[-1, 1], [-1, -1]])
_OUTPUT_TERMS: Sequence[Term] = (_cells(0, 4, 3), [1]), (_cells(1, 2), [1]), (_cells(2, 3), [1, -1])


def _transformed(x: Array, terms: Sequence[Term], rows: int, columns: int) -> Array:
    """Applies a sum of terms along two axes. Those after `columns` are the same for all terms."""

    def term(row: Term, column: Term) -> Array:
        view = row[0](column[0](x, columns), rows)
        between, after = columns - rows - 1, x.ndim - columns - 1
        row_signs = np.reshape(row[1], np.shape(row[1]) + (1,) * between)
        signs = np.multiply.outer(row_signs, column[1]).astype(x.dtype)
        return view if np.all(signs == 1) else view * signs.reshape(signs.shape + (1,) * after)

    return total(itertools.starmap(term, itertools.product(terms, terms)))


@traced_once
def of_inputs(cells: Array) -> Array:
    """`[batch, *squares, 4, 4, inputs]` to `[batch, 16, *squares, inputs]`."""
    wide = cells if cells.dtype.kind == "f" else cells.astype(np.int32)
    spread = _transformed(wide, _INPUT_TERMS, rows=3, columns=4).astype(cells.dtype)
    return jnp.moveaxis(spread.reshape(*cells.shape[:3], 16, -1), 3, 1)


@traced_once
def to_sums(products: Array) -> Array:
    """`[batch, 16, rows, columns, outputs]` to `[batch, rows, 2, columns, 2, outputs]`."""
    batch, _, *rest = products.shape
    by_square = products.reshape(batch, 4, 4, *rest).transpose(0, 3, 1, 4, 2, 5)
    sums = _transformed(by_square, _OUTPUT_TERMS, rows=2, columns=4)
    return sums if sums.dtype.kind == "f" else sums >> 2
