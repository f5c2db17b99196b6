"""Coral's PoseNet decoder, which no runtime on PyPI has, on maps painted from known poses."""

import numpy as np
from scipy.special import expit

from generators.drawing import ORACLES, Case, Operand, generates

KEYPOINTS = 17
INNER = [0, 1, 0, 2, 0, 5, 7, 5, 11, 13, 0, 6, 8, 6, 12, 14]
OUTER = [1, 3, 2, 4, 5, 7, 9, 11, 13, 15, 6, 8, 10, 12, 14, 16]
_PLACE, _THRESHOLD, _NOBODY = 8, 0.3, -9
"""Each person has a square of so many cells, and keeps to the middle of it."""

ORACLES["CUSTOM:PosenetDecoderOp"] = None


def painted(people, logits, stride, size):
    """Each cell speaks for the nearest keypoint of a kind. `people` is `[n, 17, 2]`, in pixels."""
    cells = stride * np.moveaxis(np.indices(size), 0, -1)[:, :, None]
    distances = np.linalg.norm(people[:, None, None] - cells, axis=-1)
    owner = distances.argmin(axis=0)
    scores = np.where(distances.min(axis=0) < 1.5 * stride, logits[owner], _NOBODY)
    short = [people[owner, np.arange(KEYPOINTS)] - cells]
    middle = [people[owner[..., a], b] - cells for a, b in ((INNER, OUTER), (OUTER, INNER))]
    flat = (np.concatenate([x[..., n] for x in xs for n in (0, 1)], -1) for xs in (short, middle))
    return [x[None] for x in (scores, *flat)]


def _stored(d, values, scale):
    if d.kind == "float32":
        return Operand("float32", None, np.float32(values))
    return Operand("uint8", (scale, 128), np.uint8((values / scale + 128).clip(0, 255)))


@generates("CUSTOM:PosenetDecoderOp", "float32 quint8")
def poses(d):
    """Those with a negative logit are too faint to be found."""
    stride, most, places = d.choice(8, 16), d.integer(1, 5), (d.integer(1, 2), d.integer(1, 3))
    corners = _PLACE * stride * np.indices(places).reshape(2, -1, 1).transpose(1, 2, 0)
    people = corners + d.random.randint(2 * stride, 5 * stride, (len(corners), KEYPOINTS, 2))
    logits = d.random.permutation([-4, -2, 0.5, 1, 2, 3])[: len(people)]
    maps = painted(people, logits, stride, tuple(_PLACE * n for n in places))
    case = Case(
        [_stored(d, x, scale) for x, scale in zip(maps, (0.25, 1, 1), strict=True)],
        [Operand("float32")] * 4,
        max_detections=most,
        score_threshold=_THRESHOLD,
        stride=stride,
        nms_radius=10.0,
    )
    found = np.argsort(-logits)[: min(most, (logits > 0).sum())]
    points, scores = np.zeros((1, most, KEYPOINTS, 2), "f"), np.zeros((1, most), "f")
    points[0, : len(found)], scores[0, : len(found)] = people[found], expit(logits[found])
    by_keypoint = scores[..., None].repeat(KEYPOINTS, axis=-1)
    case.known = [[points, by_keypoint, scores, np.float32([len(found)])]]
    return case
