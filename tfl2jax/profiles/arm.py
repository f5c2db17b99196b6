"""LiteRT's Linux build for 64-bit Arm, as its departures from that for x86-64."""

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from tfl2jax.arrays import Array
from tfl2jax.kernels import Kernels, Window
from tfl2jax.ops import activations, convolution, integer_lstm, products
from tfl2jax.ops.facts import ELEMENTWISE, PER_ROW, PRODUCT, Batching, by_position
from tfl2jax.ops.normalization import below_top
from tfl2jax.ops.schemes import may_be_empty
from tfl2jax.ops.signatures import expanded
from tfl2jax.profiles import xnnpack
from tfl2jax.profiles.optimized import OPTIMIZED, is_grouped
from tfl2jax.profiles.profile import Profile, Variant
from tfl2jax.profiles.reference import has_plain_weights
from tfl2jax.quant import Conventions, Encoding, Output, Quantized, fixed_point, rounding, tables
from tfl2jax.quant.encoding import in_one_step, true_divide
from tfl2jax.quant.rounding import NO_PROMISE, Promise, Rounding

OPTIMIZED_ARM = Profile("optimized-arm")
XNNPACK_ARM = Profile("xnnpack-arm", base=OPTIMIZED_ARM)


def _on_arm(conventions: Conventions) -> Conventions:
    return replace(conventions, multiply_add=in_one_step, cast=fixed_point.arm_int32)


def _rounding_with(to: Output, narrow: Rounding) -> Output:
    return replace(to, conventions=replace(to.conventions, narrow=narrow))


def _of_product(rows: int, weights: Sequence[int]) -> Rounding:
    """Matrix products round once, but a single row has a kernel of its own."""
    is_vector = rows == 1 and weights[0] >= 4 and math.prod(weights[1:]) >= 8
    return rounding.twice_up if is_vector else rounding.once_up


def _has_several_rows(batch: Batching) -> bool:
    return math.prod(batch.shapes[batch.node.outputs[0]][:-1]) > 1


_BY_ROWS = replace(PRODUCT, per_sample=_has_several_rows)


@OPTIMIZED_ARM.overrides("FULLY_CONNECTED", "q8", has_plain_weights, _BY_ROWS)
def fully_connected(
    x: Quantized,
    w: Quantized,
    bias: Array | None,
    *,
    keep_num_dims: bool,
    asymmetric_quantize_inputs: bool,
    quantized_bias_type: str,
    kernels: Kernels,
    to: Output,
) -> Array:
    to = _rounding_with(to, _of_product(math.prod(x.shape) // max(w.shape[-1], 1), w.shape))
    return products.fully_connected(
        x,
        w,
        bias,
        keep_num_dims=keep_num_dims,
        asymmetric_quantize_inputs=asymmetric_quantize_inputs,
        quantized_bias_type=quantized_bias_type,
        kernels=kernels,
        to=to,
    )


@OPTIMIZED_ARM.overrides("CONV_2D", "q8", lambda inputs, *_: not is_grouped(inputs), _BY_ROWS)
@may_be_empty
def convolve(
    x: Quantized, w: Quantized, bias: Array | None, *, window: Window, kernels: Kernels, to: Output
) -> Array:
    rows = x.shape[0] * math.prod(window.sized(w.shape[1:3]).positions(x.codes))
    to = _rounding_with(to, _of_product(rows, w.shape))
    return convolution.convolve(x, w, bias, window=window, kernels=kernels, to=to)


def _shifting_last(
    x: Array, scale: ArrayLike, out_scale: float = 1.0, promise: Promise = NO_PROMISE
) -> Array:
    mantissa, exponent = fixed_point.split_multiplier(np.divide(scale, out_scale))
    return rounding.twice_up_by(x, mantissa, np.minimum(exponent, 0)) << np.maximum(exponent, 0)


@OPTIMIZED_ARM.overrides("DEPTHWISE_CONV_2D", "q8", facts=None)
def convolve_depthwise(
    x: Quantized, w: Quantized, bias: Array | None, *, window: Window, kernels: Kernels, to: Output
) -> Array:
    """The assembly for 3x3 filters sends ties up. Only that for int8 takes a multiplier over 1."""
    _, exponent = fixed_point.split_multiplier(x.scale * w.scale / to.encoding.scale)
    in_assembly, is_large = _suits_assembly(x.codes, w.codes, window), exponent.max() > 0
    if to.encoding.dtype == np.int8:
        to = _rounding_with(to, _shifting_last if in_assembly and is_large else rounding.twice_up)
    elif in_assembly and not is_large:
        to = _rounding_with(to, rounding.twice_up)
    return convolution.convolve_depthwise(x, w, bias, window=window, kernels=kernels, to=to)


def _suits_assembly(x: Array, w: Array, window: Window) -> bool:
    _, height, width, depth = x.shape
    is_plain = set(window.dilations) == {1} and set(window.strides) in ({1}, {2})
    if not is_plain or w.shape[1:] != (3, 3, depth) or depth % 8:
        return False
    if window.padding == "VALID":
        return True
    (top, bottom), (left, right) = window.sized((3, 3)).pads(x)
    return bool(top == bottom == left == right and (height == 1) == (width == 1))


@OPTIMIZED_ARM.overrides("HARD_SWISH", "q8", facts=by_position(8))
def hard_swish(x: Quantized, *, out: Encoding) -> Array:
    def tabulated(*, in_neon: bool) -> Array:
        rule = functools.partial(activations.hard_swish_quantized, in_neon=in_neon, out=out)
        return tables.tabulate(x, rule)

    return fixed_point.in_vectors(8, tabulated(in_neon=True), tabulated(in_neon=False))


@OPTIMIZED_ARM.overrides("SOFTMAX", "q8", facts=PER_ROW)
def softmax(x: Quantized, *, beta: float, out: Encoding, kernels: Kernels) -> Array:
    """From a table of 16-bit exponentials, and a float32 reciprocal as a fixed-point multiplier."""
    logits = np.float32(x.scale) * np.float32(beta) * -np.arange(256, dtype=np.float32)
    table = (tables.in_c("expf")(logits) * np.float32(65535)).astype(float) + 0.5
    weights = tables.look_up(table.astype(np.int32), kernels.materialize(below_top(x)))
    total = weights.sum(axis=-1, keepdims=True, dtype=np.int32).astype(np.float32)
    reciprocal = true_divide(np.float32(1), total * np.float32(out.scale))
    # Splits it into a mantissa and an exponent, from a multiple that just fits 30 bits.
    power = 30 - math.frexp(1 / (65535 * out.scale))[1]
    multiple = reciprocal * np.float32(2.0**power)
    zeros = fixed_point.leading_zeros(multiple.astype(np.int32))
    mantissa = (multiple * (1 << (zeros - 1)).astype(np.float32)).astype(np.int32)
    exponent = 32 - zeros - power
    return out.codes(rounding.twice_up_by(weights, mantissa, exponent))


OPTIMIZED_ARM.overrides("LSTM UNIDIRECTIONAL_SEQUENCE_LSTM", "qint8", facts=None, in_neon=True)(
    integer_lstm.lstm
)
OPTIMIZED_ARM.overrides("LSTM", "quint8", rounding_for=_of_product)(integer_lstm.basic_lstm)


def _optimized(op: str, variant: Variant) -> Iterator[Variant]:
    conventions = _on_arm(variant.conventions)
    if op in ("CONV_2D", "FULLY_CONNECTED") and conventions.narrow is rounding.twice_up:
        conventions = replace(conventions, narrow=rounding.once_up)
    yield replace(variant, conventions=conventions)


def _once_by_float32(
    x: Array, scale: ArrayLike, out_scale: float = 1.0, promise: Promise = NO_PROMISE
) -> Array:
    return rounding.once_up(x, rounding.float32_ratio(scale, out_scale).astype(np.float64))


def _in_xnnpack(op: str, variant: Variant) -> Iterator[Variant]:
    """MUL and the products of uint8 rescale in integers."""
    variant = replace(variant, conventions=_on_arm(variant.conventions))
    if variant.conventions.narrow is rounding.in_float32:
        schemes = variant.schemes & expanded("q8" if op == "MUL" else "quint8")
        conventions = replace(variant.conventions, narrow=_once_by_float32)
        yield replace(variant, schemes=schemes, conventions=conventions)
    yield variant


OPTIMIZED_ARM.adopt(OPTIMIZED, _optimized)
XNNPACK_ARM.overrides("QUANTIZE", "q8", xnnpack.takes_floats, ELEMENTWISE, nan_as=0)(
    xnnpack.quantize
)
XNNPACK_ARM.adopt(xnnpack.XNNPACK, _in_xnnpack)
