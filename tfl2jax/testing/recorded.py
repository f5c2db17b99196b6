"""Compares a model with outputs that were recorded elsewhere."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tfl2jax.errors import InputError
from tfl2jax.model.keys import look_up
from tfl2jax.model.model import Model
from tfl2jax.testing import parity, probes
from tfl2jax.testing.report import Report, Row, Tally
from tfl2jax.testing.running import Arrays, Call, in_steps, run


def with_recorded(model: Model, calls: Sequence[Call], expected: Any) -> Report:
    specs, recorded = model.outputs, _in_order(model, expected)
    graph = model._plan.blueprint.stored.graphs[model._plan.graph.index]
    is_exact = probes.kind_of(model) == "integer"
    tallies, failing = [Tally() for _ in specs], set()
    for sample, results in enumerate(run(model, calls)):
        for spec, tally, ours, whole in zip(specs, tallies, results, recorded, strict=True):
            if whole.size != ours.size * len(calls):
                raise InputError(
                    f"expected= has {list(whole.shape)} for {spec}, not {len(calls)} samples."
                )
            theirs = whole.reshape(len(calls), *ours.shape)[sample, ...]
            if theirs.dtype.kind == ours.dtype.kind == "f":
                theirs = theirs.astype(ours.dtype)
            ok = parity.gap(ours, theirs) == 0 if is_exact else parity.agrees(ours, theirs)
            tensor = graph.tensors[spec.index]
            tally.add(in_steps(ours, tensor), in_steps(theirs, tensor), ok)
            failing |= set() if ok else {sample}
    writers = {index: (node.op, node.index) for node in graph.nodes for index in node.outputs}
    rows = (
        Row(spec.key, *writers.get(spec.index, ("", -1)), tally.ok, tally.largest, tally.snr)
        for spec, tally in zip(specs, tallies, strict=True)
    )
    return Report("the recorded outputs", len(calls), tuple(sorted(failing)), tuple(rows))


def _in_order(model: Model, expected: Any) -> Arrays:
    names, count = model._plan.output_names, len(model.outputs)
    if isinstance(expected, Mapping):
        by_place = {look_up(names, name, "output"): x for name, x in expected.items()}
        expected = tuple(by_place[place] for place in sorted(by_place))
    arrays = expected if count > 1 or isinstance(expected, tuple) else [expected]
    if len(arrays) != count:
        raise InputError(f"expected= needs {count} outputs, but has {len(arrays)}.")
    return list(map(np.asarray, arrays))
