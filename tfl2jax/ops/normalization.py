"""Ops that scale each row by a statistic of it."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tfl2jax.arrays import Array
from tfl2jax.kernels import Kernels
from tfl2jax.ops.facts import PER_ROW, with_fixed_scale
from tfl2jax.ops.registry import op
from tfl2jax.quant import Encoding, Output, Quantized, fixed_point, functions, rounding, tables
from tfl2jax.quant.fixed_point import INT32_MAX, INT32_MIN, multiply, shift_right
from tfl2jax.quant.floats import quotient

_FIXED = with_fixed_scale(PER_ROW)


@op("SOFTMAX", "T -> T", T="float", facts=PER_ROW)
def softmax(x: Array, *, beta: float, kernels: Kernels) -> Array:
    x = kernels.materialize(x)
    weights = jnp.exp((x - lax.stop_gradient(x.max(axis=-1, keepdims=True))) * beta)
    return weights * (1 / weights.sum(axis=-1, keepdims=True))


@op("LOG_SOFTMAX", "T -> T", T="float", facts=PER_ROW)
def log_softmax(x: Array) -> Array:
    return jax.nn.log_softmax(x)


def below_top(x: Quantized) -> Array:
    return x.codes.max(axis=-1, keepdims=True).astype(np.int32) - x.codes.astype(np.int32)


def _logits(scale: float) -> tuple[Array, Array]:
    """For each distance of an 8-bit code below the largest: the logit in Q5.26, and its `exp`."""
    mantissa, exponent = fixed_point.split_multiplier(min(scale * 2**26, INT32_MAX))
    distances = np.arange(256, dtype=np.int32)
    in_reach = distances <= (31 << 26) * 2.0 ** -int(exponent)
    logits = multiply(np.ldexp(-distances * in_reach, exponent).astype(np.int32), mantissa)
    weights = functions.exp_of_negative(logits, integer_bits=5) * in_reach
    return np.where(in_reach, logits, np.int32(INT32_MIN)), weights


def _total(weights: Array) -> Array:
    """In Q12.19. LiteRT's overflows from 4,096 on; here it saturates."""
    shares = shift_right(weights, 12)
    if isinstance(weights.shape[-1], int) and weights.shape[-1] < 2**12:
        return shares.sum(axis=-1, keepdims=True, dtype=np.int32)
    overflows = shares.sum(axis=-1, keepdims=True, dtype=np.float32) > 2.0**31 - 2.0**20
    return jnp.where(overflows, INT32_MAX, shares.sum(axis=-1, keepdims=True, dtype=np.int32))


@op("SOFTMAX", "q8 -> q", facts=_FIXED)
def softmax_8_bit(x: Quantized, *, beta: float, kernels: Kernels, to: Output) -> Array:
    distances = kernels.materialize(below_top(x))
    weights, bits = tables.look_up(_logits(beta * x.scale)[1], distances), to.bits
    share, shift = functions.reciprocal(_total(weights), integer_bits=12)
    steps = shift_right(multiply(share, weights), (shift + 31 - bits).clip(0, 31))
    # LiteRT aborts on a shift past 31 bits, where every probability is under half a step.
    steps = jnp.where(shift > bits, 0, steps)
    return to.codes_from_nominal(steps, 2.0**-bits, to.encoding.limits()[0])


@op("SOFTMAX", "qint16 -> qint16", facts=_FIXED)
def softmax_16_bit(x: Quantized, *, beta: float, tables_in: type = np.float64, to: Output) -> Array:
    def through(function: tables.HostFunction, span: int, zero_point: int, codes: Array) -> Array:
        of, into = (
            Encoding(x.codes.dtype, span / 65535, zero_point),
            Encoding(x.codes.dtype, 2 / 65535),
        )
        table = tables.interpolation_table(function, of, into, tables_in)
        return tables.interpolate(table, codes.clip(-32768, 32767))

    logits = to.conventions.narrow(-below_top(x), x.scale * beta, 10 / 65535)
    weights = through(np.exp, 10, 32767, logits + 32767)
    total = weights.sum(axis=-1, keepdims=True, dtype=np.int32)
    zeros = fixed_point.leading_zeros(total)
    above_one = ((((total << (zeros - 1)) >> 13) + 1) >> 1) - 98304
    share = through(lambda a: 1 / (1 + a), 1, -32768, above_one)
    steps = (((weights * share) >> (30 - zeros)) + 1) >> 1
    return to.codes_from_nominal(steps.clip(0, 32767), 2.0**-15)


@op("LOG_SOFTMAX", "T -> T", T="q8", facts=_FIXED)
def log_softmax_8_bit(x: Quantized, *, to: Output) -> Array:
    distances, (logits, weights) = below_top(x), _logits(x.scale)
    log_total = functions.log_from_one(_total(tables.look_up(weights, distances)))
    # Far below the top the result saturates, and the difference would overflow.
    steps = shift_right(tables.look_up(logits, distances).clip(-(20 << 26)) - log_total, 22)
    return to.codes_from_nominal(steps, 1 / 16, to.encoding.limits()[1])


def standardized(x: Array, axes: int | tuple[int, ...], epsilon: float) -> Array:
    centred = x - x.mean(axes, keepdims=True)
    return centred * lax.rsqrt((centred * centred).mean(axes, keepdims=True) + epsilon)


@op("L2_NORMALIZATION", "float32 -> float32", facts=PER_ROW)
def normalize(x: Array, *, to: Output) -> Array:
    length = jnp.sqrt(jnp.maximum((x * x).sum(axis=-1, keepdims=True), 1e-12))
    return to.activation(quotient(x, length))


@op("L2_NORMALIZATION", "T -> T", T="q8", facts=_FIXED)
def normalize_quantized(x: Quantized, *, to: Output) -> Array:
    squares = (x.steps * x.steps).sum(axis=-1, keepdims=True, dtype=np.int32)
    mantissa, exponent = functions.inverse_root(squares)
    if x.codes.dtype == np.int8:
        return to.codes_from_nominal(rounding.twice_by(x.steps, mantissa, exponent + 7), 1 / 128)
    return to.codes_from_nominal(rounding.twice_by(x.steps << 7, mantissa, exponent), 1 / 128, 128)


@op("LOCAL_RESPONSE_NORMALIZATION", "float32 -> float32")
def normalize_locally(x: Array, *, radius: int, bias: float, alpha: float, beta: float) -> Array:
    others, radius = x.ndim - 1, min(radius, x.shape[-1])
    size, pads = (1,) * others + (2 * radius + 1,), [(0, 0)] * others + [(radius, radius)]
    sums = lax.reduce_window(x * x, np.float32(0), lax.add, size, (1,) * x.ndim, pads)
    return x * (bias + alpha * sums) ** -beta
