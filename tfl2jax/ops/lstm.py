"""Float and hybrid LSTMs. Gates come in the order input, forget, cell, output."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from tfl2jax.arrays import Array
from tfl2jax.kernels import Kernels
from tfl2jax.kernels.portable import add_bias
from tfl2jax.ops import recurrent
from tfl2jax.ops.normalization import standardized
from tfl2jax.ops.recurrent import ANY_ACTIVATION, CELL_ACTIVATIONS, WEIGHTS, Projector, stacked
from tfl2jax.ops.registry import op
from tfl2jax.quant import floats

INPUT, FORGET, CELL, OUTPUT = range(4)


@dataclass(frozen=True)
class Weights:
    """Each sequence has an entry for each gate, which is `None` where the gate lacks it."""

    by_input: Sequence[Any]
    recurrent: Sequence[Any]
    peepholes: Sequence[Any]
    biases: Sequence[Any]
    projection: Any
    projection_bias: Any
    norms: Sequence[Any]

    @classmethod
    def of(cls, operands: Sequence[Any], norms: Sequence[Any] = (None,) * 4) -> "Weights":
        peepholes = *operands[8:10], None, operands[10]
        return cls(
            operands[:4],
            operands[4:8],
            peepholes,
            operands[11:15],
            operands[15],
            operands[16],
            norms,
        )

    @property
    def gates(self) -> range:
        """Without an input gate, it is one minus the forget gate."""
        return range(self.by_input[INPUT] is None, 4)

    def joined(self, by_gate: Sequence[Any]) -> Any:
        return stacked([by_gate[gate] for gate in self.gates])

    def split(self, sums: Array) -> dict[int, Array]:
        return dict(zip(self.gates, jnp.split(sums, len(self.gates), axis=-1), strict=True))


def weight_slots(matrix: str, vector: str, bias: str) -> str:
    matrices = [f"{matrix}?", *[matrix] * 3] * 2
    return ", ".join(
        [*matrices, *[f"{vector}?"] * 3, f"{bias}?", *[bias] * 3, f"{matrix}?", f"{bias}?"]
    )


_FLOAT_WEIGHTS = weight_slots(WEIGHTS, WEIGHTS, "float32")
_FLOAT = f"float32, {_FLOAT_WEIGHTS}{', state float32' * 2}{', float32?' * 4} -> float32"
BASIC: dict[str, Any] = {
    "only": {
        "kernel_type": ["BASIC"],
        "fused_activation_function": ["TANH"],
        "cell_clip": [0],
        "proj_clip": [0],
    },
    "ignores": "asymmetric_quantize_inputs",
}
"""The declaration of the oldest LSTM, which has one matrix and takes one step."""


@dataclass(frozen=True)
class FloatCell:
    weights: Weights
    project: Projector
    activation: str
    cell_clip: float
    projection_clip: float

    def run(
        self,
        x: Array,
        aux: Array | None,
        by_aux: Sequence[Any],
        hidden: Array,
        cell: Array,
        **order: bool,
    ) -> tuple[Array, Array, Array]:
        w = self.weights
        driven = self.project(x, w.joined(w.by_input))
        if w.norms[FORGET] is None:
            driven = w.joined(w.biases) + driven
        if aux is not None:
            driven = driven + self.project(aux, w.joined(by_aux))
        by_hidden, units = w.joined(w.recurrent), driven.shape[-1] // len(w.gates)

        def step(carry: tuple[Array, Array], drive: Array) -> tuple[tuple[Array, Array], Array]:
            if len(by_hidden.shape) == 1:  # A diagonal matrix.
                sums = jnp.tile(carry[0], len(w.gates)) * recurrent.real_values(by_hidden)
            else:
                sums = self.project(carry[0], by_hidden)
            hidden, cell = self._step(w.split(drive + sums), carry[1])
            return (hidden, cell), hidden

        batch = cell.size // units
        start = hidden.reshape(batch, -1), cell.reshape(batch, units)
        (last, last_cell), outputs = recurrent.over_time(
            step, start, driven, self.project.kernels, **order
        )
        return outputs, last.reshape(hidden.shape), last_cell.reshape(cell.shape)

    def _step(self, sums: dict[int, Array], cell: Array) -> tuple[Array, Array]:
        w, activation = self.weights, CELL_ACTIVATIONS[self.activation]

        def gate(which: int, cell: Array) -> Array:
            value = sums[which]
            if w.peepholes[which] is not None:
                value = value + recurrent.real_values(w.peepholes[which]) * cell
            if w.norms[which] is not None:
                value = standardized(value, -1, epsilon=1e-8)
                value = value * w.norms[which] + w.biases[which]
            return activation(value) if which == CELL else jax.nn.sigmoid(value)

        kept = gate(FORGET, cell)
        added = gate(INPUT, cell) if INPUT in sums else 1 - kept
        cell = clipped(kept * cell + added * gate(CELL, cell), self.cell_clip)
        hidden = gate(OUTPUT, cell) * activation(cell)
        if w.projection is not None:
            hidden = add_bias(self.project(hidden, w.projection), w.projection_bias)
            hidden = clipped(hidden, self.projection_clip)
        return hidden, cell


def clipped(x: Array, limit: float) -> Array:
    return floats.without_nan(x, limit).clip(-limit, limit) if limit > 0 else x


@op("LSTM", _FLOAT, only={**ANY_ACTIVATION, "kernel_type": ["FULL"]})
@op(
    "UNIDIRECTIONAL_SEQUENCE_LSTM",
    _FLOAT,
    only=ANY_ACTIVATION,
    ignores="diagonal_recurrent_tensors",
)
def lstm(
    x: Array,
    *operands: Any,
    fused_activation_function: str,
    cell_clip: float,
    proj_clip: float,
    asymmetric_quantize_inputs: bool,
    time_major: bool = True,
    kernels: Kernels,
) -> tuple[Array, Array, Array]:
    weights, project = (
        Weights.of(operands, operands[19:]),
        Projector(kernels, asymmetric_quantize_inputs),
    )
    cell = FloatCell(weights, project, fused_activation_function, cell_clip, proj_clip)
    return cell.run(x, None, (), operands[17], operands[18], time_major=time_major)


@op(
    "BIDIRECTIONAL_SEQUENCE_LSTM",
    f"float32, {_FLOAT_WEIGHTS}, {_FLOAT_WEIGHTS}{', state float32' * 4}, float32?"
    f"{f', {WEIGHTS}?' * 8} -> float32, float32?",
    only=ANY_ACTIVATION,
)
def bidirectional_lstm(
    x: Array,
    *operands: Any,
    merge_outputs: bool,
    fused_activation_function: str,
    cell_clip: float,
    proj_clip: float,
    asymmetric_quantize_inputs: bool,
    time_major: bool,
    kernels: Kernels,
) -> list[Array]:
    project, results = Projector(kernels, asymmetric_quantize_inputs), []
    for way, fed in enumerate(recurrent.directions(x, operands[38], operands[40] is not None)):
        weights, (hidden, cell) = Weights.of(operands[17 * way :]), operands[34 + 2 * way :][:2]
        run = FloatCell(weights, project, fused_activation_function, cell_clip, proj_clip).run
        results.append(
            run(
                *fed,
                operands[39 + 4 * way :],
                hidden,
                cell,
                time_major=time_major,
                reverse=bool(way),
            )
        )
    (forward, *one), (backward, *other) = results
    return [*recurrent.merged(forward, backward, merge_outputs), *one, *other]


@op("LSTM", "T, state T, T, T, state T -> T, T, T, T", T="float32", **BASIC)
def basic_lstm(
    x: Array, hidden: Array, w: Array, bias: Array, cell: Array, *, kernels: Kernels
) -> list[Array]:
    joined = jnp.concatenate([x, hidden], axis=-1)
    gates = (Projector(kernels, False)(joined, w) + bias).clip(*floats.finite_extremes(x.dtype))
    added, news, kept, shown = jnp.split(gates, 4, axis=-1)
    cell = jax.nn.sigmoid(added) * jnp.tanh(news) + jax.nn.sigmoid(kept) * cell
    hidden = jax.nn.sigmoid(shown) * jnp.tanh(cell)
    return [hidden, cell, joined, gates, hidden, cell]
