"""Lays weights out in the order in which a product's kernel reads them."""

import numpy as np

from tfl2jax.arrays import Array, aligned_empty, namespace
from tfl2jax.codegen.expressions import WORD_BYTES
from tfl2jax.limits import ceil_div


def packed(filters: Array, lanes: int, word: int) -> Array:
    """As `[groups, blocks of outputs, words of terms, lanes, terms]`, filled up with zeros."""
    xp = namespace(filters)
    groups, outputs, *taps = filters.shape
    fill = [(0, 0), (0, -outputs % lanes), *[(0, 0)] * (len(taps) - 1), (0, -taps[-1] % word)]
    if np.any(fill):
        filters = xp.pad(filters, fill)
    blocks = filters.reshape(groups, ceil_div(outputs, lanes), lanes, -1, word)
    if xp is not np:
        return blocks.swapaxes(2, 3)
    # NumPy moves whole words much faster.
    words = np.ascontiguousarray(blocks).view(f"u{word * filters.itemsize}")
    result = aligned_empty(words.swapaxes(2, 3).shape, words.dtype)
    result[...] = words.swapaxes(2, 3)
    return result.view(filters.dtype)


def in_fields(codes: Array, bits: int) -> Array:
    """Rows of int8 as bytes that hold several codes each, counted from the lowest that there is.

    The fields at one place in four neighbouring bytes are one word of terms.
    """
    every_byte = 2 ** (8 * WORD_BYTES) // 255
    words = np.ascontiguousarray(codes).view(np.uint32).reshape(-1, 8 // bits)
    joined = np.full(len(words), 255 // (2**bits - 1) * 2 ** (bits - 1) * every_byte, np.uint32)
    for place, word in enumerate(words.T):
        joined ^= (word & (2**bits - 1) * every_byte) << place * bits
    return joined.view(np.uint8).reshape(len(codes), -1)
