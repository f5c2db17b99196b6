"""Changes of type and of quantization."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from tfl2jax.arrays import Array, is_symbolic, is_traced, namespace
from tfl2jax.ir import code_range
from tfl2jax.ops.facts import ELEMENTWISE
from tfl2jax.ops.registry import Require, moves, op
from tfl2jax.quant import Blocks, Conventions, Encoding, Output, Quantized, floats
from tfl2jax.quant.encoding import straight_through, unfused, without_gradient
from tfl2jax.quant.fixed_point import round_away

_CODES = "q|qint2|qint4|quint4|qint32"


@op("QUANTIZE", f"float32 -> {_CODES}@*", facts=ELEMENTWISE)
def quantize(x: Array, *, saturate: bool = False, out: Encoding, conventions: Conventions) -> Array:
    """Only the nodes that `float_io` adds `saturate`."""
    return out.quantize(without_gradient(x), saturate=saturate, cast=conventions.cast)


@op("QUANTIZE", f"{_CODES} -> {_CODES}", facts=ELEMENTWISE)
def requantize(x: Quantized, *, to: Output) -> Array:
    return to.requantized(x.steps, x.scale, x.limit)


@op("DEQUANTIZE", f"{_CODES}@* -> float32", facts=ELEMENTWISE)
@op("DEQUANTIZE", "bint2|bint4|bint8|buint4|buint8 -> float32")
def dequantize(x: Quantized | Blocks) -> Array:
    return x.real


@op(
    "DEQUANTIZE", "float16|bfloat16|float8_e4m3fn|float8_e5m2 -> float32|float16", facts=ELEMENTWISE
)
@op(
    "CAST",
    "any -> any",
    raw=True,
    symbolic=True,
    ignores="in_data_type out_data_type",
    facts=ELEMENTWISE,
)
def cast(x: Array, *, nan_is_highest: bool = True, out: Encoding) -> Array:
    if is_symbolic(x) and out.dtype.kind == "i":
        return x
    if is_symbolic(x):
        return jnp.asarray(x.tolist()).astype(out.dtype)
    if x.dtype.kind == "c" and out.dtype.kind != "c":
        x = x.real
    if "int" in out.dtype.name and floats.is_float(x):
        return _truncated(x, out.dtype, code_range(out.dtype)[1] if nan_is_highest else 0)
    if is_traced(x) and floats.is_float(x) and out.dtype not in (x.dtype, np.dtype(bool)):
        return _between_floats(x, out.dtype)
    return x.astype(out.dtype)


def _between_floats(x: Array, dtype: np.dtype[Any]) -> Array:
    """XLA:GPU would join this cast with the next or the last, and skip the narrower type."""
    result: Array = lax.optimization_barrier(lax.optimization_barrier(x).astype(dtype))
    return result


def _truncated(x: Array, dtype: np.dtype[Any], for_nan: int) -> Array:
    """JAX saturates, as LiteRT does; NumPy leaves that undefined."""
    if "int4" in dtype.name or "int2" in dtype.name:
        x = x.clip(*code_range(dtype))
    return jnp.where(x == x, jnp.asarray(x).astype(dtype), np.asarray(for_nan, dtype))


@op("BITCAST", "float|integer -> float|integer", raw=True)
def reinterpret(x: Array, *, out: Encoding) -> Array:
    return lax.bitcast_convert_type(x, out.dtype)


@moves("DENSIFY", "T -> T")
def densify(x: Array) -> Array:
    """A sparse operand reaches every rule dense."""
    return x


@op(
    "FAKE_QUANT",
    "float32 -> float32",
    when=lambda graph, node: "encoding" in node.options,
    facts=ELEMENTWISE,
)
def round_to_codes(x: Array, *, encoding: Encoding) -> Array:
    """The node that `arithmetic="fake_quant"` adds. Where it saturates, the gradient is zero."""
    rounded, is_inside = encoding.nearest(x)
    return straight_through(rounded, namespace(x).where(is_inside, x, 0))


@op("FAKE_QUANT", "float32 -> float32", facts=ELEMENTWISE)
def fake_quantize(x: Array, *, min: float, max: float, num_bits: int, narrow_range: bool) -> Array:
    lowest, highest = np.float32(narrow_range), np.float32(2.0**num_bits - 1)
    scale = (np.float32(max) - np.float32(min)) / (highest - lowest)
    zero_point = round_away(np.clip(lowest - np.float32(min) / scale, lowest, highest))
    low, high = (lowest - zero_point) * scale, (highest - zero_point) * scale
    clipped = floats.without_nan(x, low).clip(low, high)
    rounded = unfused(round_away((clipped - low) * (1 / scale)) * scale) + low
    return straight_through(rounded, clipped)


@op("CUSTOM:NumericVerify", "q, float32 -> float32")
def quantization_error(
    x: Quantized,
    real: Array,
    *,
    tolerance: float = 0,
    log_if_failed: bool = False,
    require: Require,
) -> Array:
    error = unfused(x.real) - real
    if log_if_failed and tolerance >= 0.1:
        require(~(abs(error) > np.float32(tolerance * x.scale)), "an error above its tolerance")
    return error


@op("CUSTOM:NumericVerify", "float16, float32 -> float32", ignores="tolerance log_if_failed")
def float16_error(x: Array, real: Array) -> Array:
    return x.astype(np.float32) - real
