"""Elementwise arithmetic on two operands, which broadcast."""

import operator
from collections.abc import Callable

from tfl2jax.arrays import Array
from tfl2jax.ops.registry import op
from tfl2jax.quant import Output, Quantized
from tfl2jax.quant.rounding import Promise

Combine = Callable[[Array, Array], Array]

_NUMBERS = "float32 int32"


@op("ADD", "T, T -> T", T=_NUMBERS, ignores="pot_scale_int16", combine=operator.add)
@op("SUB", "T, T -> T", T=_NUMBERS, ignores="pot_scale_int16", combine=operator.sub)
@op("MUL", "T, T -> T", T=_NUMBERS, combine=operator.mul)
def arithmetic(a: Array, b: Array, *, combine: Combine, to: Output) -> Array:
    return to.activation(combine(a, b))


@op("ADD", "T, T -> T", T="q8", ignores="pot_scale_int16", combine=operator.add)
@op("SUB", "T, T -> T", T="q8", ignores="pot_scale_int16", combine=operator.sub)
def add_quantized(a: Quantized, b: Quantized, *, combine: Combine, to: Output) -> Array:
    terms, scale = on_one_scale(a, b, to, bits=20)
    return to.codes(combine(*terms), scale, limit=max(a.limit, b.limit) << 20)


def on_one_scale(a: Quantized, b: Quantized, to: Output, bits: int) -> tuple[list[Array], float]:
    """Both operands as multiples of a scale that is about `bits` bits finer, and that scale."""
    common = 2 * max(a.scale, b.scale)
    terms = [
        x.steps << (bits - 1)
        if 2 * x.scale == common
        else to.rounding(x.steps << bits, x.scale, common, Promise(x.limit << bits))
        for x in (a, b)
    ]
    return terms, common / 2**bits


@op("MUL", "T, T -> T", T="q8")
def multiply_quantized(a: Quantized, b: Quantized, *, to: Output) -> Array:
    return to.codes(a.steps * b.steps, a.scale * b.scale, a.limit * b.limit)
