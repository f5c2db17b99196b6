"""Whole data sets."""

import itertools

import jax
import numpy as np
import pytest
from building import Net, file_of
from checking import assert_equal
from hypothesis import given
from hypothesis import strategies as st

import tfl2jax
from tfl2jax import InputError


@pytest.fixture(scope="module")
def model():
    """Squares its input; large enough that a few hundred samples take several calls."""
    net = Net()
    x = net.input("int32", (1, 5000), name="x")
    return tfl2jax.load(file_of(net.returning(net.add("MUL", x, x, shape=(1, 5000)))))


@pytest.fixture(scope="module")
def subtract():
    net = Net()
    a, b = net.input("float32", (2,), name="a"), net.input("float32", (), name="b")
    return tfl2jax.load(file_of(net.returning(net.add("SUB", a, b))))


DATA = np.random.default_rng(0).integers(-999, 999, (700, 5000), np.int32)


@given(st.integers(0, 700), st.none() | st.integers(1, 800))
def test_any_count_in_any_batches(model, count, batch_size):
    result = model.predict(DATA[:count], batch_size=batch_size)
    assert type(result) is np.ndarray
    assert np.array_equal(result, DATA[:count] ** 2)


def test_two_programs_serve_every_count(model, caplog):
    model.predict(DATA[:1])
    model.predict(DATA)
    with jax.log_compiles():
        for count in (2, 31, 65, 333, 600):
            model.predict(DATA[:count])
    assert not caplog.records


def test_forms_of_data(model, tmp_path):
    data = DATA[:9]
    np.save(tmp_path / "data.npy", data.astype(np.int64))
    for form in (
        data[:, None],
        list(data),
        data.tolist(),
        np.asfortranarray(data),
        jax.numpy.asarray(data),
        np.load(tmp_path / "data.npy", mmap_mode="r"),
        iter([data[:4], data[4:4], data[4:]]),
    ):
        assert_equal(model.predict(form), data**2)
    assert model.predict([]).shape == model.predict(iter([])).shape == (0, 5000)


def test_batches_of_several_inputs(subtract):
    a, b = np.float32([[1, 2], [3, 4], [5, 6]]), np.float32([1, 2, 3])
    batches = [(a[:2], b[:2]), {"b": b[2:], "a": a[2:]}]
    assert_equal(subtract.predict(iter(batches)), a - b[:, None])
    assert_equal(subtract.predict(b=iter([b]), a=iter([a])), a - b[:, None])
    with pytest.raises(InputError, match="same number of samples"):
        subtract.predict(a, b[:2])


def test_a_generator_may_reuse_its_buffer(model):
    def refilled():
        buffer = np.empty_like(DATA[:100])
        for batch in np.split(DATA, 7):
            buffer[:] = batch
            yield buffer

    assert_equal(model.predict(refilled()), DATA**2)


def test_predict_iter_is_ordered_and_lazy(model):
    assert [len(x) for x in model.predict_iter(DATA[:10], batch_size=4)] == [4, 4, 2]
    endless = (np.full((1, 5000), n, np.int32) for n in itertools.count())
    assert [x[0, 0] for x in itertools.islice(model.predict_iter(endless), 4)] == [0, 1, 4, 9]


def test_ragged_samples_are_named(model):
    with pytest.raises(InputError, match=r"sample 2 has the shape \[7\]"):
        model.predict([DATA[0], DATA[1], DATA[2, :7]])
    with pytest.raises(InputError, match=r"along axis 0, as \[N, 5000\]"):
        model.predict(DATA[0])


def test_progress_shows_when_asked(model, capsys):
    model.predict(DATA[:3], progress=False)
    assert not capsys.readouterr().err
    model.predict(DATA[:3], progress=True)
    assert "3/3" in capsys.readouterr().err
