"""Refits a model's activations to the values that they take on some samples, with no rounding.

Rare extremes make every step coarse, and some models do better without them. Whether this one does
is measured: each choice of ranges runs in integers, and its last layers are held against the real
ones. The mean error that is left there goes into their biases.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from tfl2jax.arrays import Array
from tfl2jax.calling import datasets
from tfl2jax.errors import InputError
from tfl2jax.ir import TensorId
from tfl2jax.model import blueprint as blueprints
from tfl2jax.model import editing, weights
from tfl2jax.model.blueprint import Blueprint
from tfl2jax.model.plan import Plan
from tfl2jax.model.specs import TensorSpec
from tfl2jax.passes import refitting, schedule
from tfl2jax.runtime import chunks
from tfl2jax.runtime.runner import Runner

_SAMPLES_AT_A_TIME = 8
"""Every activation of each is held."""
_CLIPPED_SHARES = 0, 1e-4, 1e-3
_MOST_TRIAL_BYTES = 2**27

Inputs = dict[int, Any]
"""Real values for a few samples, by the index of each input."""
Ranges = dict[TensorId, refitting.Range]


def calibrated(runner: Runner, samples: Any) -> bytes:
    """The file, with the runner's weights and with ranges that fit the samples."""
    calibration = _Calibration(runner)
    choices = calibration.ranges(_batches(runner.plan, samples))
    errors = list(map(calibration.errors, choices))
    best = min(range(len(choices)), key=lambda n: sum(map(_spread, errors[n])))
    return calibration.saved(choices[best], errors[best])


def _spread(errors: NDArray[Any]) -> float:
    """By the fourth power, so that a rare clipped peak, such as a detection, weighs much."""
    return float(((errors - errors.mean(axis=0)) ** 4).mean())


class _Calibration:
    def __init__(self, runner: Runner):
        self.plan = plan = runner.plan
        self.blueprint, self.leaves = editing.in_float(plan.blueprint, runner.leaves)
        stored = self.blueprint.stored.graphs[plan.graph.index]
        written = {index for node in plan.graph.nodes for index in node.outputs}
        self.observed = tuple(
            index
            for index, tensor in enumerate(stored.tensors)
            if index in written and tensor.is_quantized and tensor.dtype.itemsize <= 2
        )
        if not self.observed:
            raise InputError(
                "This model has no quantized activations, so there is nothing to calibrate."
            )
        ordered = schedule.schedule(self.blueprint.stored, stored, keep_all_state=True)
        heads = {} if plan.is_streaming else refitting.heads(ordered)
        self.heads = {index: bias for index, bias in heads.items() if index in self.observed}
        self.inner = refitting.upstream(ordered, self.heads)
        self.trials: list[tuple[Inputs, list[Array]]] = []
        """The first samples, with the real results of the heads."""

    def _at(self, index: int) -> TensorId:
        return TensorId(self.plan.graph.index, index)

    def _run(
        self, model: tuple[Blueprint, Sequence[Array]], outputs: Sequence[int], batches: Any
    ) -> Iterator[tuple[Inputs, list[Array]]]:
        settings = replace(self.plan.settings, outputs=tuple(outputs), float_io=True)
        runner = Runner(Plan(model[0], settings), model[1])
        state = runner.initial_state()
        for batch in batches:
            inputs = [batch.get(spec.index) for spec in runner.plan.inputs]
            if runner.plan.is_streaming:
                results, after, _ = chunks.scan(runner.direct, state, inputs)
                state = after or {}
            else:
                results = chunks.map_batch(runner.direct, inputs)
            yield batch, jax.tree.map(np.asarray, results)

    def ranges(self, batches: Iterator[Inputs]) -> list[Ranges]:
        """For each clipped share. Heads, and what follows them, are never clipped."""
        shares, room = _CLIPPED_SHARES if self.heads else (0,), _MOST_TRIAL_BYTES
        count, extremes = 0, np.zeros((len(self.observed), 2))
        sums = np.zeros((len(shares), *extremes.shape))
        for batch, results in self._run((self.blueprint, self.leaves), self.observed, batches):
            for place, (index, values) in enumerate(zip(self.observed, results, strict=True)):
                if not np.isfinite(np.asarray(values)).all():
                    key = self.blueprint.keys[self._at(index)]
                    raise InputError(f"On these samples, {key!r} holds NaN or infinity.")
                low, high = extremes[place]
                extremes[place] = values.min(initial=low), values.max(initial=high)
                if index in self.inner and values.size:
                    sums[:, place] += np.quantile(values, [(x, 1 - x) for x in shares])
            count += 1
            if room > 0:
                real = [results[self.observed.index(index)].copy() for index in self.heads]
                self.trials.append((batch, real))
                room -= sum(x.nbytes for x in jax.tree.leaves(self.trials[-1]))
        if not count:
            raise InputError("calibration= holds no samples.")
        is_inner = np.isin(self.observed, list(self.inner))[:, None]
        return [
            {
                self._at(index): (min(low, 0), max(high, 0))
                for index, (low, high) in zip(self.observed, bounds.tolist(), strict=True)
            }
            for bounds in (extremes, *np.where(is_inner, sums[1:] / count, extremes))
        ]

    def errors(self, ranges: Ranges) -> list[NDArray[Any]]:
        """For each head, `[positions, channels]`: how far the integers are from the real values."""
        if not self.heads:
            return []
        module = editing.stored_module(self.blueprint, self.leaves, ranges)
        model = blueprints.split(
            self.blueprint.name, module, "reference", self.blueprint.custom_ops
        )
        runs = self._run(model, list(self.heads), (batch for batch, _ in self.trials))
        parts = (
            [(x - y).reshape(-1, x.shape[-1]) for x, y in zip(rounded, real, strict=True)]
            for (_, rounded), (_, real) in zip(runs, self.trials, strict=True)
        )
        return [np.concatenate(head, dtype=float) for head in zip(*parts, strict=True)]

    def saved(self, ranges: Ranges, errors: Sequence[NDArray[Any]]) -> bytes:
        values, corrected = self.blueprint.by_tensor(self.leaves), {}
        for bias, error in zip(self.heads.values(), errors, strict=True):
            if bias is not None and (at := self._at(bias)) in values and len(error) > 1:
                mean, doubt = error.mean(axis=0), error.var(axis=0, ddof=1) / len(error)
                # Only what stands out from the samples' own noise.
                shift = np.sign(mean) * np.sqrt(np.maximum(mean**2 - 4 * doubt, 0))
                corrected[at] = np.asarray(values[at] - shift, values[at].dtype)
        return editing.saved(*weights.assigned(self.blueprint, self.leaves, corrected), ranges)


def _batches(plan: Plan, samples: Any) -> Iterator[Inputs]:
    if isinstance(samples, Mapping):
        data = datasets.data_set(plan, (), samples)
    else:
        are_columns = isinstance(samples, tuple) and len(samples) == len(plan.inputs)
        data = datasets.data_set(plan, samples if are_columns else [samples], {})
    for batch in data.batches(_SAMPLES_AT_A_TIME):
        yield {spec.index: _real(spec, x) for spec, x in zip(plan.inputs, batch, strict=True)}


def _real(spec: TensorSpec, x: Any) -> Any:
    """Wider integers stay as they are in float, since they may be indices."""
    return x if x is None or spec.dtype.itemsize > 2 else spec.dequantized(x)
