"""A call or a step like an earlier one goes straight to its program, and misses no mistake."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from building import Net, file_of, quantized_net
from checking import assert_equal

import tfl2jax
from tfl2jax.runtime.runner import Runner


def embedding(**options):
    """`new = old + gain * table[token]`, which is also the output."""
    net = Net()
    old, gain = (net.input("float32", (1, 2), name=name) for name in ("old", "gain"))
    token, table = net.input("int32", (1,), name="token"), net.constant([[1, 2], [3, 4]], "float32")
    row = net.add("EMBEDDING_LOOKUP", token, table, type="float32", shape=(1, 2))
    new = net.add("ADD", old, net.add("MUL", row, gain, shape=(1, 2)), shape=(1, 2), name="new")
    return tfl2jax.load(file_of(net.returning(new, new)), **options)


@pytest.fixture
def long_ways(monkeypatch):
    """Grows by one for each call that is bound and dispatched."""
    calls, run = [], Runner.run
    monkeypatch.setattr(Runner, "run", lambda self, call: calls.append(call) or run(self, call))
    return calls


@pytest.fixture
def warm():
    model = embedding(carry={"new": "old"})
    model.step(model.init_state(), [[1, 1]], [0])
    return model


def test_calls_by_position_and_by_name(long_ways):
    model, ones = embedding(), np.ones((1, 2), np.float32)
    assert model(ones, 2 * ones, np.int32([1]))[0].tolist() == [[7, 9]]
    assert model(token=[1], gain=ones, old=2 * ones)[0].tolist() == [[5, 6]]
    assert model(ones, token=np.int64([0]), gain=[[3, 3]])[0].tolist() == [[4, 7]]
    assert len(long_ways) == 1


def test_steps(long_ways, warm):
    state = warm.init_state()
    for token in (0, 1, 1):
        y, state = warm.step(state, token=[token], gain=[[1, 1]])
    assert y.tolist() == state["carry/old"].tolist() == [[7, 10]]
    assert len(long_ways) == 1


def test_steps_of_a_part_without_state(long_ways, warm):
    part, state = warm.select("gain"), warm.init_state()
    long_ways.clear()
    for _ in range(2):
        _, after = part.step(state, [[1, 1]], [0])
        assert after is not state
        assert after["carry/old"] is state["carry/old"]
    assert len(long_ways) == 1


@pytest.mark.parametrize(
    ("state", "token", "message"),
    [
        (np.zeros((1, 2), np.float32), [2], "EMBEDDING_LOOKUP"),
        (np.zeros((1, 2), np.float32), [0.5], "float64 values"),
        (np.zeros((1, 2), np.float32), [0, 0], r"the shape \[2\]"),
        (np.zeros((2, 2), np.float32), [0], "The state 'carry/old' has the shape"),
        (np.zeros((1, 2), np.int32), [0], "int32 values"),
    ],
)
def test_mistakes_still_raise(warm, state, token, message):
    with pytest.raises(tfl2jax.InputError, match=message):
        warm.step({"carry/old": jnp.asarray(state)}, [[1, 1]], token)


def test_a_state_that_needs_converting_gets_it_each_time(warm):
    for _ in range(2):
        for old in (np.ones((1, 2), np.float32), jnp.ones((1, 2), jnp.float16)):
            y, _ = warm.step({"carry/old": old}, [[1, 1]], [0])
            assert_equal(y, np.float32([[2, 3]]))


def test_a_traced_state_takes_the_long_way(warm):
    y, _ = jax.jit(lambda state: warm.step(state, [[1, 1]], [1]))(warm.init_state())
    assert y.tolist() == [[3, 4]]


def test_real_inputs_are_still_held_to_their_range(long_ways):
    model = tfl2jax.load(file_of(quantized_net()), float_io=True)
    x = np.full((1, 6, 6, 3), 0.5, np.float32)
    assert_equal(model(x), model(x))
    assert len(long_ways) == 1
    with pytest.raises(tfl2jax.InputError, match="outside its range"):
        model(255 * x)
