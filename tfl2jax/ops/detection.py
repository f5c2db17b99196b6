"""Non-maximum suppression. Results are padded with zeros to a fixed size, so they can be jitted."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tfl2jax.arrays import Array, varying_like
from tfl2jax.ops.ranking import first_largest
from tfl2jax.ops.registry import op
from tfl2jax.ops.schemes import Operand
from tfl2jax.quant import Quantized
from tfl2jax.quant.encoding import unfused

_GONE = np.float32(-np.inf)


def _overlaps(corners: Sequence[Array], chosen: Array) -> Array:
    """Intersection over union, of one box with all."""
    top, left, bottom, right = corners
    areas = unfused((bottom - top) * (right - left))
    height = jnp.minimum(bottom, bottom[chosen]) - jnp.maximum(top, top[chosen])
    width = jnp.minimum(right, right[chosen]) - jnp.maximum(left, left[chosen])
    shared = unfused(height.clip(0) * width.clip(0))
    return jnp.where(
        (areas > 0) & (areas[chosen] > 0), shared / (areas + areas[chosen] - shared), 0
    )


def _suppress(
    corners: Sequence[Array], scores: Array, count: int, rescore: Callable[[Array, Array], Array]
) -> tuple[Array, Array]:
    """The indices and scores of `count` greedy choices; a score is `_GONE` once none is left."""
    if scores.size == 0:
        return jnp.zeros(count, np.int32), jnp.full(count, _GONE)

    def choose(scores: Array, _: None) -> tuple[Array, tuple[Array, Array]]:
        best = first_largest(scores, 0)
        is_other = jnp.arange(scores.size, dtype=np.int32) != best
        rest = jnp.where(is_other, rescore(scores, _overlaps(corners, best)), _GONE)
        return rest, (best, scores[best])

    return lax.scan(choose, varying_like(scores, corners), length=count)[1]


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
    def eligible(scores: Array) -> Array:
        return jnp.where(scores > least, scores, _GONE)

    def rescore(scores: Array, overlaps: Array) -> Array:
        if sigma is not None:
            scores = eligible(scores * jnp.exp(jnp.where(sigma > 0, -0.5 / sigma, 0) * overlaps**2))
        return jnp.where(overlaps >= overlap, _GONE, scores)

    one, other = jnp.asarray(boxes).T.reshape(2, 2, len(boxes))
    corners = [*jnp.minimum(one, other), *jnp.maximum(one, other)]
    indices, kept = _suppress(corners, eligible(scores), count.item(), rescore)
    found = kept > _GONE
    soft = [] if sigma is None else [jnp.where(found, kept, 0)]
    return jnp.where(found, indices, 0), *soft, found.sum(dtype=np.int32)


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
        class_scores.real_by_vectors if isinstance(class_scores, Quantized) else class_scores
    )
    (offsets,), (scores,) = _real(encodings), jnp.asarray(real_scores)
    scores = scores[:, scores.shape[1] - num_classes :]
    corners = _decode(offsets, _real(anchors), np.float32([y_scale, x_scale, h_scale, w_scale]))

    def survivors(scores: Array, count: int) -> tuple[Array, Array]:
        eligible = jnp.where(scores >= nms_score_threshold, scores, _GONE)
        return _suppress(
            corners, eligible, count, lambda s, iou: jnp.where(iou > nms_iou_threshold, _GONE, s)
        )

    if use_regular_nms:
        each = min(detections_per_class, max_detections)
        boxes, kept = jax.vmap(lambda column: survivors(column, each))(scores.T)
        kept, order = lax.top_k(kept.ravel(), min(max_detections, kept.size))
        boxes, classes, count = (
            boxes.ravel()[order],
            order // each,
            (kept > _GONE).sum(dtype=np.float32),
        )
    else:
        boxes, best = survivors(scores.max(axis=1), max_detections)
        ranked = jnp.where(best[:, None] > _GONE, scores[boxes], _GONE)
        ranked = jnp.pad(ranked, ((0, 0), (0, max_classes_per_detection)), constant_values=_GONE)
        kept, classes = (x.ravel() for x in lax.top_k(ranked, max_classes_per_detection))
        boxes, count = boxes.repeat(max_classes_per_detection), (best > _GONE).sum(dtype=np.float32)
    rows = jnp.stack([*(side[boxes] for side in corners), classes.astype(np.float32), kept], axis=1)
    spare = max_detections * max_classes_per_detection - len(rows)
    rows = jnp.pad(jnp.where(kept[:, None] > _GONE, rows, 0), ((0, spare), (0, 0)))[None]
    return rows[..., :4], rows[..., 4], rows[..., 5], count[None]
