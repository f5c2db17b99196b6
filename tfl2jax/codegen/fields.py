"""Multiplies by low-bit weights that arrive with the call, as XLA keeps them: several to a byte."""

import jax.numpy as jnp
import numpy as np

from tfl2jax.arrays import Array
from tfl2jax.codegen import primitives
from tfl2jax.codegen.expressions import WORD_BITS, WORD_BYTES
from tfl2jax.kernels.portable import total

_HALF_BITS = WORD_BITS // 2


def _in_each_field(value: int, width: int) -> np.int32:
    return np.uint32(sum(value << at for at in range(0, WORD_BITS, width))).view(np.int32)


def unsigned_words(codes: Array, bits: int) -> Array:
    """`[N, words]` of `[N, K]` signed codes, each counted from the lowest that there is."""
    return primitives.words(codes, bits=bits)[0] ^ _in_each_field(2 ** (bits - 1), bits)


def in_order_of_fields(terms: Array, bits: int) -> Array:
    """A product's kernel takes the fields at one place in a word's four bytes together."""
    return terms.reshape(-1, WORD_BYTES, 8 // bits).swapaxes(1, 2).reshape(terms.shape)


def real_sums(x: Array, codes: Array, bits: int, zero_points: Array) -> Array:
    """`[N, words]`, from `[K]` floats, and `[N, K]` signed codes with `[N, 1]` zero points."""
    unsigned, offsets = unsigned_words(codes, bits), zero_points + 2 ** (bits - 1)
    columns = jnp.stack(jnp.unstack(x.reshape(-1, WORD_BITS // bits), axis=1))
    return total(
        column * ((unsigned >> place * bits & 2**bits - 1) - offsets).astype(np.float32)
        for place, column in enumerate(jnp.unstack(columns))
    )


def word_sums(steps: Array, codes: Array, bits: int) -> Array:
    """`[N, words]`, from `[K]` steps that fit int16, and `[N, K]` signed codes."""
    middle, mask = 2 ** (bits - 1), _in_each_field(2**bits - 1, _HALF_BITS)
    unsigned = unsigned_words(codes, bits)
    lower, upper = jnp.unstack(steps.reshape(-1, 2, _HALF_BITS // bits), axis=1)
    pairs = jnp.stack(jnp.unstack(upper << _HALF_BITS | lower & 0xFFFF, axis=1))
    offsets = (lower + upper).sum(axis=1, dtype=np.int32) * -middle

    def products(place: int) -> Array:
        spread = jnp.broadcast_to(pairs[place], unsigned.shape)
        return primitives.dot_pairs(spread, unsigned >> place * bits & mask)[0]

    return total([offsets[None], *map(products, range(len(pairs)))])
