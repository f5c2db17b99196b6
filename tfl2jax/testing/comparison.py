"""Compares a model with another runtime, another arithmetic, or recorded outputs."""

from typing import Any

from tfl2jax.errors import InputError
from tfl2jax.model import arguments
from tfl2jax.model.datasets import Samples
from tfl2jax.model.files import Source
from tfl2jax.model.load import load
from tfl2jax.model.model import Model
from tfl2jax.testing import samples
from tfl2jax.testing.layers import Comparison
from tfl2jax.testing.oracle import Oracle
from tfl2jax.testing.recorded import with_recorded
from tfl2jax.testing.report import Report
from tfl2jax.testing.running import calls_in

_CALLS_AT_A_TIME = 8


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
    plan = model._plan
    if expected is not None and not inputs:
        raise InputError("expected= needs the inputs for which those outputs were recorded.")
    inputs = inputs or tuple(samples.seeded(model.inputs, 20 if plan.is_streaming else 4))
    data = Samples(plan, arguments.bind(plan, inputs, {}))
    if not data.count:
        raise InputError("There are no samples to compare.")
    if expected is not None:
        return with_recorded(model, calls_in(data.read(0, data.count)), expected)
    with Oracle() as oracle:
        comparison = Comparison(
            model, against or ("reference" if plan.blueprint.is_real else oracle)
        )
        size = data.count if plan.is_streaming else _CALLS_AT_A_TIME
        for start in range(0, data.count, size):
            comparison.add(calls_in(data.read(start, start + size)))
    return comparison.report()


def assert_parity(model_or_source: Model | Source, *inputs: Any, **options: Any) -> Report:
    """`compare`, but a mismatch raises `AssertionError`."""
    if not (report := compare(model_or_source, *inputs, **options)).ok:
        raise AssertionError(repr(report))
    return report
