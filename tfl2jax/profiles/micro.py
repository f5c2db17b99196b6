"""TFLite Micro's portable kernels, most of which are the reference ones."""

import functools
import operator
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from tfl2jax.arrays import Array
from tfl2jax.kernels import Kernels, unchanged
from tfl2jax.ops import (
    binary,
    conversions,
    integer_lstm,
    normalization,
    ranking,
    recurrent,
    reductions,
)
from tfl2jax.ops.facts import ELEMENTWISE, PER_ROW, TABULATED
from tfl2jax.ops.lstm import CELL, FORGET, INPUT, OUTPUT, Weights, clipped
from tfl2jax.ops.schemes import as_factor, codes_of
from tfl2jax.profiles.profile import Profile, Variant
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

MICRO = Profile("micro")

MICRO.add(
    "AVERAGE_POOL_2D CONV_2D DEPTHWISE_CONV_2D BATCH_MATMUL ABS LEAKY_RELU PRELU RELU MEAN SUM",
    "qint8 qint16",
)
MICRO.add(
    "ADD SUB SQUARED_DIFFERENCE ELU HARD_SWISH RSQRT LOG_SOFTMAX L2_NORMALIZATION SVDF "
    "TRANSPOSE_CONV EQUAL NOT_EQUAL LESS LESS_EQUAL GREATER GREATER_EQUAL RESIZE_BILINEAR",
    "qint8",
)
MICRO.add("LOGISTIC TANH", "qint16")
MICRO.add("CUSTOM:PosenetDecoderOp", "quint8")
MICRO.add("QUANTIZE", "q qint32")
MICRO.add("FULLY_CONNECTED", "qint8 qint16", lambda inputs, *_: not inputs[1].sparsity)
MICRO.add("MUL", "qint8 qint16", lambda inputs, out, _: inputs[0].type == out.type)
MICRO.add("SOFTMAX", "qint8 qint16", lambda inputs, *_: inputs[0].type == "int8")
MICRO.add("DEQUANTIZE", "q", lambda inputs, *_: inputs[0].quantization.axis is None)
MICRO.overrides("ADD", "qint16", combine=operator.add, facts=ELEMENTWISE)(binary.add_on_one_scale)
MICRO.overrides("SUB", "qint16", combine=operator.sub, facts=ELEMENTWISE)(binary.add_on_one_scale)
MICRO.overrides("DIV", "qint8", shift_wraps=True, facts=ELEMENTWISE)(binary.divide_quantized)
MICRO.overrides("SOFTMAX", "qint16", tables_in=np.float32, facts=PER_ROW)(
    normalization.softmax_16_bit
)

# For the rest of these its kernels give wrong values.
MICRO.add(
    "TRANSPOSE_CONV",
    "qint16",
    lambda inputs, *_: all(bias.type != "int32" for bias in inputs[3:] if bias),
    narrow=rounding.by_15_bits,
)
MICRO.add(
    "RELU6", "qint8 qint16", lambda inputs, out, _: inputs[0].quantization == out.quantization
)
MICRO.add(
    "SPACE_TO_BATCH_ND",
    "qint8",
    lambda _, out, __: not out.quantization or not out.quantization.zero_point,
)


def position_of_extremum(x: Array, axis: Array, *, largest: bool, out: Encoding) -> Array:
    """Nothing compares as better than a NaN in the first place."""
    first = jnp.take(x, 0, axis.item())
    position = ranking.first_largest(x, normalize_axis_index(axis.item(), x.ndim), largest=largest)
    return jnp.where(first == first, position, 0).astype(out.dtype)


def extremum(x: Array, axes: Array, *, keep_dims: bool, method: str) -> Array:
    start = floats.finite_extremes(x.dtype)[method == "min"]
    resolved = reductions.resolve_axes(axes, x.ndim)
    return reductions.extremum_from(start, x, resolved, keep_dims, method)


MICRO.add_for_floats("ARG_MAX", functools.partial(position_of_extremum, largest=True))
MICRO.add_for_floats("ARG_MIN", functools.partial(position_of_extremum, largest=False))
MICRO.add_for_floats("REDUCE_MAX", functools.partial(extremum, method="max"))
MICRO.add_for_floats("REDUCE_MIN", functools.partial(extremum, method="min"))
MICRO.add_for_floats("CAST", functools.partial(conversions.cast, nan_is_highest=False))
MICRO.add_for_floats("ADD_N", keeps_infinities=True)


@MICRO.overrides("LOGISTIC", "qint8", is_tanh=False, facts=TABULATED)
@MICRO.overrides("TANH", "qint8", is_tanh=True, facts=TABULATED)
def sigmoid_8_bit(x: Quantized, *, is_tanh: bool, to: Output) -> Array:
    """In fixed point, from Q4.27, where LiteRT has a table of floats."""

    def entries(x: Quantized) -> Array:
        mantissa, exponent = fixed_point.split_multiplier(x.scale * 2**27)
        saturates = abs(x.steps) >= np.floor(15 * 2.0 ** (27 - int(exponent)))
        fine = rounding.twice_by(x.steps * ~saturates, mantissa, exponent)
        result = (functions.tanh if is_tanh else functions.sigmoid)(fine, 4, functions.LONG)
        steps = np.where(
            saturates, 256 * np.sign(x.steps), fixed_point.shift_right(result, 23 + is_tanh)
        )
        return to.codes_from_nominal(steps, *((1 / 128, 0) if is_tanh else (1 / 256, -128)))

    return tables.tabulate(x, entries)


def _is_plain_lstm(inputs: Sequence[Any], *_: object) -> bool:
    """With an input gate, and without peepholes, a projection or layer norms."""
    return bool(inputs[1]) and not any([*inputs[9:12], *inputs[16:18], *inputs[20:]])


@MICRO.overrides("UNIDIRECTIONAL_SEQUENCE_LSTM", "qint8", _is_plain_lstm)
def lstm(
    x: Quantized,
    *operands: Any,
    cell_clip: float,
    time_major: bool,
    kernels: Kernels,
    conventions: Conventions,
) -> tuple[Array, Array, Array]:
    """Built from the stand-alone ops: dense layers, the int16 activations, and MUL."""
    w, hidden, cell = Weights.of(operands), operands[17], operands[18]
    limit, power = int(min(cell_clip / cell.scale, 32767)), integer_lstm.cell_power(cell)

    def saturated(values: Array) -> Array:
        return values.clip(*integer_lstm.INT16)

    def dense(x: Quantized, w: Quantized, bias: Array | None) -> Array:
        sums = kernels.matmul(as_factor(x), as_factor(w), bias, unchanged)
        return saturated(conventions.narrow(sums, x.scale * w.scale, 2.0**-12))

    def product(a: Array, b: Array, scale: float, out_scale: float) -> Array:
        return conventions.narrow(a * b, 2.0**-15 * scale, out_scale)

    def step(carry: tuple[Array, Array], drive: Array) -> tuple[tuple[Array, Array], Array]:
        sums = w.split(
            3 * saturated(drive + dense(Quantized(carry[0], hidden.encoding), by_hidden, None))
        )
        added, kept, shown = (
            functions.table_sigmoid(sums[gate]) for gate in (INPUT, FORGET, OUTPUT)
        )
        news = saturated(product(added, functions.table_tanh(sums[CELL]), 2.0**-15, cell.scale))
        state = clipped(saturated(product(kept, carry[1], cell.scale, cell.scale) + news), limit)
        left, right = max(12 + power, 0), max(-12 - power, 0)
        squashed = functions.table_tanh(((3 * state << left) + (1 << right >> 1)) >> right)
        codes = hidden.encoding.codes(product(shown, squashed, 2.0**-15, hidden.scale))
        return (codes, state), codes

    driven = dense(x, w.joined(w.by_input), w.joined(list(map(codes_of, w.biases))))
    start, by_hidden = (hidden.codes, cell.codes.astype(np.int32)), w.joined(w.recurrent)
    (last, last_cell), outputs = recurrent.over_time(
        step, start, driven, kernels, time_major=time_major
    )
    return outputs, last, last_cell.astype(np.int16)


MICRO_SINGLE_ROUNDING = Profile("micro-single-rounding")
"""What its Make and CMake builds give by default, with CMSIS-NN or without."""

_CHECKED_WITH_ONE_ROUNDING = """ABS ADD AVERAGE_POOL_2D BATCH_MATMUL CONV_2D DEPTHWISE_CONV_2D
DEQUANTIZE ELU FULLY_CONNECTED HARD_SWISH LEAKY_RELU LOGISTIC MUL PRELU QUANTIZE RELU RELU6 SOFTMAX
SQUARED_DIFFERENCE SUB SUM SVDF TANH TRANSPOSE_CONV UNIDIRECTIONAL_SEQUENCE_LSTM""".split()


def _rounding_once(op: str, variant: Variant) -> Iterator[Variant]:
    conventions = variant.conventions
    if conventions.narrow is rounding.twice:
        conventions = replace(conventions, narrow=rounding.once_up)
    if op in _CHECKED_WITH_ONE_ROUNDING:
        yield replace(variant, conventions=conventions)


MICRO_SINGLE_ROUNDING.overrides("MEAN", "qint8 qint16", facts=None, rescale=rounding.once_up_by)(
    reductions.mean_quantized
)
MICRO_SINGLE_ROUNDING.adopt(MICRO, _rounding_once)
