"""A weighted sum in each quantization scheme, for all the ops that are one."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tfl2jax.arrays import Array, is_traced
from tfl2jax.errors import InputError
from tfl2jax.kernels import Factor, per_channel
from tfl2jax.ops.registry import F, op
from tfl2jax.quant import Output, Quantized
from tfl2jax.quant.rounding import UNBOUNDED

Operand = Array | Quantized


def linear_op(name: str, channel_axis: int, ignores: str = "", **declared: Any) -> Callable[[F], F]:
    """Registers a rule for every scheme that `weighted_sum` computes."""
    ignores += " quantized_bias_type"  # The bias tensor's own type says the same.

    def register(function: F) -> F:
        for signature in (
            "float32, float32, float32? -> float32",
            f"T, T@{channel_axis}, bias int32? -> T",
        ):
            op(name, signature, T="q8", ignores=ignores, **declared)(function)
        return function

    return register


def reshaped(x: Operand, shape: Sequence[int]) -> Operand:
    if isinstance(x, Quantized):
        return Quantized(x.codes.reshape(shape), x.encoding)
    return x.reshape(shape)


def weighted_sum(
    kernel: Callable[..., Array], x: Operand, w: Operand, bias: Array | None, to: Output, depth: int
) -> Array:
    """`kernel(x, w) + bias`, where each sum has `depth` terms."""
    if bias is not None:
        bias = bias.reshape(-1)
        if bias.size * depth != math.prod(w.shape):
            raise InputError("its bias needs one entry for each output channel")
    if not isinstance(x, Quantized) or not isinstance(w, Quantized):
        return kernel(Factor(x), Factor(w), bias, finish=to.activation)
    limit = depth * x.limit * w.limit + _largest(bias)

    def requantize(sums: Array) -> Array:
        return to.codes(sums, per_channel(x.scale * w.scale, sums), limit)

    factors = Factor(x.codes, x.zero_point), Factor(w.codes, w.zero_point)
    return kernel(*factors, bias, finish=requantize)


def _largest(bias: Array | None) -> int:
    if bias is None:
        return 0
    return UNBOUNDED if is_traced(bias) else int(abs(np.asarray(bias, float)).max(initial=0))
