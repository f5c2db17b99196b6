"""Coral's PoseNet decoder, on maps that are painted from known poses."""

import jax
import numpy as np
import pytest
from generators.drawing import Case, Operand

import tfl2jax
from tfl2jax.ops import poses

STRIDE, CELLS = 16, (12, 20)


def painted(people, logits):
    """Each cell speaks for the nearest keypoint of a kind. `people` is `[n, 17, 2]`, in pixels."""
    cells = STRIDE * np.moveaxis(np.indices(CELLS), 0, -1)[:, :, None]
    distances = np.linalg.norm(people[:, None, None] - cells, axis=-1)
    owner, points = distances.argmin(axis=0), np.arange(17)
    scores = np.where(
        distances.min(axis=0) < 2 * STRIDE, logits[owner] - distances.min(axis=0) / 99, -9
    )
    edges = (poses._INNER, poses._OUTER), (poses._OUTER, poses._INNER)
    along = [people[owner[..., start], end] - cells for start, end in edges]
    flat = (
        np.concatenate([x[..., n] for x in xs for n in (0, 1)], -1)
        for xs in ([people[owner, points] - cells], along)
    )
    return [np.float32(x)[None] for x in (scores, *flat)]


def decoder(maps, **changes):
    options = {"max_detections": 4, "score_threshold": 0.3, "stride": STRIDE, "nms_radius": 10.0}
    case = Case(
        [Operand("float32", None, x) for x in maps], [Operand("float32")] * 4, **options | changes
    )
    return tfl2jax.load(case.file("CUSTOM:PosenetDecoderOp"))


@pytest.mark.parametrize("seed", range(2))
def test_it_finds_the_people_best_first(seed):
    people = np.random.default_rng(seed).uniform(20, 70, (2, 17, 2)) + np.array(
        [[[0, 0]], [[80, 200]]]
    )
    maps = painted(people, logits=np.array([1.0, 3.0]))
    model = decoder(maps)
    for points, scores, totals, count in (model(*maps), jax.jit(model)(*maps)):
        assert count.tolist() == [2]
        np.testing.assert_allclose(points[0, :2], people[::-1], atol=1e-3)
        np.testing.assert_allclose(totals[0], [0.947, 0.709, 0, 0], atol=0.01)
        np.testing.assert_allclose(scores[0].mean(axis=1), totals[0], atol=1e-6)


def test_it_finds_nobody_in_an_empty_picture():
    maps = painted(np.full((1, 17, 2), 50.0), logits=np.array([-5.0]))
    assert not any(x.any() for x in decoder(maps)(*maps))
