"""Multiplies by low-bit weights that arrive with the call, as XLA keeps them: several to a byte."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from tfl2jax import extension
from tfl2jax.arrays import Array
from tfl2jax.kernels.portable import total

WORD_BITS, _HALF_BITS = 32, 16


def _words_of(codes: Any, *, bits: int) -> list[Any]:
    """The memory of an operand whose codes were widened from so many bits."""
    *rows, depth = codes.shape
    return [codes.update(shape=(*rows, depth * bits // WORD_BITS), dtype=np.dtype(np.int32))]


def _batch_words(operands: Sequence[Array], axes: Sequence[Any], *, bits: int) -> Any:
    return words(jnp.moveaxis(operands[0], axes[0], 0), bits=bits), [0]


def _pair_sums_of(a: Any, b: Any) -> list[Any]:
    """In each int32, the product of the lower halves plus that of the upper ones."""
    return [a]


def _batch_pairs(operands: Sequence[Array], axes: Sequence[Any]) -> Any:
    leading = (
        x[None] if n is None else jnp.moveaxis(x, n, 0) for x, n in zip(operands, axes, strict=True)
    )
    return _dot_pairs(*jnp.broadcast_arrays(*leading)), [0]


words = extension.primitive("words", _words_of, _batch_words)
_dot_pairs = extension.primitive("dot_pairs", _pair_sums_of, _batch_pairs)


def _in_each_field(value: int, width: int) -> np.int32:
    return np.uint32(sum(value << at for at in range(0, WORD_BITS, width))).view(np.int32)


def word_sums(steps: Array, codes: Array, bits: int) -> Array:
    """`[N, words]`, from `[K]` steps that fit int16, and `[N, K]` signed codes."""
    middle, mask = 2 ** (bits - 1), _in_each_field(2**bits - 1, _HALF_BITS)
    unsigned = words(codes, bits=bits)[0] ^ _in_each_field(middle, bits)
    lower, upper = jnp.unstack(steps.reshape(-1, 2, _HALF_BITS // bits), axis=1)
    pairs = jnp.stack(jnp.unstack(upper << _HALF_BITS | lower & 0xFFFF, axis=1))
    offsets = (lower + upper).sum(axis=1, dtype=np.int32) * -middle

    def products(place: int) -> Array:
        spread = jnp.broadcast_to(pairs[place], unsigned.shape)
        return _dot_pairs(spread, unsigned >> place * bits & mask)[0]

    return total([offsets[None], *map(products, range(len(pairs)))])
