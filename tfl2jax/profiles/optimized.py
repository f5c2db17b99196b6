"""LiteRT's optimized kernels on x86-64, which also run the nodes that XNNPACK leaves."""

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tfl2jax.arrays import Array, extremes
from tfl2jax.ir import Node, Tensor
from tfl2jax.kernels import Kernels
from tfl2jax.ops import binary, images, normalization, reductions
from tfl2jax.ops.facts import ELEMENTWISE, PER_ROW, PER_SAMPLE, Facts, by_position
from tfl2jax.profiles.profile import Condition, Profile
from tfl2jax.profiles.reference import has_plain_weights
from tfl2jax.profiles.runs import runs_of
from tfl2jax.quant import (
    Conventions,
    Encoding,
    Output,
    Quantized,
    fixed_point,
    floats,
    functions,
    rounding,
    tables,
)
from tfl2jax.quant.encoding import true_divide, unfused, without_gradient

OPTIMIZED = Profile("optimized")

OPTIMIZED.add(
    "ABS AVERAGE_POOL_2D BATCH_MATMUL DIV ELU EXP GELU HARD_SWISH L2_NORMALIZATION LEAKY_RELU LOG "
    "PRELU RELU RELU6 RELU_0_TO_1 RELU_N1_TO_1 RSQRT SQRT SQUARED_DIFFERENCE CONCATENATION "
    "EQUAL NOT_EQUAL LESS LESS_EQUAL GREATER GREATER_EQUAL LSTM UNIDIRECTIONAL_SEQUENCE_LSTM SVDF "
    "CUSTOM:TFLite_Detection_PostProcess CUSTOM:NumericVerify CUSTOM:PosenetDecoderOp NEG",
    "q",
)
OPTIMIZED.add("ADD SUB MUL MEAN RESIZE_BILINEAR", "qint16")
OPTIMIZED.add("SUB MUL", "q8")
OPTIMIZED.add(
    "CONV_2D DEPTHWISE_CONV_2D TRANSPOSE_CONV FULLY_CONNECTED BATCH_MATMUL RNN LSTM SVDF "
    "UNIDIRECTIONAL_SEQUENCE_RNN UNIDIRECTIONAL_SEQUENCE_LSTM BIDIRECTIONAL_SEQUENCE_RNN "
    "BIDIRECTIONAL_SEQUENCE_LSTM CUSTOM:NumericVerify",
    "hybrid",
)


def is_grouped(inputs: Sequence[Any], *_: object) -> bool:
    return bool(inputs[0].shape[-1:] != inputs[1].shape[-1:])


def _has_bias_of(type: str) -> Condition:
    return lambda inputs, *_: inputs[-1] and inputs[-1].type == type


def _has_narrow_sums(inputs: Sequence[Any], out: Tensor, node: Node) -> bool:
    """Only those of a transposed convolution without zero points go to the optimized kernel."""
    _, w, x, *bias = inputs
    types = node.options["quantized_bias_type"].lower(), *(b.type for b in bias if b)
    return "int32" in types and not any(np.any(Encoding.of(t).zero_point) for t in (x, w, out))


OPTIMIZED.add("CONV_2D", "qint16", _has_bias_of("int64"))
OPTIMIZED.add("TRANSPOSE_CONV", "qint16", _has_narrow_sums, narrow=rounding.twice_up)
OPTIMIZED.add("DEPTHWISE_CONV_2D TRANSPOSE_CONV", "qint16")
OPTIMIZED.add("TRANSPOSE_CONV", "q8", narrow=rounding.twice_up)
OPTIMIZED.add("CONV_2D", "q", is_grouped)
OPTIMIZED.add("DEPTHWISE_CONV_2D", "quint8")
OPTIMIZED.add("CONV_2D", "q", narrow=rounding.twice_up)
OPTIMIZED.add("DEPTHWISE_CONV_2D", "qint8", narrow=rounding.twice_up)
OPTIMIZED.add("FULLY_CONNECTED", "q", lambda inputs, *_: not has_plain_weights(inputs))
OPTIMIZED.add(
    "FULLY_CONNECTED",
    "q",
    lambda inputs, _, node: any(inputs[2:]) or node.options["quantized_bias_type"] == "INT64",
    narrow=rounding.twice_up,
    wide=rounding.in_float64,
)
OPTIMIZED.add(
    "FULLY_CONNECTED",
    "q",
    narrow=rounding.twice_up,
    wide=lambda x, *scales: rounding.twice_up(x.astype(np.int32), *scales),
)


def _is_one_run(inputs: Sequence[Any], *_: object) -> bool:
    a, b = (tensor.shape for tensor in inputs)
    return bool(a == b or 1 in (math.prod(a), math.prod(b)))


@OPTIMIZED.overrides("ADD", "q8", facts=Facts(elementwise=True, lanes=16))
@OPTIMIZED.overrides("ADD", "q8", _is_one_run, facts=by_position(16))
def add(a: Quantized, b: Quantized, *, to: Output) -> Array:
    """Vector code brings each operand to the common scale with one rounding, or by truncating."""
    common = 2 * max(a.scale, b.scale)
    one_by_one = binary.add_on_one_scale(a, b, combine=operator.add, to=to)
    if not (runs := runs_of(a.shape, b.shape)):
        return one_by_one
    rounds = a.codes.dtype == np.int8 and runs.is_paired

    def term(x: Quantized) -> Array:
        mantissa, exponent = fixed_point.split_multiplier(x.scale / common)
        if not rounds:
            return fixed_point.multiply(x.steps << 20, mantissa) >> -exponent
        shifted = x.steps << (20 + exponent) if exponent >= -20 else x.steps >> (-20 - exponent)
        return fixed_point.multiply(shifted, mantissa)

    vectorized = to.codes(term(a) + term(b), common / 2**20)
    return fixed_point.in_vectors(16 if rounds else 8, vectorized, one_by_one, runs.first_axis)


def _reads(*types: str) -> Condition:
    return lambda inputs, *_: inputs[0].type in types


OPTIMIZED.add("SOFTMAX", "qint16", _reads("int16"))


def _exponentials(x: Quantized, beta: float) -> Array:
    logits = np.float32(-x.scale) * np.float32(beta) * np.arange(256, dtype=np.float32)
    return jnp.asarray(tables.look_up(tables.in_c("expf")(logits), normalization.below_top(x)))


@OPTIMIZED.overrides("SOFTMAX", "q", _reads("int8", "uint8"), facts=PER_ROW)
def softmax(x: Quantized, *, beta: float, out: Encoding, kernels: Kernels) -> Array:
    """In float32, whose rounding makes the order of the sum matter."""
    weights = _exponentials(x, beta)
    total = kernels.sum_in_order(weights)
    shares = unfused(weights * true_divide(np.float32(1), total * np.float32(out.scale))[..., None])
    if out.dtype == np.uint8:
        return (shares + 0.5).clip(0, 255).astype(np.uint8)
    return out.codes(fixed_point.round_away(shares).astype(np.int32))


@OPTIMIZED.overrides("LOG_SOFTMAX", "q8", facts=PER_ROW)
def log_softmax(x: Quantized, *, kernels: Kernels, to: Output) -> Array:
    total = kernels.sum_in_order(_exponentials(x, beta=1))[..., None]
    with jax.enable_x64(True):
        log_total = floats.narrowed(jnp.log(total.astype(np.float64)), total.dtype)
    codes, scale = x.codes.astype(np.float32), np.float32(x.scale)
    offset = to.conventions.multiply_add(codes.max(axis=-1, keepdims=True), scale, log_total)
    steps = jnp.rint(to.conventions.multiply_add(codes, 16 * scale, -16 * offset)).astype(np.int32)
    return to.codes_from_nominal(steps, 1 / 16, to.encoding.limits()[1])


def _in_q3_12(inputs: Sequence[Any], _: Tensor, node: Node) -> bool:
    return fixed_point.exact_log2(Encoding.of(inputs[0]).scale) in (-12, -12 + (node.op == "TANH"))


@OPTIMIZED.overrides("LOGISTIC", "qint16", _in_q3_12, is_tanh=False, facts=ELEMENTWISE)
@OPTIMIZED.overrides("TANH", "qint16", _in_q3_12, is_tanh=True, facts=ELEMENTWISE)
def sigmoid_16_bit(x: Quantized, *, is_tanh: bool, to: Output) -> Array:
    steps = fixed_point.shift_left(x.steps, int(fixed_point.exact_log2(x.scale) == -11), 32767)
    return to.codes_from_nominal(
        (functions.gate_tanh if is_tanh else functions.gate_sigmoid)(steps), 2.0**-15
    )


OPTIMIZED.add("LOGISTIC TANH", "q")


@OPTIMIZED.overrides("MEAN", "q8", facts=PER_SAMPLE)
def mean(x: Quantized, axes: Array, *, keep_dims: bool, kernels: Kernels, out: Encoding) -> Array:
    """For an image, the bare codes' sum is rescaled, and the zero point's share rounded apart."""
    if not (keep_dims and len(x.shape) == 4 and reductions.resolve_axes(axes, 4) == (1, 2)):
        return reductions.mean_quantized(x, axes, keep_dims=keep_dims, kernels=kernels, out=out)
    scale, out_scale = np.float32(x.scale), np.float32(out.scale)
    sums = reductions.total_of_codes(x, (1, 2), True, kernels)
    ratio = scale / (np.float32(x.shape[1] * x.shape[2]) * out_scale)
    share = fixed_point.round_away(np.float32(x.zero_point) * scale / out_scale)
    up, away = (way(sums, np.float64(ratio)) for way in (rounding.twice_up, rounding.twice))
    is_in_vector = np.arange(x.shape[3]) < x.shape[3] // 16 * 16
    return out.codes(jnp.where(is_in_vector, up, away) - int(share))


@OPTIMIZED.overrides("SUM", "q", facts=PER_SAMPLE)
def total(
    x: Quantized,
    axes: Array,
    *,
    keep_dims: bool,
    kernels: Kernels,
    out: Encoding,
    conventions: Conventions,
) -> Array:
    resolved = reductions.resolve_axes(axes, len(x.shape))
    scale = np.float32(x.scale) / np.float32(out.scale)
    count = np.float32(math.prod(x.shape[axis] for axis in resolved))
    sums = reductions.total_of_codes(x, resolved, keep_dims, kernels).astype(np.float32)
    real = conventions.multiply_add(sums, scale, np.float32(-x.zero_point) * scale * count)
    return out.codes(fixed_point.round_away(real.clip(-(2.0**20), 2.0**20)).astype(np.int32))


@OPTIMIZED.overrides("REDUCE_PROD", "q", facts=PER_SAMPLE)
def product(x: Quantized, axes: Array, *, keep_dims: bool, out: Encoding) -> Array:
    """Over nothing but axes of size 1 it copies the codes, whatever the scales."""
    resolved = reductions.resolve_axes(axes, len(x.shape))
    if all(x.shape[axis] == 1 for axis in resolved):
        return x.codes if keep_dims else x.codes.squeeze(resolved)
    return reductions.product_quantized(x, axes, keep_dims=keep_dims, out=out)


OPTIMIZED.add("RESIZE_BILINEAR", "qint8")
OPTIMIZED.overrides("RESIZE_BILINEAR", "quint8", facts=PER_SAMPLE, joins_weights=True)(
    images.resize_bilinear_unsigned
)


@OPTIMIZED.overrides("QUANTIZE", "q8", _reads("int8", "uint8"), facts=by_position(16))
def requantize(x: Quantized, *, out: Encoding) -> Array:
    up, away = (way(x.steps, x.scale, out.scale) for way in (rounding.twice_up, rounding.twice))
    return out.codes(fixed_point.in_vectors(16, up, away))


@OPTIMIZED.overrides(
    "QUANTIZE",
    "q",
    lambda inputs, out, _: inputs[0].type == "float32" and Encoding.of(out).axis is None,
    facts=by_position(8),
)
def quantize(x: Array, *, saturate: bool = False, out: Encoding, conventions: Conventions) -> Array:
    one_by_one = out.quantize(x := without_gradient(x), saturate=saturate, cast=conventions.cast)
    if saturate:  # The edge that `float_io` adds is ours, and not the runtime's.
        return one_by_one
    steps = conventions.cast(jnp.rint(x * (1 / np.float32(out.scale))))
    return fixed_point.in_vectors(8, out.codes(steps), one_by_one)


OPTIMIZED.add("QUANTIZE", "q qint2 qint4 quint4 qint32")


@OPTIMIZED.overrides(
    "DEQUANTIZE",
    "q8 qint2 qint4 quint4",
    lambda inputs, *_: inputs[0].quantization.axis is None,
    facts=by_position(8),
)
def dequantize(x: Quantized, *, conventions: Conventions) -> Array:
    return x.real_by_vectors(conventions.multiply_add)


OPTIMIZED.add(
    "DEQUANTIZE EMBEDDING_LOOKUP", "q qint2 qint4 quint4 qint32 bint2 bint4 bint8 buint4 buint8"
)


def running_extremum(x: Array, axes: Array, *, keep_dims: bool, method: str) -> Array:
    """A NaN replaces the best value so far, and the next value replaces the NaN."""
    resolved = reductions.resolve_axes(axes, x.ndim)
    if x.size == 0 or not resolved:
        return reductions.extremum(x, axes, keep_dims=keep_dims, method=method)
    shape = [size if axis in resolved else 1 for axis, size in enumerate(x.shape)]
    place = jnp.arange(math.prod(shape), dtype=np.int32).reshape(shape)
    last_nan = jnp.where(x == x, -1, place).max(resolved, keepdims=True)
    worst = extremes(x.dtype)[method == "min"]
    best = getattr(jnp.where(place > last_nan, x, worst), method)(resolved, keepdims=True)
    best = jnp.where(last_nan == place.size - 1, np.nan, best)
    return best if keep_dims else best.squeeze(resolved)


OPTIMIZED.add_for_floats("REDUCE_MAX", functools.partial(running_extremum, method="max"))
OPTIMIZED.add_for_floats("REDUCE_MIN", functools.partial(running_extremum, method="min"))
