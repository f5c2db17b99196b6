"""Compares a model with another runtime, another arithmetic, or recorded outputs."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from tfl2jax.api.load import load
from tfl2jax.api.model import Model, plan_of
from tfl2jax.calling import arguments
from tfl2jax.calling.datasets import Samples
from tfl2jax.errors import InputError
from tfl2jax.model.files import Source
from tfl2jax.testing import samples
from tfl2jax.testing.layers import Comparison
from tfl2jax.testing.oracle import Oracle
from tfl2jax.testing.recorded import with_recorded
from tfl2jax.testing.report import Report
from tfl2jax.testing.running import Call, calls_in

_CALLS_AT_A_TIME = 8
_SEEDED_SAMPLES, _SEEDED_STEPS = 4, 20


def compare(
    model_or_source: Model | Source,
    *inputs: Any,
    expected: Any = None,
    against: str | Model | None = None,
    **load_options: Any,
) -> Report:
    """Compares the outputs, by the parity rule, and every inner tensor that the other side shows.

    Args:
        model_or_source: A model, or what `load` takes, with `load_options`.
        inputs: Samples along axis 0, as for `predict`, or steps for a streaming model. By default,
            seeded ones.
        expected: Outputs that were recorded elsewhere. No runtime is needed then.
        against: Another arithmetic of tfl2jax's own, or another model with the same graph. By
            default, the runtime that matches the model's arithmetic, in a child process.
    """
    if isinstance(model_or_source, Model) and load_options:
        raise InputError(f"The model is loaded already, so {list(load_options)} cannot apply.")
    model = (
        model_or_source
        if isinstance(model_or_source, Model)
        else load(model_or_source, **load_options)
    )
    if expected is not None and against is not None:
        raise InputError("Pass either expected= or against=, since each names the other side.")
    if not isinstance(against, str | Model | None):
        raise InputError("against= takes the name of an arithmetic, or a loaded model.")
    if expected is not None and model.inputs and not inputs:
        raise InputError("expected= needs the inputs for which those outputs were recorded.")
    if expected is not None:
        return with_recorded(model, list(itertools.chain(*_calls(model, inputs))), expected)
    if against is None and plan_of(model).blueprint.is_real:
        against = "reference"
    with Oracle() as oracle:
        comparison = Comparison(model, oracle if against is None else against)
        for calls in _calls(model, inputs):
            comparison.add(calls)
        return comparison.report()


def _calls(model: Model, inputs: Sequence[Any]) -> Iterator[list[Call]]:
    """A few at a time, because each has all its inner tensors kept. A stream comes whole."""
    plan = plan_of(model)
    count = _SEEDED_STEPS if plan.is_streaming else _SEEDED_SAMPLES
    if not (inputs or model.inputs):
        yield [[]] * (count if plan.is_streaming else 1)
        return
    data = Samples(plan, arguments.in_order(plan, inputs or samples.seeded_for(model, count), {}))
    if not data.count:
        raise InputError("There are no samples to compare.")
    size = data.count if plan.is_streaming else _CALLS_AT_A_TIME
    for start in range(0, data.count, size):
        yield calls_in(data.read(start, start + size))


def assert_parity(model_or_source: Model | Source, *inputs: Any, **options: Any) -> Report:
    """`compare`, but a mismatch raises `AssertionError`."""
    if not (report := compare(model_or_source, *inputs, **options)).ok:
        raise AssertionError(repr(report))
    return report
