"""What a report says beside its rows: failures, the first difference, labels and provenance."""

import hashlib
import platform
from collections.abc import Mapping, Sequence
from importlib.metadata import version
from typing import Any

import numpy as np
from numpy.typing import NDArray

import tfl2jax
from tfl2jax import formats
from tfl2jax.api.model import Model, plan_of, stored_module_of
from tfl2jax.ir import TensorId
from tfl2jax.media.rows import place_of_scores
from tfl2jax.testing import parity
from tfl2jax.testing.report import Difference, Report, Row
from tfl2jax.testing.running import ONE_BY_ONE, in_form, in_steps

Tensors = Mapping[int, NDArray[Any]]


class Findings:
    def __init__(self, model: Model, tolerance: parity.Tolerance):
        self._model, self._plan, self._tolerance = model, plan_of(model), tolerance
        self._graph = self._plan.blueprint.stored.graphs[self._plan.graph.index]
        self._order = [index for node in self._plan.graph.nodes for index in node.outputs]
        place = place_of_scores(self._plan, None, is_asked_for=len(model.outputs) == 1)
        is_classifier = place is not None and (model.outputs[place].shape[-1] or 0) > 1
        self._scores = model.outputs[place or 0].index if is_classifier else None
        self._same_labels = list[bool]()
        self._first: Difference | None = None
        self.count = 0
        """The samples before those that are being added."""
        self.failures = list[tuple[int, str]]()

    def add(self, call: int, way: str, ours: Tensors, theirs: Tensors, off: Sequence[int]) -> None:
        sample = self.count + call
        if off:
            self.failures.append((sample, way))
            if not self._first or sample < self._first.sample:
                index = next((index for index in self._order if index in off), off[0])
                self._first = self._difference(sample, index, ours[index], theirs[index])
        if self._scores in ours and way == ONE_BY_ONE.name:
            assert self._scores is not None
            labels = [side[self._scores].argmax() for side in (ours, theirs)]
            self._same_labels.append(labels[0] == labels[1])

    def _difference(
        self, sample: int, index: int, ours: NDArray[Any], theirs: NDArray[Any]
    ) -> Difference:
        key = self._plan.blueprint.keys[TensorId(self._graph.index, index)]
        if ours.shape != theirs.shape:
            return Difference(sample, key, (), f"shape {ours.shape}", f"shape {theirs.shape}")
        tensor = self._graph.tensors[index]
        if theirs.dtype.kind == "f" != ours.dtype.kind:
            ours = in_form(ours, tensor, theirs.dtype)
        is_off = self._tolerance.misses(in_steps(ours, tensor), in_steps(theirs, tensor))
        place = tuple(map(int, np.unravel_index(is_off.argmax(), ours.shape)))
        return Difference(sample, key, place, ours.item(*place), theirs.item(*place))

    def report(self, against: str, rows: tuple[Row, ...]) -> Report:
        blueprint, file = self._plan.blueprint, self._plan.blueprint.file
        module = stored_module_of(self._model)
        content = formats.rewrite(file, module) if file else formats.write(module)
        return Report(
            against=against,
            samples=self.count,
            failing_samples=tuple(sorted({sample for sample, _ in self.failures})),
            rows=rows,
            failing_ways=tuple(dict.fromkeys(way for _, way in self.failures)),
            first_difference=self._first,
            top_label_agreement=float(np.mean(self._same_labels)) if self._same_labels else None,
            atol=self._tolerance.atol,
            rtol=self._tolerance.rtol,
            model=file_name(self._model),
            sha256=hashlib.sha256(content).hexdigest(),
            arithmetic=blueprint.arithmetic,
            backend=self._model.backend,
            versions={
                "tfl2jax": tfl2jax.__version__,
                "jax": version("jax"),
                "python": f"{platform.python_version()} on {platform.machine()}",
            },
        )


def file_name(model: Model) -> str:
    """Without its folder, which a report for others need not show."""
    return plan_of(model).blueprint.name.strip("'\"").replace("\\", "/").rpartition("/")[2]
