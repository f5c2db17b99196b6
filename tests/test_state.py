"""Loops and variables."""

import jax
import numpy as np
import pytest
from building import Net, file_of

import tfl2jax


def doubling_loop():
    """Doubles x, n times."""
    main, cond, body = Net(), Net(), Net()
    x, n = main.input("float32", (2,)), main.input("int32", ())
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
