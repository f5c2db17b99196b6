"""Functions of one quantized value, as lookup tables that are built on the host."""

import ctypes
import os
from collections.abc import Callable
from typing import Any

import numpy as np

from tfl2jax.arrays import Array, namespace, traced_once
from tfl2jax.ir import code_range
from tfl2jax.quant.encoding import Encoding, MultiplyAdd, Quantized, in_two_steps
from tfl2jax.quant.fixed_point import round_away, x86_int32

HostFunction = Callable[[Array], Array]


@traced_once
def look_up(table: Array, index: Array) -> Array:
    """`table[index]`, for int32 indices that are known to lie inside it."""
    if (xp := namespace(index)) is np:
        return table[index]
    return xp.asarray(table).at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def every_code(dtype: np.dtype[Any]) -> Array:
    lowest, highest = code_range(dtype)
    return np.arange(lowest, highest + 1).astype(dtype)


def at_codes(table: Array, codes: Array, dtype: np.dtype[Any]) -> Array:
    """Looks codes up in a table that has an entry for `every_code`."""
    return look_up(table, codes.astype(np.int32) - code_range(dtype)[0])


def tabulate(x: Quantized, function: Callable[[Quantized], Array]) -> Array:
    """Applies an elementwise function by evaluating it, in NumPy, on every possible code."""
    dtype = x.encoding.dtype
    return at_codes(function(Quantized(every_code(dtype), x.encoding)), x.codes, dtype)


def through_table(
    x: Quantized, function: HostFunction, out: Encoding, multiply_add: MultiplyAdd = in_two_steps
) -> Array:
    """A float32 function, by the table that TFLite builds for codes of this width."""
    if out.dtype == np.int16:
        table = interpolation_table(function, x.encoding, out, np.float32, multiply_add)
        return interpolate(table, x.codes.astype(np.int32)).astype(np.int16)

    def entries(x: Quantized) -> Array:
        return out.codes(x86_int32(round_away(function(x.real) * (1 / np.float32(out.scale)))))

    return tabulate(x, entries)


def interpolation_table(
    function: HostFunction,
    of: Encoding,
    to: Encoding,
    dtype: Any,
    multiply_add: MultiplyAdd = in_two_steps,
) -> Array:
    """513 points, each moved by half the error that a straight line makes after it."""
    (start, stop), (lowest, highest) = (
        dtype(side.scale) * np.array([-32768 - side.zero_point, 32767 - side.zero_point], dtype)
        for side in (of, to)
    )
    step, gain = (stop - start) / 512, 65536 / (highest - lowest)
    points = multiply_add(np.arange(513, dtype=dtype), step, start)
    values, middles = function(points), function(points[:-1] + step / 2) * gain
    entries = round_away(values[:-1] * gain)
    errors = round_away(multiply_add(values[1:], gain, entries) / 2) - round_away(middles)
    table = np.append(entries - round_away(errors / 2), round_away(function(stop[None]) * gain))
    return np.nan_to_num(table + to.zero_point, nan=32767).clip(-32768, 32767).astype(np.int32)


def interpolate(table: Array, codes: Array) -> Array:
    index = 256 + (codes >> 7)
    slope = look_up(np.diff(table).astype(np.int16).astype(np.int32), index)
    return look_up(table, index) + ((slope * (codes & 127) + 64) >> 7)


def in_c(name: str) -> HostFunction:
    """A float32 function of the C library. LiteRT's tables have its last-bit errors."""
    prototype = ctypes.CFUNCTYPE(ctypes.c_float, ctypes.c_float)
    function = prototype((name, ctypes.CDLL("ucrtbase" if os.name == "nt" else None)))
    return np.vectorize(function, otypes=[np.float32])
