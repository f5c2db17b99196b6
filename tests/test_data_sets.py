"""Data sets in the forms that loaders give them."""

import re

import numpy as np
import pytest
from building import Net, dense_net, file_of
from checking import assert_equal
from hypothesis import given
from hypothesis import strategies as st

import tfl2jax
from tfl2jax import InputError

MODEL = tfl2jax.load(file_of(dense_net([[1, 2, 3], [0, -1, 1]], [3, 0])))
X = np.arange(120, dtype=np.float32).reshape(40, 3)
LABELS = np.arange(40)
EXPECTED = X @ np.float32([[1, 2, 3], [0, -1, 1]]).T + np.float32([3, 0])


class Lazy:
    def __init__(self, items):
        self.items, self.furthest = items, 0

    def __len__(self):
        return len(self.items)

    def __getitem__(self, index):
        assert type(index) is int
        self.furthest = max(self.furthest, index)
        return self.items[index]


@pytest.fixture(scope="module")
def difference():
    net = Net()
    a, b = (net.input("float32", (1, 3), name=name) for name in "ab")
    return tfl2jax.load(file_of(net.returning(net.add("SUB", a, b, shape=(1, 3)))))


@given(st.lists(st.integers(1, 39), unique=True), st.randoms(), st.sampled_from([None, 1, 7]))
def test_samples_and_batches_may_take_turns(cuts, random, batch_size):
    parts = np.split(X, sorted(cuts))
    items = (item for part in parts for item in (part if random.random() < 0.5 else [part]))
    assert_equal(MODEL.predict(items, batch_size=batch_size), EXPECTED)


@pytest.mark.parametrize("collection", [Lazy, iter])
@pytest.mark.parametrize(
    "items",
    [
        list(X),
        X.tolist(),
        list(X[:, None]),
        np.split(X, 4),
        [(x,) for x in X],
        [[x] for x in np.split(X, 4)],
        [{"pixels": x} for x in X],
    ],
)
def test_items_of_every_form(collection, items):
    assert_equal(MODEL.predict(collection(items)), EXPECTED)


def test_an_indexed_data_set_is_read_as_it_is_needed():
    data = Lazy(np.zeros((100_000, 3), np.float32))
    next(MODEL.predict_iter(data, batch_size=10))
    assert 9 <= data.furthest < 1000
    assert MODEL.predict(Lazy([])).shape == (0, 2)


def test_a_source_may_fill_one_buffer_again():
    def refilled():
        buffer = X[0].copy()
        for x in X:
            buffer[:] = x
            yield buffer

    assert_equal(MODEL.predict(refilled()), EXPECTED)


def test_several_inputs(difference):
    pairs = list(zip(3 * X, X, strict=True))
    for result in (
        difference.predict(Lazy(3 * X), X),
        difference.predict(b=iter(X), a=Lazy(3 * X)),
        difference.predict(Lazy(pairs)),
        difference.predict(list(pair) for pair in pairs),
        difference.predict({"b": b, "a": a} for a, b in pairs),
    ):
        assert_equal(result, 2 * X)


@pytest.mark.parametrize("collection", [Lazy, iter])
@pytest.mark.parametrize(
    "items",
    [
        list(zip(X, LABELS, strict=True)),
        [[X[:20], LABELS[:20]], [X[20:], LABELS[20:]]],
        [[X[:39], np.ones((39, 2))], [X[39:], np.ones((1, 2))]],
        [{"label": LABELS, "x": X}],
        [{"label": n, "name": "a", "image": x} for n, x in enumerate(X)],
    ],
)
def test_an_error_for_labels_shows_a_line_that_works(collection, items):
    with pytest.raises(InputError, match="Leave the others out") as error:
        MODEL.predict(collection(items))
    line = re.search(r"model\.predict.*", str(error.value))[0]
    assert_equal(eval(line, {"model": MODEL, "data": collection(items)}), EXPECTED)


def test_a_ragged_sample_is_named():
    for collection in (Lazy, iter):
        with pytest.raises(InputError, match="sample 40"):
            MODEL.predict(collection([*X, np.zeros(4, np.float32)]))
