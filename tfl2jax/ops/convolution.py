"""Convolutions."""

import functools
import math

import numpy as np

from tfl2jax.arrays import Array
from tfl2jax.errors import InputError
from tfl2jax.kernels import Kernels, Window
from tfl2jax.ops.facts import PER_SAMPLE, SIZED_PER_SAMPLE
from tfl2jax.ops.registry import op
from tfl2jax.ops.schemes import Operand, WeightedSum, linear_op, may_be_empty
from tfl2jax.quant import Output, Quantized


@linear_op("CONV_2D", channel_axis=0)
@may_be_empty
def convolve(
    x: Operand, w: Operand, bias: Array | None, *, window: Window, kernels: Kernels, to: Output
) -> Array:
    outputs, *size, depth = w.shape
    groups, rest = divmod(x.shape[-1], depth)
    if rest or outputs % groups:
        raise InputError("its filter's channels do not divide its operand's")
    kernel = functools.partial(kernels.convolve, window=window.sized(size))
    # A hybrid filter whose scales are all equal takes LiteRT's older, symmetric path.
    by_channel = groups > 1 or (isinstance(w, Quantized) and bool(np.ptp(w.scale)))
    return WeightedSum(kernel, math.prod(size) * depth, by_channel, by_channel)(x, w, bias, to)


@linear_op("DEPTHWISE_CONV_2D", channel_axis=3, ignores="depth_multiplier")
@may_be_empty
def convolve_depthwise(
    x: Operand, w: Operand, bias: Array | None, *, window: Window, kernels: Kernels, to: Output
) -> Array:
    one, *size, outputs = w.shape
    if one != 1 or outputs % x.shape[-1]:
        raise InputError("its filter must be [1, height, width, a multiple of the channels]")
    kernel = functools.partial(kernels.depthwise, window=window.sized(size))
    return WeightedSum(kernel, math.prod(size), takes_int16=x.shape[-1] > 1)(x, w, bias, to)


@linear_op("TRANSPOSE_CONV", channel_axis=0, operands="static int32, {w}, {x}, {bias}")
def convolve_transposed(
    shape: Array,
    w: Operand,
    x: Operand,
    bias: Array | None,
    *,
    quantized_bias_type: str = "",
    window: Window,
    kernels: Kernels,
    to: Output,
) -> Array:
    # The batch and the channels follow from the operands, and some files store them wrongly.
    size, window = shape.tolist()[1:-1], window.sized(w.shape[1:-1])
    kernel = functools.partial(kernels.convolve_transposed, window=window, size=size)
    wide = quantized_bias_type != "INT32"
    return WeightedSum(kernel, math.prod(w.shape[1:]), scales_in_turn=True, wide=wide)(
        x, w, bias, to
    )


@op("CONV_3D", "T, T, T? -> T", T="float32", facts=PER_SAMPLE)
def convolve_3d(
    x: Array, w: Array, bias: Array | None, *, window: Window, kernels: Kernels, to: Output
) -> Array:
    return convolve(x, w.transpose(4, 0, 1, 2, 3), bias, window=window, kernels=kernels, to=to)


@op("CONV_3D_TRANSPOSE", "static int32, T, T, T? -> T", T="float32", facts=SIZED_PER_SAMPLE)
def convolve_3d_transposed(
    shape: Array,
    w: Array,
    x: Array,
    bias: Array | None,
    *,
    window: Window,
    kernels: Kernels,
    to: Output,
) -> Array:
    w = w.transpose(3, 0, 1, 2, 4)
    return convolve_transposed(shape, w, x, bias, window=window, kernels=kernels, to=to)
