"""Activation functions."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np

from tfl2jax.arrays import Array
from tfl2jax.ops.facts import ELEMENTWISE, TABULATED, with_fixed_scale
from tfl2jax.ops.registry import op
from tfl2jax.quant import (
    Activation,
    Conventions,
    Encoding,
    Output,
    Quantized,
    fixed_point,
    functions,
    tables,
)
from tfl2jax.quant.encoding import ACTIVATIONS
from tfl2jax.quant.fixed_point import multiply_16, shift_left, shift_right
from tfl2jax.quant.floats import quotient
from tfl2jax.quant.tables import in_c


def relu(x: Array, *, bounds: Activation) -> Array:
    return bounds(x)


def relu_quantized(x: Quantized, *, bounds: Activation, to: Output) -> Array:
    return replace(to, activation=bounds).codes(x.steps, x.scale, x.limit)


for _name in ("RELU", "RELU6", "RELU_N1_TO_1", "RELU_0_TO_1"):
    op(_name, "T -> T", T="float", bounds=ACTIVATIONS[_name], facts=ELEMENTWISE)(relu)
    op(_name, "T -> T", T="q", bounds=ACTIVATIONS[_name], facts=ELEMENTWISE)(relu_quantized)


@op("PRELU", "T, T -> T", T="float", facts=ELEMENTWISE)
def parametric_relu(x: Array, alpha: Array) -> Array:
    return jnp.where(x >= 0, x, x * alpha)


@op("LEAKY_RELU", "T -> T", T="float", facts=ELEMENTWISE)
def leaky_relu(x: Array, *, alpha: float) -> Array:
    return parametric_relu(x, x.dtype.type(alpha))


@op("PRELU", "T, q@* -> T", T="q", facts=ELEMENTWISE)
def parametric_relu_quantized(x: Quantized, alpha: Quantized, *, to: Output) -> Array:
    below = to.codes(x.steps * alpha.steps, x.scale * alpha.scale, x.limit * alpha.limit)
    return jnp.where(x.steps >= 0, to.codes(x.steps, x.scale, x.limit), below)


@op("LEAKY_RELU", "T -> T", T="q", facts=ELEMENTWISE)
def leaky_relu_quantized(x: Quantized, *, alpha: float, to: Output) -> Array:
    above, below = (to.codes(x.steps, x.scale * slope, x.limit) for slope in (1, alpha))
    return jnp.where(x.steps >= 0, above, below)


@op("LOGISTIC", "T -> T", T="float", facts=ELEMENTWISE)
def logistic(x: Array) -> Array:
    return jax.nn.sigmoid(x)


@op("LOGISTIC", "T -> T", T="q8", facts=with_fixed_scale(TABULATED))
def logistic_8_bit(x: Quantized, *, out: Encoding) -> Array:
    return tables.through_table(x, lambda real: 1 / (1 + in_c("expf")(-real)), out)


@op("TANH", "T -> T", T="q8", name_in_c="tanhf", facts=with_fixed_scale(TABULATED))
@op("EXP", "T -> T", T="q", name_in_c="expf", facts=TABULATED)
def through_c_function(
    x: Quantized, *, name_in_c: str, out: Encoding, conventions: Conventions
) -> Array:
    return tables.through_table(x, in_c(name_in_c), out, conventions.multiply_add)


@op("LOGISTIC", "qint16 -> qint16", is_tanh=False, facts=with_fixed_scale(ELEMENTWISE))
@op("TANH", "qint16 -> qint16", is_tanh=True, facts=with_fixed_scale(ELEMENTWISE))
def sigmoid_16_bit(x: Quantized, *, is_tanh: bool, to: Output) -> Array:
    multiplier, shift = 12288 * x.scale, 0
    if (power := fixed_point.exact_log2(x.scale)) in (-12, -12 + is_tanh):
        multiplier = 3 * 2.0 ** (12 + power)
    while multiplier <= 16383.5 and shift <= 30:
        multiplier, shift = 2 * multiplier, shift + 1
    u = (x.steps * int(multiplier) + (1 << shift >> 1)) >> shift
    steps = functions.table_tanh(u) if is_tanh else functions.table_sigmoid(u)
    return to.codes_from_nominal(steps, 2.0**-15)


@op("ELU", "T -> T", T="float", facts=ELEMENTWISE)
def elu(x: Array) -> Array:
    return jax.nn.elu(x)


@op("ELU", "T -> T", T="q8", facts=TABULATED)
def elu_quantized(x: Quantized, *, out: Encoding) -> Array:
    return tables.through_table(x, lambda real: np.where(real < 0, in_c("expm1f")(real), real), out)


@op("GELU", "T -> T", T="float", facts=ELEMENTWISE)
def gelu(x: Array, *, approximate: bool) -> Array:
    return jax.nn.gelu(x, approximate)


@op("GELU", "T -> T", T="q", facts=TABULATED)
def gelu_quantized(
    x: Quantized, *, approximate: bool, out: Encoding, conventions: Conventions
) -> Array:
    def function(v: Array) -> Array:
        if not approximate:
            return 0.5 * v * in_c("erfcf")(v * -(0.5**0.5))
        cubic = conventions.multiply_add(0.044715 * v * v, v, v)
        return 0.5 * v * (1 + in_c("tanhf")((2 / np.pi) ** 0.5 * cubic))

    return tables.through_table(x, function, out, conventions.multiply_add)


@op("HARD_SWISH", "T -> T", T="float", facts=ELEMENTWISE)
def hard_swish(x: Array) -> Array:
    return quotient(x * (x + 3).clip(0, 6), x.dtype.type(6))


@op("HARD_SWISH", "T -> T", T="q8", facts=TABULATED)
def hard_swish_quantized(x: Quantized, *, in_neon: bool = False, out: Encoding) -> Array:
    shifted = fixed_point.shift_right_up if in_neon else shift_right

    def split(ratio: np.float32) -> tuple[Array, int]:
        mantissa, exponent = fixed_point.split_multiplier(ratio)
        return fixed_point.shorten(mantissa), int(exponent)

    fine_scale, fine = np.float32(x.scale) / 128, x.steps << 7
    to_gate, gate_shift = split(fine_scale / np.float32(3 / 32768))
    to_output, output_shift = split(fine_scale / np.float32(out.scale))
    if gate_shift > 0:
        gate = shift_left(multiply_16(shift_left(fine, gate_shift - 1, 32767), to_gate), 1, 32767)
    else:
        gate = shifted(multiply_16(fine, to_gate), -gate_shift)
    product = ((gate + 32768) >> 1) * multiply_16(fine, to_output)
    steps = product >> 15 if in_neon else fixed_point.divide_toward_zero(product, 32768)
    return out.codes(steps << output_shift if output_shift > 0 else shifted(steps, -output_shift))
