"""Activation functions."""

from collections.abc import Sequence
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np

from tfl2jax.arrays import Array
from tfl2jax.ir import Tensor
from tfl2jax.ops.registry import op
from tfl2jax.quant import Activation, Encoding, Output, Quantized, fixed_point, tables
from tfl2jax.quant.encoding import ACTIVATIONS


def relu(x: Array, *, bounds: Activation) -> Array:
    return bounds(x)


def relu_quantized(x: Quantized, *, bounds: Activation, to: Output) -> Array:
    return replace(to, activation=bounds).codes(x.steps, x.scale, x.limit)


for _name in ("RELU", "RELU6", "RELU_N1_TO_1", "RELU_0_TO_1"):
    op(_name, "float32 -> float32", bounds=ACTIVATIONS[_name])(relu)
    op(_name, "T -> T", T="q8", bounds=ACTIVATIONS[_name])(relu_quantized)


@op("LOGISTIC", "float32 -> float32")
def logistic(x: Array) -> Array:
    return jax.nn.sigmoid(x)


@op("LOGISTIC", "T -> T", T="q8")
def logistic_8_bit(x: Quantized, *, out: Encoding) -> Array:
    exp = tables.rounded_once(np.exp)
    return tables.through_float32(x, lambda real: 1 / (1 + exp(-real)), out)


@op("SOFTMAX", "float32 -> float32")
def softmax(x: Array, *, beta: float) -> Array:
    weights = jnp.exp((x - x.max(axis=-1, keepdims=True)) * beta)
    return weights / weights.sum(axis=-1, keepdims=True)


def _other_than_probabilities(inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> str | None:
    out = Encoding.of(outputs[0])
    lowest, highest = out.limits()
    if out.zero_point == lowest and abs(out.scale * (highest - lowest + 1) - 1) < 0.01:
        return None
    return f"an output whose range is not 0 to 1, but has {outputs[0].quantization}"


@op("SOFTMAX", "T -> T", T="q8", unless=_other_than_probabilities)
def softmax_8_bit(x: Quantized, *, beta: float, out: Encoding) -> Array:
    codes = x.codes.astype(np.int32)
    below_top = codes.max(axis=-1, keepdims=True) - codes
    weights = tables.look_up(_exponentials(beta * x.scale), below_top)
    total = fixed_point.shift_right(weights, 12).sum(axis=-1, keepdims=True, dtype=np.int32)
    share, shift = fixed_point.reciprocal(total, integer_bits=12)
    shift = shift + 31 - 8 * out.dtype.itemsize
    steps = fixed_point.shift_right(fixed_point.multiply(share, weights), shift.clip(0, 31))
    # LiteRT aborts on a shift past 31 bits, where every probability is under half a step.
    return out.codes(jnp.where(shift > 31, 0, steps))


def _exponentials(scale: float) -> Array:
    """`exp(-scale * d)` in Q0.31, for each distance d of a code below the largest."""
    mantissa, exponent = fixed_point.split_multiplier(min(scale * 2**26, fixed_point.INT32_MAX))
    distances = np.arange(256, dtype=np.int32)
    in_reach = distances <= (31 << 26) * 2.0 ** -int(exponent)
    scaled = fixed_point.multiply(
        np.ldexp(-distances * in_reach, exponent).astype(np.int32), mantissa
    )
    return fixed_point.exp_of_negative(scaled, fraction_bits=26) * in_reach
