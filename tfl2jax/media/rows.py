"""What a model's outputs say about one sample, as rows of a table."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tfl2jax.errors import InputError
from tfl2jax.media.reading import Sample
from tfl2jax.model.plan import Plan
from tfl2jax.model.specs import TensorSpec
from tfl2jax.ops import find_rule

Row = dict[str, Any]

CLASS_COLUMNS = "index", "label", "score"
BOX_COLUMNS = "xmin", "ymin", "xmax", "ymax"
_RESERVED = "path", "start", *CLASS_COLUMNS, *BOX_COLUMNS, "error"
_DETECTOR = "CUSTOM:TFLite_Detection_PostProcess"


def real_values(spec: TensorSpec, values: NDArray[Any]) -> NDArray[Any]:
    real = np.asarray(spec.dequantized(values))
    return real.astype(np.float32) if "float" in real.dtype.name and real.itemsize < 4 else real


class Describer:
    """A detector's outputs are one row a box, and a classifier's one row a label."""

    def __init__(self, plan: Plan, labels: Sequence[str] | None, top: int | None, threshold: float):
        self._specs, self._top, self._threshold = plan.outputs, top, threshold
        self._detections, classes = _detections(plan)
        self._scores = (
            None
            if self._detections
            else place_of_scores(plan, labels, is_asked_for=bool(top or threshold))
        )
        heads = self._detections or ([] if self._scores is None else [self._scores])
        if self._scores is not None:
            classes = self._specs[self._scores].shape[-1] or 0
        if labels is not None and len(labels) != classes:
            raise _miscounted(labels, classes)
        named = (self._specs[place].labels for place in heads)
        self._labels = labels or next(filter(None, named), ())
        self.others = {
            f"output_{name}" if name in _RESERVED else name: place
            for place, name in enumerate(plan.output_keys)
            if place not in heads
        }
        """The places of the outputs that come under their own names."""
        self.columns = CLASS_COLUMNS * bool(heads) + BOX_COLUMNS * bool(self._detections)

    def size_of(self, name: str) -> int | None:
        """How many values one of the `others` has, if the file says."""
        shape = self._specs[self.others[name]].shape
        return None if None in shape[1:] else math.prod(size or 1 for size in shape)

    def rows(self, outputs: Sequence[NDArray[Any]], sample: Sample) -> Iterator[Row]:
        real = list(map(real_values, self._specs, outputs))
        others = {name: _plain(real[place]) for name, place in self.others.items()}
        if self._detections:
            found = self._boxes(sample, *(real[place] for place in self._detections))
        else:
            found = [{}] if self._scores is None else self._best(real[self._scores].ravel())
        # Logits may all be negative, so a threshold of zero keeps everything.
        kept = (
            row
            for row in found
            if not self._threshold or row.get("score", math.inf) >= self._threshold
        )
        return (row | others for row in kept)

    def _class(self, index: int, score: Any) -> Row:
        label = self._labels[index] if 0 <= index < len(self._labels) else None
        return {"index": index, "label": label, "score": float(score)}

    def _best(self, scores: NDArray[Any]) -> list[Row]:
        order = np.argsort(-scores.astype(float), kind="stable")[: self._top or 1]
        return [self._class(index, scores[index]) for index in order.tolist()]

    def _boxes(
        self, sample: Sample, boxes: Any, classes: Any, scores: Any, count: Any
    ) -> list[Row]:
        shares = boxes.reshape(-1, 4)[: int(count.item()), [1, 0, 3, 2]].clip(0, 1)
        corners = (shares * np.tile(sample.size or (1, 1), 2)).tolist()[: self._top]
        return [
            self._class(int(index), score) | dict(zip(BOX_COLUMNS, box, strict=True))
            for box, index, score in zip(corners, classes.ravel(), scores.ravel(), strict=False)
        ]


def _plain(values: NDArray[Any]) -> Any:
    """A copy, since a view would keep its whole batch alive."""
    return values.item() if values.size == 1 else values.copy()


def _detections(plan: Plan) -> tuple[list[int], int]:
    """The places of the boxes, classes, scores and count, and the number of classes."""
    indices = [spec.index for spec in plan.outputs]
    for node in plan.graph.nodes:
        if node.op == _DETECTOR and set(node.outputs) <= set(indices):
            return list(map(indices.index, node.outputs)), node.options["num_classes"]
    return [], 0


def place_of_scores(plan: Plan, labels: Sequence[str] | None, *, is_asked_for: bool) -> int | None:
    """The place of a vector that has labels, or holds probabilities, or else is the only one."""
    sizes = {
        place: spec.shape[-1]
        for place, spec in enumerate(plan.outputs)
        if spec.shape
        and spec.shape[-1]
        and set(spec.shape[:-1]) <= {1, None}
        and None not in spec.shape[1:]
    }
    by_likelihood = (
        [place for place, size in sizes.items() if labels and size == len(labels)],
        [place for place, size in sizes.items() if size == len(plan.outputs[place].labels or ())],
        [place for place in sizes if _holds_probabilities(plan, place)],
        list(sizes) if labels or is_asked_for else [],
    )
    return next((places[0] for places in by_likelihood if places), None)


def _holds_probabilities(plan: Plan, place: int) -> bool:
    graph, index = plan.graph, plan.graph.outputs[place]
    for node in reversed(graph.nodes):
        if index in node.outputs:
            rule = find_rule(graph, node)
            if not (
                node.op in ("QUANTIZE", "DEQUANTIZE", "CAST") or (rule and rule.facts.reshapes)
            ):
                return node.op in ("SOFTMAX", "LOG_SOFTMAX", "LOGISTIC")
            index = next(node.operands)
    return False


def _miscounted(labels: Sequence[str], classes: int) -> InputError:
    if not classes:
        return InputError("There are labels, but no output has one score for each class.")
    blank = sum(not label for label in labels)
    if len(labels) == classes + 1:
        hint = f"Is the first, {labels[0]!r}, a heading, or a background that the model lacks?"
    elif len(labels) == classes - 1:
        hint = "Does the model's first class stand for the background? Add a line for it."
    else:
        hint = "Each class needs one line." + f" {blank} lines are blank." * bool(blank)
    return InputError(f"There are {len(labels)} labels for the model's {classes} classes. {hint}")
