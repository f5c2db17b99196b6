"""A model is a value: its weights are its only leaves, and nothing about it goes stale."""

import pickle

import jax
import numpy as np
import pytest
from building import Net, dense_net, file_of, quantized_net
from checking import assert_equal

import tfl2jax
from tfl2jax.testing import samples


@pytest.mark.parametrize("type", ["int8", "uint8"])
def test_edits_equal_a_fresh_load(type):
    model, fresh = (tfl2jax.load(file_of(quantized_net(seed, type))) for seed in (0, 1))
    (x,) = samples.seeded(model.inputs, 4)
    expected = fresh.predict(x)
    assert not np.array_equal(model.predict(x), expected)
    model(x[0])
    for edited in (
        model.replace(params=fresh.params),
        jax.tree.map(lambda _, new: new, model, fresh),
        pickle.loads(pickle.dumps(fresh)),
    ):
        assert_equal(edited.predict(x), expected)
        assert_equal(edited(x[0]), expected[:1])
        assert_equal(jax.jit(lambda model, x: model(x))(edited, x[0]), expected[:1])


def test_params_are_the_only_leaves():
    model = tfl2jax.load(file_of(quantized_net()))
    assert list(model.params) == ["conv/weights", "conv/bias", "dense/weights", "dense/bias"]
    assert_equal(tuple(jax.tree.leaves(model)), tuple(model.params.values()))
    with pytest.raises(AttributeError, match="immutable"):
        model.params = {}
    with pytest.raises(ValueError, match="read-only"):
        model.params["conv/bias"][0] = 1


def test_folding_keeps_float16_weights_as_params():
    net = Net()
    w = net.add("DEQUANTIZE", net.constant([2], "float16", name="w"), type="float32")
    model = tfl2jax.load(file_of(net.returning(net.add("MUL", net.input("float32", (1,)), w))))
    assert model([3]).item() == 6
    assert model.replace(params={"w": [4.0]})([3]).item() == 12


def test_new_weights_need_no_new_program(monkeypatch):
    model = tfl2jax.load(file_of(dense_net([[1, 2]], [3])))
    model([[1, 1]])
    monkeypatch.delattr(jax.stages.Lowered, "compile")
    assert jax.tree.map(lambda leaf: 2 * leaf, model)([[1, 1]]).item() == 12


def test_the_callers_array_is_not_shared():
    weights = np.float32([[1, 2]])
    model = tfl2jax.load(file_of(dense_net([[0, 0]], [0]))).replace(params={"w": weights})
    weights[:] = 9
    assert model([[1, 1]]).item() == 3


def test_the_file_may_be_overwritten(tmp_path):
    (path := tmp_path / "model.tflite").write_bytes(file_of(dense_net([[1, 2]], [3])))
    model = tfl2jax.load(path)
    with path.open("r+b") as file:
        file.write(file_of(dense_net([[7, 7]], [7])))
    assert model([[1, 1]]).item() == 6


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"conv/bais": 0}, "Did you mean 'conv/bias'"),
        ({"conv/bias": np.zeros(3, np.int32)}, r"int32\[4\], but got int32\[3\]"),
        ({"conv/bias": np.full(4, 0.5)}, "cannot hold"),
        ({"conv/bias": np.full(4, 2**40)}, "cannot hold"),
    ],
)
def test_bad_params_are_refused(params, message):
    with pytest.raises(tfl2jax.InputError, match=message):
        tfl2jax.load(file_of(quantized_net())).replace(params=params)
