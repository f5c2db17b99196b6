"""Loops, variables and random generators."""

import jax
import numpy as np
import pytest
from building import Net, file_of
from checking import assert_equal, compilations
from scipy import stats

import tfl2jax
from tfl2jax import ir


def doubling_loop(count=None):
    """Doubles x, n times."""
    main, cond, body = Net(), Net(), Net()
    x, n = (
        main.input("float32", (2,)),
        main.input("int32", ()) if count is None else main.constant(count, "int32"),
    )
    results = [main.tensor(type) for type in ("int32", "int32", "float32")]
    options = {"cond_subgraph_index": 1, "body_subgraph_index": 2}
    main.node("WHILE", [main.constant(0, "int32"), n, x], results, options=options)
    for net in (cond, body):
        i, n, x = net.input("int32", ()), net.input("int32", ()), net.input("float32", (2,))
    cond.returning(cond.add("LESS", i, n, type="bool"))
    body.returning(body.add("ADD", i, body.constant(1, "int32")), n, body.add("ADD", x, x))
    return file_of(main.returning(results[2]), cond, body)


def running_total():
    """Adds x to a variable that starts at 100, and returns the sum."""
    main, setup = Net(), Net()
    main.node("CALL_ONCE", [], [], options={"init_subgraph_index": 1})
    handle = main.add("VAR_HANDLE", type="resource", shared_name="total")
    x = main.input("float32", (1,))
    total = main.add("ADD", main.add("READ_VARIABLE", handle, type="float32"), x)
    main.node("ASSIGN_VARIABLE", [handle, total], [])
    handle = setup.add("VAR_HANDLE", type="resource", shared_name="total")
    setup.node("ASSIGN_VARIABLE", [handle, setup.constant([100], "float32")], [])
    return file_of(main.returning(total), setup)


def test_a_loop_whose_length_is_an_input(oracle):
    model, x = tfl2jax.load(doubling_loop()), np.float32([1, 3])
    expected = [
        y for (y,) in oracle.run(doubling_loop(), [[x, np.array(n, np.int32)] for n in (0, 5)])
    ]
    np.testing.assert_array_equal([model(x, 0), model(x, 5)], expected)
    np.testing.assert_array_equal(model.predict([x, x], [0, 5]), expected)


def test_a_variable_is_a_value(oracle):
    model, xs = tfl2jax.load(running_total()), np.float32([[1], [2], [3]])
    expected = [y for (y,) in oracle.run(running_total(), xs[:, None], keep_state=True)]
    assert model.stateful
    state = model.init_state()
    for x, wanted in zip(xs, expected, strict=True):
        total, state = model.step(state, x)
        np.testing.assert_array_equal(total, wanted)
    _, totals = jax.lax.scan(lambda state, x: model.step(state, x)[::-1], model.init_state(), xs)
    np.testing.assert_array_equal(totals, expected)


def test_plain_calls_refuse_a_streaming_model():
    model = tfl2jax.load(running_total())
    for run in (model, model.predict):
        with pytest.raises(tfl2jax.InputError, match=r"model\.step"):
            run([1.0])


def test_a_counted_loop_has_gradients_and_is_not_unrolled():
    model, x = tfl2jax.load(doubling_loop(100)), np.float32([1, 3])
    assert jax.grad(lambda x: model(x)[0])(x).tolist() == [2.0**100, 0]
    assert jax.jit(model).lower(x).as_text().count("stablehlo.add") < 10


def test_clips_of_any_length_share_a_few_programs():
    model, random = tfl2jax.load(running_total()), np.random.default_rng(0)
    clips = [random.integers(0, 9, (n, 1)).astype(np.float32) for n in range(0, 2000, 10)]
    with compilations() as seen:
        scanned = [model.scan(model.init_state(), clip) for clip in clips]
    assert len(seen) <= 3
    for clip, (totals, _) in zip(clips, scanned, strict=True):
        assert_equal(totals, 100 + clip.cumsum(axis=0))
    state = model.init_state()
    for x in clips[-1]:
        _, state = model.step(state, x)
    assert_equal(*(tuple(last.values()) for last in (state, scanned[-1][1])))


def test_many_streams_at_once():
    model, xs = tfl2jax.load(running_total()), np.arange(12, dtype=np.float32).reshape(3, 4, 1)
    totals, states = jax.jit(jax.vmap(model.scan, (None, 0)))(model.init_state(), xs)
    assert_equal(totals, 100 + xs.cumsum(axis=1))
    assert_equal(jax.vmap(model.step)(states, xs[:, 0])[0], totals[:, -1] + xs[:, 0])


def test_signatures_share_their_state():
    write, read = Net(), Net()
    x, handle = (
        write.input("float32", (1,)),
        write.add("VAR_HANDLE", type="resource", shared_name="v"),
    )
    write.node("ASSIGN_VARIABLE", [handle, x], [])
    value = read.add(
        "READ_VARIABLE", read.add("VAR_HANDLE", type="resource", shared_name="v"), type="float32"
    )
    names = ir.Signature("write", 0, {"x": x}, {"x": x}), ir.Signature("read", 1, {}, {"v": value})
    model = tfl2jax.load(file_of(write.returning(x), read.returning(value), signatures=names))
    _, state = model.step(model.init_state(), x=[7])
    assert model.signature("read").step(state)[0].tolist() == [7]


def test_another_models_state_is_refused():
    with pytest.raises(tfl2jax.InputError, match="init_state"):
        tfl2jax.load(running_total()).step({}, [1.0])


def two_draws(op, *operands, type="float32"):
    net = Net()
    net.returning(net.add(op, *map(net.constant, operands), type=type, seed=3))
    model = tfl2jax.load(file_of(net))
    first, state = model.step(model.init_state())
    assert_equal(model.step(model.init_state())[0], first)
    second = model.step(state)[0]
    assert not np.array_equal(first, second)
    return np.concatenate([first, second], axis=None)


@pytest.mark.parametrize(
    ("op", "law"), [("RANDOM_UNIFORM", "uniform"), ("RANDOM_STANDARD_NORMAL", "norm")]
)
def test_random_values_follow_their_law(op, law):
    assert stats.kstest(two_draws(op, np.int32([50, 100])), law).pvalue > 0.01


def test_classes_are_drawn_by_their_odds():
    odds = np.float32([[0.5, 0.3, 0.2]])
    drawn = two_draws("MULTINOMIAL", np.log(odds) + 4, np.int32(5000), type="int32")
    assert stats.chisquare(np.bincount(drawn), [5000, 3000, 2000]).pvalue > 0.01


def test_a_variable_that_nothing_writes_makes_no_stream():
    net = Net()
    zeros = net.tensor("float32", (1, 2), is_variable=True)
    model = tfl2jax.load(
        file_of(net.returning(net.add("SUB", zeros, net.input("float32", (1, 2)))))
    )
    assert model.predict([[1, 2], [3, 4]]).tolist() == [[-1, -2], [-3, -4]]
