"""LSTMs in integers: 8-bit activations and weights, with 16-bit gates and cell.

Unlike other ops', their multipliers are worked out in float32.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from tfl2jax.arrays import Array
from tfl2jax.errors import InputError
from tfl2jax.ir import Graph, Node
from tfl2jax.kernels import Factor, Kernels, unchanged
from tfl2jax.ops import recurrent
from tfl2jax.ops.lstm import BASIC, CELL, FORGET, INPUT, OUTPUT, Weights, clipped, weight_slots
from tfl2jax.ops.registry import op
from tfl2jax.ops.schemes import as_factor, codes_of, range_of_sums
from tfl2jax.quant import Encoding, Quantized, Rounding, fixed_point, functions, rounding
from tfl2jax.quant.fixed_point import divide_toward_zero, multiply_16, shift_left, shift_right
from tfl2jax.quant.functions import gate_sigmoid, gate_tanh

INT16 = -(2**15), 2**15 - 1
_SIGNATURE = (
    f"qint8, {weight_slots('qint8', 'qint16', 'qint32|int32')}, state qint8, state qint16"
    f"{', qint16?' * 4} -> qint8"
)
_DECLARED: dict[str, Any] = {
    "when": lambda graph, node: len(node.intermediates) == 5,
    "only": {"fused_activation_function": ["TANH"], "kernel_type": ["FULL"]},
    "ignores": "asymmetric_quantize_inputs diagonal_recurrent_tensors",
}


def _ratio(a: Any, b: Any, divisor: Any) -> Any:
    return np.float32(a) * np.float32(b) / np.float32(divisor)


class _Rescale(NamedTuple):
    """NEON's code sends the ties of some steps up, in whole vectors of sixteen."""

    in_neon: bool

    def either(
        self, up: Callable[..., Array], away: Callable[..., Array], *operands: Any, axis: int = -1
    ) -> Array:
        rounded = away(*operands)
        return fixed_point.in_vectors(16, up(*operands), rounded, axis) if self.in_neon else rounded

    def __call__(self, x: Array, scale: Any, axis: int = -1) -> Array:
        return self.either(rounding.twice_up, rounding.twice, x, scale, axis=axis)


@dataclass(frozen=True)
class _Cell:
    weights: Weights
    kernels: Kernels
    gate_scales: list[float]
    cell_power: int
    cell_clip: int
    unprojected: Encoding
    hidden: Encoding
    projection_clip: int
    rescale: _Rescale

    def project(self, x: Quantized, w: Quantized, bias: Array | None) -> Array:
        """Into the scales of the gates."""
        gates = self.weights.gates
        divisors = np.repeat([self.gate_scales[gate] for gate in gates], w.shape[0] // len(gates))
        sums = self.kernels.matmul(as_factor(x), as_factor(w), bias, unchanged)
        promise = range_of_sums(w.shape[1], x, w, bias)
        return rounding.twice(sums, _ratio(w.scale, x.scale, divisors), promise=promise)

    def gate(self, which: int, value: Array, cell: Array) -> Array:
        w = self.weights
        if (peephole := w.peepholes[which]) is not None:
            scale = np.float32(2.0**self.cell_power * peephole.scale / self.gate_scales[which])
            value = (value + self.rescale(peephole.steps * cell, scale)).clip(*INT16)
        if w.norms[which] is not None:
            value = _normalized(value, w.norms[which], codes_of(w.biases[which]), self.rescale)
        return gate_tanh(value) if which == CELL else gate_sigmoid(value)

    def step(self, sums: dict[int, Array], cell: Array) -> tuple[Array, Array]:
        kept = self.gate(FORGET, sums[FORGET], cell)
        added = self.gate(INPUT, sums[INPUT], cell) if INPUT in sums else 32767 - kept
        news = shift_right(added * self.gate(CELL, sums[CELL], cell), 30 + self.cell_power)
        cell = clipped((shift_right(kept * cell, 15) + news).clip(*INT16), self.cell_clip)
        cell = self.kernels.materialize(cell)
        product = self.gate(OUTPUT, sums[OUTPUT], cell) * gate_tanh(cell, 15 + self.cell_power)
        return self.output(
            rounding.twice(product, np.float32(2.0**-30 / self.unprojected.scale))
        ), cell

    def output(self, steps: Array) -> Array:
        w, zero_point = self.weights, self.unprojected.zero_point
        if w.projection is None:
            return (steps + zero_point).clip(-128, 127).astype(np.int8)
        # Ahead of a projection, the zero point enters with the opposite sign.
        codes = Factor((steps - zero_point).clip(-128, 127).astype(np.int8), -zero_point)
        sums = self.kernels.matmul(
            codes, as_factor(w.projection), codes_of(w.projection_bias), unchanged
        )
        scale = _ratio(w.projection.scale, self.unprojected.scale, self.hidden.scale)
        return clipped(self.hidden.codes(self.rescale(sums, scale, axis=0)), self.projection_clip)


def cell_power(cell: Quantized) -> int:
    if (power := fixed_point.exact_log2(cell.scale)) is None or not -15 <= power <= -9:
        raise InputError("its cell's scale must be a power of two, from 2^-15 to 2^-9")
    if cell.zero_point:
        raise InputError("its cell's zero point must be 0")
    return power


def _sum_of_squares(x: Array, *, in_neon: bool) -> Array:
    """NEON's code first adds each four in 32 bits, which saturated gates overflow."""
    squares, whole = x * x, x.shape[-1] // 8 * 8
    if in_neon:
        fours = squares[..., :whole].reshape(*x.shape[:-1], whole // 4, 4).sum(-1, dtype=np.int32)
        squares = jnp.concatenate([fours, squares[..., whole:]], axis=-1)
    return squares.astype(np.int64).sum(axis=-1, keepdims=True)


def _weighted(x: Array, gain: Array, bias: Array, *, in_neon: bool) -> Array:
    """The build for Arm has 64 bits here, which shows after the squares have overflowed."""
    if not in_neon:
        return shift_right(x * gain + bias, 10)
    with jax.enable_x64(True):
        wide = x.astype(np.int64) * gain.astype(np.int64) + bias.astype(np.int64)
        up, away = ((wide + half) >> 10 for half in (512, 512 + (wide >> 63)))
        return fixed_point.in_vectors(16, up, away, -1).astype(np.int32)


def _normalized(x: Array, gain: Quantized, bias: Array, rescale: _Rescale) -> Array:
    count, least = x.shape[-1], max(1, int(10000 * np.float32(gain.scale)))
    with jax.enable_x64(True):
        wide = x.astype(np.int64)
        mean = divide_toward_zero(wide.sum(axis=-1, keepdims=True) * 1024, count)
        squares = _sum_of_squares(x, in_neon=rescale.in_neon) * (2**20 // count)
        variance = divide_toward_zero(squares - mean * mean, 2**20).astype(np.int32)
        centred = 1024 * x - mean.astype(np.int32)
    inverse = functions.inverse_root(jnp.where(variance < 1, least, variance))
    standard = rescale.either(rounding.twice_up_by, rounding.twice_by, centred, *inverse)
    scaled = _weighted(standard, gain.steps, bias, in_neon=rescale.in_neon)
    return rescale(scaled, gain.scale * 2**12).clip(*INT16)


@op("LSTM", _SIGNATURE, **_DECLARED)
@op("UNIDIRECTIONAL_SEQUENCE_LSTM", _SIGNATURE, **_DECLARED)
def lstm(
    x: Quantized,
    *operands: Any,
    cell_clip: float,
    proj_clip: float,
    time_major: bool = True,
    in_neon: bool = False,
    out: Encoding,
    graph: Graph,
    node: Node,
    kernels: Kernels,
) -> tuple[Array, Array, Array]:
    w, hidden, cell = Weights.of(operands, operands[19:]), operands[17], operands[18]
    *inner, unprojected = (Encoding.of(graph.tensors[index]) for index in node.intermediates)
    has_norms = w.norms[FORGET] is not None
    unit = _Cell(
        *(w, kernels, [gate.scale if has_norms else 2.0**-12 for gate in inner], cell_power(cell)),
        cell_clip=int(min(np.float32(cell_clip) / np.float32(cell.scale), 32767)),
        unprojected=unprojected,
        hidden=hidden.encoding,
        projection_clip=int(min(np.float32(proj_clip) / np.float32(out.scale), 127)),
        rescale=_Rescale(in_neon),
    )
    bias = None if has_norms else w.joined(list(map(codes_of, w.biases)))
    driven, by_hidden = (
        unit.project(x, w.joined(w.by_input), bias).clip(*INT16),
        w.joined(w.recurrent),
    )

    def step(carry: tuple[Array, Array], drive: Array) -> tuple[tuple[Array, Array], Array]:
        sums = drive + unit.project(Quantized(carry[0], hidden.encoding), by_hidden, None)
        # The gates' lookups go one value at a time, and so would whatever is fused with them.
        codes, new_cell = unit.step(w.split(kernels.materialize(sums.clip(*INT16))), carry[1])
        return (codes, new_cell), codes

    start = hidden.codes, cell.codes.astype(np.int32)
    (last, last_cell), outputs = recurrent.over_time(
        step, start, driven, kernels, time_major=time_major
    )
    return outputs, last, last_cell.astype(np.int16)


@op(
    "LSTM",
    "quint8, state quint8, quint8, bias int32, state qint16 -> quint8, qint16, quint8, qint16",
    **BASIC,
)
def basic_lstm(
    x: Quantized,
    hidden: Quantized,
    w: Quantized,
    bias: Array,
    cell: Quantized,
    *,
    rounding_for: Callable[[int, Sequence[int]], Rounding] = lambda *_: rounding.twice_up,
    graph: Graph,
    node: Node,
    kernels: Kernels,
) -> list[Array]:
    """Activations are in 128ths round 128, gates in Q3.12, and the cell in Q4.11."""
    joined = jnp.concatenate([x.codes, hidden.codes], axis=-1)
    sums = kernels.matmul(Factor(joined, 128), as_factor(w), bias, unchanged)
    bias_scale = Encoding.of(graph.tensors[list(node.operands)[3]]).scale
    rescale = rounding_for(math.prod(x.shape[:-1]), w.shape)
    gates = rescale(sums, 4096 * bias_scale).clip(*INT16)
    added, news, kept, shown = jnp.split(gates, 4, axis=-1)
    news = shift_right(multiply_16(gate_sigmoid(added), gate_tanh(news)), 4)
    state = (news + multiply_16(gate_sigmoid(kept), cell.steps)).clip(*INT16)
    result = multiply_16(gate_sigmoid(shown), gate_tanh(shift_left(state, 1, 32767)))
    new = [(shift_right(result, 8).clip(-128, 127) + 128).astype(np.uint8), state.astype(np.int16)]
    return [*new, joined, gates.astype(np.int16), *new]
