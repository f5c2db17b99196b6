"""A model with another graph as the other side, such as the float source of a quantized file."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from tfl2jax.api.model import Model, plan_of, sibling_of
from tfl2jax.errors import InputError
from tfl2jax.model.specs import TensorSpec
from tfl2jax.testing import probes
from tfl2jax.testing.probed import Trace
from tfl2jax.testing.running import ONE_BY_ONE, Call


class OtherGraph:
    """Inputs and outputs pair up by signature name or else by position, and the rest by name."""

    def __init__(self, model: Model, other: Model):
        self._inputs = model.inputs
        self._order = _partners("inputs", other.inputs, model.inputs)
        ours, theirs = _computed(model), _computed(other)
        pairs = {
            ours[name].index: theirs[name].index
            for name in ours
            if name in theirs and _fit(ours[name], theirs[name])
        }
        places = _partners("outputs", model.outputs, other.outputs)
        for spec, place in zip(model.outputs, places, strict=True):
            pairs[spec.index] = other.outputs[place].index
        self.shared = tuple(pairs)
        """Our tensors that have a partner."""
        self._other = sibling_of(other, float_io=False).select(list(pairs.values()))

    def tensors(self, calls: Sequence[Call]) -> list[Trace]:
        """In real values."""
        own = [[self._real(place, call[place]) for place in self._order] for call in calls]
        return [
            {
                index: np.asarray(spec.dequantized(x))
                for index, spec, x in zip(self.shared, self._other.outputs, outputs, strict=True)
            }
            for outputs in ONE_BY_ONE(self._other, own)
        ]

    def _real(self, place: int, x: Any) -> Any:
        return x if x is None else np.asarray(self._inputs[place].dequantized(x))


def _fit(one: TensorSpec, other: TensorSpec) -> bool:
    return [n or 1 for n in one.shape] == [n or 1 for n in other.shape]


def _partners(side: str, specs: Sequence[TensorSpec], among: Sequence[TensorSpec]) -> list[int]:
    names, wanted = ([spec.signature_name for spec in each] for each in (among, specs))
    is_named = None not in wanted and set(wanted) <= set(names)
    places = list(map(names.index, wanted)) if is_named else list(range(len(among)))
    if len(places) != len(specs) or not all(map(_fit, specs, map(among.__getitem__, places))):
        sides = ("; ".join(map(str, each)) for each in (specs, among))
        raise InputError(
            f"against= has another graph, whose {side} do not pair up: {' and '.join(sides)}."
        )
    return places


def _computed(model: Model) -> dict[str, TensorSpec]:
    """By name, where that is unique."""
    plan = plan_of(model)
    shown = probes.observable(plan.graph)
    specs = [
        model.tensors[key]
        for at, key in plan.blueprint.keys.items()
        if at.graph == plan.graph.index and at.tensor in shown
    ]
    counts = Counter(spec.name for spec in specs)
    return {spec.name: spec for spec in specs if spec.name and counts[spec.name] == 1}
