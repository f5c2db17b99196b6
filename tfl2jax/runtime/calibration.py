"""Finds the ranges that a model's activations take on some samples, when nothing is rounded."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from tfl2jax.arrays import Array
from tfl2jax.calling import datasets
from tfl2jax.errors import InputError
from tfl2jax.ir import TensorId
from tfl2jax.model import editing
from tfl2jax.model.plan import Plan
from tfl2jax.model.specs import TensorSpec
from tfl2jax.runtime import chunks
from tfl2jax.runtime.runner import Runner

_SAMPLES_AT_A_TIME = 8
"""Every activation of each is held."""


def calibrated(runner: Runner, samples: Any) -> bytes:
    """The file, with the runner's weights and with ranges that fit the samples."""
    plan = runner.plan
    blueprint, leaves = editing.in_float(plan.blueprint, runner.leaves)
    stored = blueprint.stored.graphs[plan.graph.index].tensors
    written = {index for node in plan.graph.nodes for index in node.outputs}
    observed = tuple(
        i for i, x in enumerate(stored) if i in written and x.is_quantized and x.dtype.itemsize <= 2
    )
    if not observed:
        raise InputError(
            "This model has no quantized activations, so there is nothing to calibrate."
        )
    probe = Runner(
        Plan(blueprint, replace(plan.settings, outputs=observed, float_io=False)), leaves
    )
    ranges: dict[TensorId, tuple[float, float]] = {}
    for results in _activations(plan, probe, samples):
        for index, values in zip(observed, results, strict=True):
            low, high = ranges.get(at := TensorId(plan.graph.index, index), (0.0, 0.0))
            ranges[at] = float(values.min(initial=low)), float(values.max(initial=high))
            if not np.isfinite(ranges[at]).all():
                raise InputError(f"On these samples, {blueprint.keys[at]!r} holds NaN or infinity.")
    if not ranges:
        raise InputError("calibration= holds no samples.")
    return editing.saved(blueprint, leaves, ranges)


def _activations(plan: Plan, probe: Runner, samples: Any) -> Iterator[list[Array]]:
    if isinstance(samples, Mapping):
        data = datasets.data_set(plan, (), samples)
    else:
        are_columns = isinstance(samples, tuple) and len(samples) == len(plan.inputs)
        data = datasets.data_set(plan, samples if are_columns else [samples], {})
    wanted, state = [spec.index for spec in probe.plan.inputs], probe.initial_state()
    for batch in data.batches(_SAMPLES_AT_A_TIME):
        by_index = {spec.index: _real(spec, x) for spec, x in zip(plan.inputs, batch, strict=True)}
        inputs = list(map(by_index.get, wanted))
        if probe.plan.is_streaming:
            results, after, _ = chunks.scan(probe.direct, state, inputs)
            state = after or {}
        else:
            results = chunks.map_batch(probe.direct, inputs)
        yield jax.tree.map(np.asarray, results)


def _real(spec: TensorSpec, x: Any) -> Any:
    """Wider integers stay as they are in float, since they may be indices."""
    return x if x is None or spec.dtype.itemsize > 2 else spec.dequantized(x)
