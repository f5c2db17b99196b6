"""LiteRT as it comes on x86-64: XNNPACK for the nodes that it takes, else the optimized kernels."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from tfl2jax.arrays import Array, is_traced, namespace
from tfl2jax.ir import Graph, Node, Tensor
from tfl2jax.kernels import Kernels
from tfl2jax.ops import images, products, reductions
from tfl2jax.ops.facts import ELEMENTWISE, PER_SAMPLE, PRODUCT, TABULATED
from tfl2jax.ops.schemes import WeightedSum
from tfl2jax.profiles.optimized import OPTIMIZED
from tfl2jax.profiles.profile import Profile
from tfl2jax.quant import Blocks, Conventions, Encoding, Output, Quantized, hybrid, rounding, tables
from tfl2jax.quant.encoding import without_gradient

XNNPACK = Profile("xnnpack", base=OPTIMIZED)


def _ratio(x: Tensor | Quantized | Encoding, out: Tensor | Encoding) -> Any:
    a, b = (np.float32((Encoding.of(t) if isinstance(t, Tensor) else t).scale) for t in (x, out))
    with np.errstate(all="ignore"):
        return a / b


def _keeps_type(inputs: Sequence[Any], out: Tensor, _: Node) -> bool:
    return bool(inputs[0].type == out.type and max(len(t.shape) for t in inputs) <= 6)


def _can_pack(constants: Sequence[Tensor | None]) -> bool:
    """Weights and a bias are packed ahead of time, and an integer bias must declare its scale."""
    return all(
        tensor.is_constant and (tensor.type != "int32" or tensor.is_quantized)
        for tensor in filter(None, constants)
    )


def _pads_gaps(w: Tensor, node: Node) -> bool:
    strides = [node.options[f"stride_{axis}"] for axis in "hw"]
    return node.options["padding"] == "SAME" and any(map(operator.lt, w.shape[1:3], strides))


def _takes_convolution(inputs: Sequence[Any], out: Tensor, node: Node) -> bool:
    is_transposed, is_depthwise = node.op == "TRANSPOSE_CONV", node.op == "DEPTHWISE_CONV_2D"
    x, w, *bias = (inputs[2], inputs[1], *inputs[3:]) if is_transposed else inputs
    multiplier = node.options.get("depth_multiplier", 1)
    return bool(
        _can_pack([w, *bias])
        and len(x.shape) == len(out.shape) == 4
        and (
            w.type == x.type == out.type
            or ((w.type, x.type) == ("int8", "float32") and not is_depthwise)
        )
        and multiplier > 0
        and w.shape[-1] % multiplier == 0
        and (not is_transposed or (inputs[0].is_constant and not _pads_gaps(w, node)))
    )


def _takes_dense(inputs: Sequence[Any], out: Tensor, _: Node) -> bool:
    x, w, *bias = inputs
    filters = Encoding.of(w)
    return bool(
        _can_pack([w, *bias])
        and x.type == out.type
        and (x.type == "uint8") == (w.type == "uint8")
        and w.shape[-1] % {"int4": 2, "int2": 4}.get(w.type, 1) == 0
        and (w.type != "int2" or np.size(filters.scale) == w.shape[0])
        and not (w.type == x.type == "int8" and np.any(filters.zero_point))
        and not w.sparsity
        and not w.block_quantization
    )


def _takes_blocks(inputs: Sequence[Any], *_: object) -> bool:
    _, w, *bias = inputs
    blocks = w.block_quantization
    return bool(
        blocks and blocks.block_size % 32 == 0 and w.type == "int4" and _can_pack([w, *bias])
    )


@XNNPACK.overrides("FULLY_CONNECTED", "hybrid", _takes_blocks, facts=PRODUCT)
def dense_in_blocks(
    x: Array,
    w: Blocks,
    bias: Array | None,
    *,
    keep_num_dims: bool,
    asymmetric_quantize_inputs: bool,
    graph: Graph,
    node: Node,
    kernels: Kernels,
    to: Output,
) -> Array:
    """It packs the scales as bfloat16, and leaves a layer with a negative one to LiteRT."""
    scales = w.scales.astype(np.float32)
    is_taken = (scales >= 0).all()
    if is_traced(scales):  # XLA may skip a cast to bfloat16 and back, but never this.
        packed = lax.reduce_precision(scales, exponent_bits=8, mantissa_bits=7)
    else:
        packed = scales.astype(jnp.bfloat16).astype(np.float32)

    def quantize_row(row: Array, *, asymmetric: bool) -> hybrid.Group:
        ways = hybrid.quantize_group_to_even, hybrid.quantize_group
        groups = (way(row, asymmetric=asymmetric) for way in ways)
        return hybrid.Group(*map(functools.partial(jnp.where, is_taken), *groups))

    return products.fully_connected_in_blocks(
        x,
        replace(w, scales=namespace(scales).where(is_taken, packed, scales)),
        bias,
        keep_num_dims=keep_num_dims,
        asymmetric_quantize_inputs=asymmetric_quantize_inputs,
        graph=graph,
        node=node,
        kernels=kernels,
        to=replace(to, conventions=Conventions(on_the_fly=quantize_row)),
    )


def _takes_product(inputs: Sequence[Any], out: Tensor, _: Node) -> bool:
    b = Encoding.of(inputs[1])
    is_plain = b.axis is None and not b.zero_point
    return b.dtype == np.int8 and (is_plain or out.type == "float32")


def _is_pointwise(inputs: Sequence[Any], out: Tensor, node: Node) -> bool:
    is_dense = inputs[1].shape[1:] == (1, 1, *inputs[0].shape[-1:])
    is_unstrided = node.options["stride_h"] == node.options["stride_w"] == 1
    return _takes_convolution(inputs, out, node) and is_dense and is_unstrided


@XNNPACK.overrides("CONV_2D", "hybrid", _is_pointwise, facts=PRODUCT)
def convolve_pointwise(
    x: Array, w: Quantized, bias: Array | None, *, kernels: Kernels, to: Output
) -> Array:
    """It runs as a dense layer, so each pixel is quantized by itself."""
    outputs, *_, depth = w.shape
    to = replace(to, conventions=Conventions(on_the_fly=hybrid.quantize_group_to_even))
    matrix = Quantized(w.codes.reshape(outputs, depth), w.encoding)
    rows = WeightedSum(kernels.matmul, depth)(x.reshape(-1, depth), matrix, bias, to)
    return rows.reshape(*x.shape[:-1], outputs)


for _ops, _when in (
    ("CONV_2D DEPTHWISE_CONV_2D TRANSPOSE_CONV", _takes_convolution),
    ("FULLY_CONNECTED", _takes_dense),
    ("BATCH_MATMUL", _takes_product),
):
    XNNPACK.add(_ops, "q8", _when, narrow=rounding.in_float32, bounds_to_even=True)
    XNNPACK.add(_ops, "hybrid", _when, on_the_fly=hybrid.quantize_group_to_even)


def _takes_sum(inputs: Sequence[Any], out: Tensor, node: Node) -> bool:
    return _keeps_type(inputs, out, node) and all(2**-10 <= _ratio(x, out) < 2**8 for x in inputs)


@XNNPACK.overrides("ADD", "q8", _takes_sum, combine=operator.add, facts=ELEMENTWISE)
@XNNPACK.overrides("SUB", "q8", _takes_sum, combine=operator.sub, facts=ELEMENTWISE)
def add(
    a: Quantized, b: Quantized, *, combine: Callable[[Array, Array], Array], to: Output
) -> Array:
    """Multipliers of 21 bits, and one rounding with ties up."""
    ratios = [_ratio(x, to.encoding) for x in (a, b)]
    shift = 21 - math.frexp(max(ratios))[1]
    first, second = (np.int32(np.rint(ratio * 2**shift)) for ratio in ratios)
    steps = (combine(a.steps * first, b.steps * second) + (1 << (shift - 1))) >> shift
    return to.encoding.codes(steps, to.encoding.bounds_to_even(to.activation))


def _takes_multiplication(inputs: Sequence[Any], out: Tensor, node: Node) -> bool:
    ratio = _ratio(inputs[0], out) * Encoding.of(inputs[1]).scale
    return _keeps_type(inputs, out, node) and bool(2**-16 <= ratio < 2**8)


XNNPACK.add("MUL", "q8", _takes_multiplication, narrow=rounding.in_float32, bounds_to_even=True)


def _takes_rescaling(inputs: Sequence[Any], out: Tensor, node: Node) -> bool:
    slopes = 1, node.options.get("alpha", 1)
    return _keeps_type(inputs, out, node) and all(
        2**-8 <= abs(_ratio(inputs[0], out) * slope) <= 2**7 for slope in slopes
    )


@XNNPACK.overrides("QUANTIZE", "q8", _takes_rescaling, facts=ELEMENTWISE)
def requantize(x: Quantized, *, out: Encoding) -> Array:
    """A multiplier of 15 bits, none of them finer than 2**-15, and one rounding with ties up."""
    ratio = _ratio(x, out)
    shift = 15 - max(math.frexp(ratio)[1], 0)
    multiplier = np.int32(np.rint(ratio * 2**shift))
    return out.codes((x.steps * multiplier + (1 << (shift - 1))) >> shift)


@XNNPACK.overrides("LEAKY_RELU", "q8", _takes_rescaling, facts=ELEMENTWISE)
def leaky_relu(x: Quantized, *, alpha: float, out: Encoding) -> Array:
    """By whole 256ths, with ties up."""
    above, below = (np.int32(np.rint(256 * (_ratio(x, out) * np.float32(n)))) for n in (1, alpha))
    return out.codes((x.steps * namespace(x.codes).where(x.steps < 0, below, above) + 128) >> 8)


def takes_floats(inputs: Sequence[Any], out: Tensor, _: Node) -> bool:
    return bool(inputs[0].type == "float32" and Encoding.of(out).axis is None)


@XNNPACK.overrides("QUANTIZE", "q8", takes_floats, facts=ELEMENTWISE)
def quantize(x: Array, *, saturate: bool = False, nan_as: float = np.inf, out: Encoding) -> Array:
    if saturate:  # The edge that `float_io` adds is ours, and not the runtime's.
        return out.quantize(without_gradient(x), saturate=True)
    x = namespace(x).where(x == x, without_gradient(x), np.float32(nan_as))
    return out.codes(rounding.in_float32(x, 1, out.scale))


XNNPACK.add("DEQUANTIZE", "q8")


def _from_real(steps: Array, out: Encoding) -> Array:
    """The zero point has joined before the rounding, so it moves the ties."""
    return replace(out, zero_point=0).codes(rounding.in_float32(steps, 1))


@XNNPACK.overrides(
    "LOGISTIC",
    "q8",
    _keeps_type,
    function=lambda v: 1 / (1 + np.exp(-v.astype(float))),
    facts=TABULATED,
)
@XNNPACK.overrides("TANH", "q8", _keeps_type, function=tables.in_c("tanhf"), facts=TABULATED)
@XNNPACK.overrides(
    "ELU",
    "qint8",
    _keeps_type,
    function=lambda v: np.where(v < 0, tables.in_c("expm1f")(v), v),
    facts=TABULATED,
)
def through_table(
    x: Quantized, *, function: tables.HostFunction, out: Encoding, conventions: Conventions
) -> Array:
    def entries(x: Quantized) -> Array:
        real, gain = function(x.real).astype(np.float32), 1 / np.float32(out.scale)
        return _from_real(conventions.multiply_add(real, gain, np.float32(out.zero_point)), out)

    return tables.tabulate(x, entries)


def _takes_reduction(inputs: Sequence[Any], out: Tensor, node: Node) -> bool:
    axes = inputs[1]
    is_listed = axes.is_constant and axes.type == "int32" and 0 < math.prod(axes.shape) <= 6
    return bool(_keeps_type(inputs, out, node) and is_listed and inputs[0].shape)


@XNNPACK.overrides("SUM", "q8", _takes_reduction, is_mean=False, facts=PER_SAMPLE)
@XNNPACK.overrides("MEAN", "q8", _takes_reduction, is_mean=True, facts=PER_SAMPLE)
def total(
    x: Quantized,
    axes: Array,
    *,
    keep_dims: bool,
    is_mean: bool,
    kernels: Kernels,
    out: Encoding,
    conventions: Conventions,
) -> Array:
    resolved = reductions.resolve_axes(axes, len(x.shape))
    count = np.float32(max(math.prod(x.shape[axis] for axis in resolved), 1))
    scale = _ratio(x, out) * (1 / count if is_mean else np.float32(1))
    multiply_add = conventions.multiply_add
    offset = multiply_add(-count * np.float32(x.zero_point), scale, np.float32(out.zero_point))
    sums = reductions.total_of_codes(x, resolved, keep_dims, kernels)
    return _from_real(multiply_add(sums.astype(np.float32), scale, offset), out)


def _takes_image(inputs: Sequence[Any], out: Tensor, _: Node) -> bool:
    return bool(inputs[1].is_constant and len(inputs[0].shape) == len(out.shape) == 4)


@XNNPACK.overrides("RESIZE_BILINEAR", "q8", _takes_image, facts=PER_SAMPLE)
def resize(
    x: Array, size: Array, *, align_corners: bool, half_pixel_centers: bool, kernels: Kernels
) -> Array:
    """Float32 positions, weights in 2048ths, and one rounding with ties up."""
    values = x
    for axis in images.axes_of(x, size, align_corners, half_pixel_centers):
        scale = operator.truediv(*(span.astype(np.float32) for span in axis.spans))
        offset = scale / 2 - np.float32(0.5) if half_pixel_centers else np.float32(0)
        position = (axis.xp.arange(axis.new_size, dtype=np.float32) * scale + offset).clip(
            0, axis.size - 1
        )
        before, values = position.astype(np.int32), kernels.materialize(values)
        weight = axis.along(axis.xp.rint(position % 1 * 2048).astype(np.int32))
        first, second = (axis.take(values, i).astype(np.int32) for i in (before, before + 1))
        values = (first << 11) + (second - first) * weight
    return ((values + 2**21) >> 22).astype(x.dtype)


XNNPACK.add_for_floats(
    "ADD SUB MUL DIV CONV_2D DEPTHWISE_CONV_2D TRANSPOSE_CONV FULLY_CONNECTED AVERAGE_POOL_2D "
    "MAX_POOL_2D",
    keeps_infinities=True,
)
