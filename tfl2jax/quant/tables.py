"""Functions of one quantized value, as lookup tables that are built on the host."""

from collections.abc import Callable

import numpy as np

from tfl2jax.arrays import Array, namespace
from tfl2jax.quant.encoding import Encoding, Quantized
from tfl2jax.quant.fixed_point import round_away

HostFunction = Callable[[Array], Array]


def look_up(table: Array, index: Array) -> Array:
    """`table[index]`, for int32 indices that are known to lie inside it."""
    xp = namespace(index)
    return table[index] if xp is np else xp.asarray(table).at[index].get(mode="promise_in_bounds")


def tabulate(x: Quantized, function: Callable[[Quantized], Array]) -> Array:
    """Applies an elementwise function by evaluating it, in NumPy, on every possible code."""
    lowest, highest = x.encoding.limits()
    every_code = np.arange(lowest, highest + 1).astype(x.encoding.dtype)
    table = function(Quantized(every_code, x.encoding))
    return look_up(table, x.codes.astype(np.int32) - lowest)


def through_float32(x: Quantized, function: HostFunction, out: Encoding) -> Array:
    """TFLite's 8-bit tables, which multiply by the reciprocal of the output scale."""

    def entries(x: Quantized) -> Array:
        steps = round_away(function(x.real) * (1 / np.float32(out.scale)))
        return out.codes(steps.clip(-(2**30), 2**30).astype(np.int32))

    return tabulate(x, entries)


def rounded_once(function: HostFunction) -> HostFunction:
    """The correctly rounded float32 form of a function, which is the same on every machine."""
    return lambda x: function(x.astype(np.float64)).astype(np.float32)
