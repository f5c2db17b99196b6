"""Plain recurrent layers and SVDF, and what all recurrent ops share."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from tfl2jax.arrays import Array, namespace
from tfl2jax.kernels import Factor, Kernels, unchanged
from tfl2jax.kernels.portable import add_bias
from tfl2jax.ops.registry import op
from tfl2jax.ops.schemes import Operand, WeightedSum, as_factor, codes_of, range_of_sums
from tfl2jax.quant import Activation, Output, Quantized, floats
from tfl2jax.quant.encoding import ACTIVATIONS

SEQUENCE_OPS = tuple(
    f"{way}DIRECTIONAL_SEQUENCE_{cell}" for way in ("UNI", "BI") for cell in ("RNN", "LSTM")
)

WEIGHTS = "float32|qint8"


def _rectified(bounds: Activation, x: Array) -> Array:
    """In a recurrent op, a ReLU takes NaN to its lower bound."""
    return bounds(x if bounds.low is None else floats.without_nan(x, bounds.low))


CELL_ACTIVATIONS: dict[str, Any] = {
    **{name: functools.partial(_rectified, bounds) for name, bounds in ACTIVATIONS.items()},
    "TANH": jnp.tanh,
    "SIGN_BIT": lambda x: jnp.signbit(x).astype(x.dtype),
}
ANY_ACTIVATION = {"fused_activation_function": list(CELL_ACTIVATIONS)}


def real_values(w: Operand) -> Array:
    return w.real if isinstance(w, Quantized) else w


@dataclass(frozen=True)
class Projector:
    """Multiplies floats by float or hybrid weights."""

    kernels: Kernels
    asymmetric: bool

    def __call__(self, x: Array, w: Operand) -> Array:
        rows = x.reshape(-1, x.shape[-1])
        if isinstance(w, Quantized):
            sums = WeightedSum(self.kernels.matmul, w.shape[1], self.asymmetric).hybrid(rows, w)
        else:
            sums = self.kernels.matmul(Factor(rows), Factor(w), None, unchanged)
        return sums.reshape(*x.shape[:-1], w.shape[0])


def stacked(parts: Sequence[Any]) -> Any:
    """Several gates' weights as one matrix, for one product a step. `None` is left out."""
    parts = [part for part in parts if part is not None]
    if not parts:
        return None
    values = list(map(codes_of, parts))
    joined = namespace(*values).concatenate(values)
    if not isinstance(parts[0], Quantized):
        return joined
    scale, zero_point = (
        np.concatenate([np.full(len(part.codes), getattr(part, name)) for part in parts])
        for name in ("scale", "zero_point")
    )
    offset = zero_point.astype(np.int32) if zero_point.any() else 0
    return Quantized(joined, replace(parts[0].encoding, scale=scale, zero_point=offset, axis=0))


def over_time(
    step: Callable[[Any, Array], tuple[Any, Array]],
    carry: Any,
    driven: Array,
    kernels: Kernels,
    *,
    time_major: bool,
    reverse: bool = False,
) -> tuple[Any, Array]:
    """Runs a cell over `[time, batch, _]` or `[batch, time, _]`, or once over `[batch, _]`."""
    if driven.ndim == 2:
        return step(carry, driven)
    carry, outputs = kernels.scan(
        step, carry, driven if time_major else driven.swapaxes(0, 1), reverse=reverse
    )
    return carry, outputs if time_major else outputs.swapaxes(0, 1)


def directions(
    x: Array, aux: Array | None, has_aux_weights: bool
) -> list[tuple[Array, Array | None]]:
    """Each direction's operands. Without weights of its own, `aux` feeds the backward one."""
    return [(x, aux), (x, aux)] if has_aux_weights or aux is None else [(x, None), (aux, None)]


def merged(forward: Array, backward: Array, merge_outputs: bool) -> list[Array]:
    return [jnp.concatenate([forward, backward], axis=-1)] if merge_outputs else [forward, backward]


_CELL = f"{WEIGHTS}, {WEIGHTS}, float32, state float32"


@op("RNN", f"float32, {_CELL} -> float32", only=ANY_ACTIVATION)
@op("UNIDIRECTIONAL_SEQUENCE_RNN", f"float32, {_CELL} -> float32", only=ANY_ACTIVATION)
def rnn(
    x: Array,
    w: Operand,
    recurrent: Operand,
    bias: Array,
    hidden: Array,
    aux: Array | None = None,
    aux_weights: Operand | None = None,
    *,
    reverse: bool = False,
    fused_activation_function: str,
    asymmetric_quantize_inputs: bool,
    time_major: bool = True,
    kernels: Kernels,
) -> tuple[Array, Array]:
    project = Projector(kernels, asymmetric_quantize_inputs)
    driven = bias + project(x, w)
    if aux is not None and aux_weights is not None:
        driven = driven + project(aux, aux_weights)

    def step(hidden: Array, drive: Array) -> tuple[Array, Array]:
        hidden = CELL_ACTIVATIONS[fused_activation_function](drive + project(hidden, recurrent))
        return hidden, hidden

    return over_time(step, hidden, driven, kernels, time_major=time_major, reverse=reverse)[::-1]


@op(
    "BIDIRECTIONAL_SEQUENCE_RNN",
    f"float32, {_CELL}, {_CELL}, float32?, {WEIGHTS}?, {WEIGHTS}? -> float32, float32?",
    only=ANY_ACTIVATION,
)
def bidirectional_rnn(
    x: Array,
    *operands: Any,
    merge_outputs: bool,
    fused_activation_function: str,
    asymmetric_quantize_inputs: bool,
    time_major: bool,
    kernels: Kernels,
) -> list[Array]:
    aux, *aux_weights = operands[8:]
    (forward, one), (backward, other) = (
        rnn(
            *(fed, *operands[4 * way : 4 * way + 4], fed_aux, aux_weights[way]),
            reverse=bool(way),
            fused_activation_function=fused_activation_function,
            asymmetric_quantize_inputs=asymmetric_quantize_inputs,
            time_major=time_major,
            kernels=kernels,
        )
        for way, (fed, fed_aux) in enumerate(directions(x, aux, aux_weights[0] is not None))
    )
    return [*merged(forward, backward, merge_outputs), one, other]


def _remembered(memory: Array, newest: Array, kernels: Kernels) -> Array:
    """`[batch, filters * time]`, moved on by one step: all at once, as each filter's is short."""
    moved = kernels.materialize(jnp.roll(memory.reshape(newest.shape[0], -1), -1, axis=1))
    by_filter = moved.reshape(*newest.shape, -1)
    starts = np.int32([0, 0, by_filter.shape[-1] - 1])
    updated = lax.dynamic_update_slice(by_filter, newest[..., None], list(starts))
    return updated.reshape(moved.shape)


def _filtered(recent: Array, by_time: Array, rank: int, kernels: Kernels) -> Array:
    products = kernels.materialize(recent * by_time.reshape(1, -1))
    return products.reshape(recent.shape[0], len(by_time) // rank, -1).sum(-1, products.dtype)


@op(
    "SVDF",
    f"float32, {WEIGHTS}, {WEIGHTS}, float32?, state float32 -> float32",
    only=ANY_ACTIVATION,
)
def svdf(
    x: Array,
    by_feature: Operand,
    by_time: Operand,
    bias: Array | None,
    memory: Array,
    *,
    rank: int,
    fused_activation_function: str,
    asymmetric_quantize_inputs: bool,
    kernels: Kernels,
) -> tuple[Array, Array]:
    newest = Projector(kernels, asymmetric_quantize_inputs)(x, by_feature)
    recent = _remembered(memory, newest, kernels)
    sums = add_bias(_filtered(recent, real_values(by_time), rank, kernels), bias)
    return CELL_ACTIVATIONS[fused_activation_function](sums), recent.reshape(memory.shape)


@op(
    "SVDF",
    "qint8, qint8, T, qint32|int32?, state T -> qint8",
    T="qint16 qint8",
    ignores="asymmetric_quantize_inputs",
)
def svdf_quantized(
    x: Quantized,
    by_feature: Quantized,
    by_time: Quantized,
    bias: Operand | None,
    memory: Quantized,
    *,
    rank: int,
    fused_activation_function: str,
    kernels: Kernels,
    to: Output,
) -> tuple[Array, Array]:
    """LiteRT demands a fused ReLU here, and never applies it."""
    to = replace(to, activation=ACTIVATIONS["NONE"])
    features = kernels.matmul(as_factor(x), as_factor(by_feature), None, unchanged)
    limit = range_of_sums(by_feature.shape[1], x, by_feature).limit
    newest = replace(to, encoding=memory.encoding).codes(
        features, x.scale * by_feature.scale, limit
    )
    recent = _remembered(memory.codes, newest, kernels)
    sums = _filtered(memory.encoding.steps(recent), by_time.steps, rank, kernels)
    sums = add_bias(sums, codes_of(bias))
    return to.codes(sums, memory.scale * by_time.scale), recent.reshape(memory.shape)
