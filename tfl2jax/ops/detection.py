"""Non-maximum suppression. Results are padded with zeros to a fixed size, so they can be jitted."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tfl2jax.arrays import Array, varying_like
from tfl2jax.ops.heaps import Heap, partial_sort
from tfl2jax.ops.ranking import first_largest, ranked
from tfl2jax.ops.registry import op
from tfl2jax.ops.schemes import Operand
from tfl2jax.quant import Quantized, floats
from tfl2jax.quant.encoding import straight_through, unfused

_GONE = np.float32(-np.inf)

Rescore = Callable[[Array, Array], Array]
"""From all the scores and the box that was just chosen, to the scores that are left."""


def _overlaps(corners: Sequence[Array], chosen: Array, others: Any = ...) -> Array:
    """Intersection over union, of one box with others."""
    top, left, bottom, right = (side[others] for side in corners)
    its_top, its_left, its_bottom, its_right = (side[chosen] for side in corners)
    areas = unfused((bottom - top) * (right - left))
    its_area = unfused((its_bottom - its_top) * (its_right - its_left))
    height = jnp.minimum(bottom, its_bottom) - jnp.maximum(top, its_top)
    width = jnp.minimum(right, its_right) - jnp.maximum(left, its_left)
    shared = unfused(height.clip(0) * width.clip(0))
    is_flat = (areas <= 0) | (its_area <= 0)
    union = jnp.where(is_flat, 1, areas + its_area - shared)
    return jnp.where(is_flat, 0, floats.quotient(shared, union))


class Choices(NamedTuple):
    boxes: Array
    scores: Array
    """`_GONE` once no box is left."""
    is_tied: Array
    """Whether another box had the same score when this one was chosen."""


def _choose_greedily(scores: Array, count: int, rescore: Rescore, *sources: Any) -> Choices:
    if scores.size == 0:
        return Choices(jnp.zeros(count, np.int32), jnp.full(count, _GONE), jnp.zeros(count, bool))

    def choose(scores: Array, _: None) -> tuple[Array, Choices]:
        best = first_largest(scores, 0)
        is_tied = (scores[best] > _GONE) & ((scores == scores[best]).sum(dtype=np.int32) > 1)
        return rescore(scores, best), Choices(best, scores[best], is_tied)

    return lax.scan(choose, varying_like(scores, sources), length=count)[1]


@dataclass(frozen=True)
class _Suppression:
    """A chosen box stays a candidate, so one that does not suppress itself is chosen again."""

    corners: Sequence[Array]
    overlap: Array
    least: Array
    sigma: Array | None

    def eligible(self, scores: Array) -> Array:
        return jnp.where(scores > self.least, scores, _GONE)

    def decays(self, overlaps: Array) -> Array:
        if self.sigma is None:
            return jnp.ones_like(overlaps)
        scale = floats.quotient(np.float32(-0.5), jnp.where(self.sigma > 0, self.sigma, 1))
        exponents = scale * overlaps * overlaps
        return jnp.where(self.sigma > 0, jnp.exp(exponents), 1)

    def rescore(self, scores: Array, chosen: Array) -> Array:
        overlaps = _overlaps(self.corners, chosen)
        is_gone = (overlaps >= self.overlap) | (scores == _GONE)
        decayed = jnp.where(is_gone, 0, scores) * self.decays(overlaps)
        return jnp.where(is_gone, _GONE, self.eligible(decayed))

    def by_heap(self, scores: Array, count: int, wanted: Array) -> tuple[Array, Array]:
        """LiteRT's own way to the first `wanted` of `count` choices, one candidate at a time."""
        places = jnp.arange(count, dtype=np.int32)
        candidates = jnp.nonzero(scores > _GONE, size=scores.size)[0].astype(np.int32)

        def enqueue(place: Array, heap: Heap) -> Heap:
            return heap.push(scores[candidates[place]], candidates[place], only_if=np.True_)

        def consider(queue: _Queue) -> _Queue:
            heap, seen, boxes, kept, found = queue
            score, box = heap.keys[0], heap.items[0]
            overlaps = _overlaps(self.corners, box, boxes)
            is_new = (places >= seen[box]) & (places < found)
            survives = ~(is_new & (overlaps >= self.overlap)).any()
            decayed = score * jnp.where(is_new, self.decays(overlaps), 1).prod()
            is_chosen = survives & (decayed == score)
            place = jnp.where(is_chosen, found, count)
            return _Queue(
                heap.pop().push(decayed, box, only_if=survives & (decayed > self.least)),
                seen.at[box].set(found),
                boxes.at[place].set(box, mode="drop"),
                kept.at[place].set(score, mode="drop"),
                found + is_chosen.astype(np.int32),
            )

        zero, zeros = jnp.int32(0), jnp.zeros(scores.size, np.int32)
        empty = _Queue(Heap(scores, zeros, zero), zeros, 0 * places, jnp.full(count, _GONE), zero)
        empty = varying_like(empty, scores, wanted)
        waiting = jnp.where(wanted > 0, (scores > _GONE).sum(dtype=np.int32), 0)
        full = empty._replace(heap=lax.fori_loop(zero, waiting, enqueue, empty.heap))
        last = lax.while_loop(lambda q: (q.found < wanted) & (q.heap.size > 0), consider, full)
        return last.boxes, last.kept


class _Queue(NamedTuple):
    heap: Heap
    seen: Array
    """For each box, how many choices its score has been decayed by."""
    boxes: Array
    kept: Array
    found: Array


@op("NON_MAX_SUPPRESSION_V4", "T, T, static int32, T, T -> int32, int32", T="float32")
@op("NON_MAX_SUPPRESSION_V5", "T, T, static int32, T, T, T -> int32, T, int32", T="float32")
def suppress(
    boxes: Array,
    scores: Array,
    count: Array,
    overlap: Array,
    least: Array,
    sigma: Array | None = None,
) -> tuple[Array, ...]:
    one, other = jnp.asarray(boxes).T.reshape(2, 2, boxes.shape[0])
    corners = [*floats.smaller(one, other), *floats.larger(one, other)]
    rule, size = _Suppression(corners, overlap, least, sigma), count.item()
    scores = rule.eligible(scores)
    wanted = jnp.minimum((scores > _GONE).sum(dtype=np.int32), size)
    indices, kept, is_tied = _choose_greedily(scores, size, rule.rescore, vars(rule))
    if scores.size != 0 and size:
        # The heap is slow, so it takes no step unless the order depends on it: at a tie, or where
        # a decay raises a negative score, which LiteRT notices only once that box is on top.
        rises = False if sigma is None else (sigma > 0) & ((scores < 0) & (scores > _GONE)).any()
        needs_heap = is_tied.any() | rises
        frozen = _Suppression(**lax.stop_gradient(vars(rule)))
        order, decayed = frozen.by_heap(
            lax.stop_gradient(scores), size, jnp.where(needs_heap, wanted, 0)
        )
        indices = jnp.where(needs_heap, order, indices)
        kept = jnp.where(needs_heap, _with_gradient(decayed, scores[order]), kept)
    found = (kept > _GONE) & (jnp.arange(size, dtype=np.int32) < wanted)
    soft = [] if sigma is None else [jnp.where(found, kept, 0)]
    return jnp.where(found, indices, 0), *soft, found.sum(dtype=np.int32)


def _with_gradient(decayed: Array, original: Array) -> Array:
    """Decayed scores, as functions of the original ones."""
    ratio = floats.quotient(decayed, original)
    factor = lax.stop_gradient(jnp.nan_to_num(ratio, nan=1, posinf=0, neginf=0))
    return straight_through(decayed, factor * jnp.nan_to_num(original))


def _real(x: Operand) -> Array:
    return unfused(x.real) if isinstance(x, Quantized) else x


def _decode(encodings: Array, anchors: Array, scales: Array) -> list[Array]:
    """Corners, from offsets to the anchors' centres and logarithms of sizes."""
    with jax.enable_x64(True):
        offsets = (
            jnp.asarray(encodings.T[:4]).astype(np.float64) / scales.astype(np.float64)[:, None]
        )
        anchors = jnp.asarray(anchors.T).astype(np.float64)
        centres = (offsets[:2] * anchors[2:] + anchors[:2]).astype(np.float32)
        halves = (0.5 * jnp.exp(offsets[2:]) * anchors[2:]).astype(np.float32)
    return [*(centres - halves), *(centres + halves)]


def _best_classes(scores: Array, count: int) -> Array:
    if count == 1:
        return first_largest(scores, 1)[:, None]
    return jax.vmap(lambda row: partial_sort(row, count))(lax.stop_gradient(scores))


@op(
    "CUSTOM:TFLite_Detection_PostProcess",
    "float32|q8, float32|q8, float32|q8 -> T, T, T, T",
    T="float32",
    ignores="_output_quantized _output_types _output_shapes "
    "_support_output_type_float_in_quantized_op",
)
def detect(
    encodings: Operand,
    class_scores: Operand,
    anchors: Operand,
    *,
    max_detections: int,
    max_classes_per_detection: int,
    num_classes: int,
    nms_score_threshold: float,
    nms_iou_threshold: float,
    y_scale: float,
    x_scale: float,
    h_scale: float,
    w_scale: float,
    detections_per_class: int = 100,
    use_regular_nms: bool = False,
) -> tuple[Array, ...]:
    real_scores = (
        class_scores.real_by_vectors() if isinstance(class_scores, Quantized) else class_scores
    )
    (offsets,), (scores,) = _real(encodings), jnp.asarray(real_scores)
    scores = floats.without_nan(scores[:, scores.shape[1] - num_classes :], _GONE)
    corners = _decode(offsets, _real(anchors), np.float32([y_scale, x_scale, h_scale, w_scale]))

    def rescore(scores: Array, chosen: Array) -> Array:
        is_chosen = jnp.arange(scores.size, dtype=np.int32) == chosen
        return jnp.where(
            is_chosen | (_overlaps(corners, chosen) > nms_iou_threshold), _GONE, scores
        )

    def survivors(scores: Array, count: int) -> tuple[Array, Array]:
        eligible = jnp.where(scores >= nms_score_threshold, scores, _GONE)
        choices = _choose_greedily(eligible, count, rescore, corners)
        return choices.boxes, choices.scores

    if use_regular_nms:
        each = min(detections_per_class, max_detections)
        boxes, kept = jax.vmap(lambda column: survivors(column, each))(scores.T)
        kept, order = ranked(kept.ravel(), min(max_detections, kept.size))
        boxes, classes, count = (
            boxes.ravel()[order],
            order // each,
            (kept > _GONE).sum(dtype=np.float32),
        )
    else:
        boxes, best = survivors(scores.max(axis=1), max_detections)
        classes = _best_classes(scores[boxes], min(max_classes_per_detection, num_classes))
        kept = jnp.where(best[:, None] > _GONE, scores[boxes[:, None], classes], _GONE)
        unused = (0, 0), (0, max_classes_per_detection - classes.shape[1])
        kept, classes = jnp.pad(kept, unused, constant_values=_GONE), jnp.pad(classes, unused)
        kept, classes = kept.ravel(), classes.ravel()
        boxes, count = boxes.repeat(max_classes_per_detection), (best > _GONE).sum(dtype=np.float32)
    rows = jnp.stack([*(side[boxes] for side in corners), classes.astype(np.float32), kept], axis=1)
    spare = max_detections * max_classes_per_detection - len(rows)
    rows = jnp.pad(jnp.where(kept[:, None] > _GONE, rows, 0), ((0, spare), (0, 0)))[None]
    return rows[..., :4], rows[..., 4], rows[..., 5], count[None]
