"""Convolutions and fully connected layers."""

import functools
import math

from tfl2jax.arrays import Array
from tfl2jax.errors import InputError
from tfl2jax.kernels import Kernels, Window
from tfl2jax.ops.schemes import Operand, linear_op, reshaped, weighted_sum
from tfl2jax.quant import Output


@linear_op("CONV_2D", channel_axis=0)
def convolve(
    x: Operand, w: Operand, bias: Array | None, *, window: Window, kernels: Kernels, to: Output
) -> Array:
    outputs, *size, depth = w.shape
    groups, rest = divmod(x.shape[-1], depth)
    if rest or outputs % groups:
        raise InputError("its filter's channels do not divide its operand's")
    kernel = functools.partial(kernels.convolve, window=window.sized(size))
    return weighted_sum(kernel, x, w, bias, to, depth=math.prod(size) * depth)


@linear_op("DEPTHWISE_CONV_2D", channel_axis=3, ignores="depth_multiplier")
def convolve_depthwise(
    x: Operand, w: Operand, bias: Array | None, *, window: Window, kernels: Kernels, to: Output
) -> Array:
    one, *size, outputs = w.shape
    if one != 1 or outputs % x.shape[-1]:
        raise InputError("its filter must be [1, height, width, a multiple of the channels]")
    kernel = functools.partial(kernels.depthwise, window=window.sized(size))
    return weighted_sum(kernel, x, w, bias, to, depth=math.prod(size))


@linear_op(
    "FULLY_CONNECTED",
    channel_axis=0,
    ignores="asymmetric_quantize_inputs",
    only={"weights_format": ["DEFAULT"], "quant_spec": [None, b""]},
)
def fully_connected(
    x: Operand, w: Operand, bias: Array | None, *, keep_num_dims: bool, kernels: Kernels, to: Output
) -> Array:
    _, depth = w.shape
    rows = x if keep_num_dims else reshaped(x, (-1, depth))
    return weighted_sum(kernels.matmul, rows, w, bias, to, depth=depth)
