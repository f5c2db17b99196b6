"""What calls hold on to, and how they end: buffers, threads, processes and loops."""

import gc
import os
import weakref

import jax
import numpy as np
import pytest
from building import Net, dense_net, file_of
from checking import assert_equal, compilations, output_of, start_python
from test_state import doubling_loop, running_total

import tfl2jax
from tfl2jax import limits


def negation(shape=(1, 4)):
    net = Net()
    return tfl2jax.load(
        file_of(net.returning(net.add("NEG", net.input("float32", shape), shape=shape)))
    )


def on_the_host(function):
    return lambda x: jax.pure_callback(function, x, x, vmap_method="sequential")


def test_siblings_run_their_own_callbacks():
    net = Net()
    x = net.input("float32", (1, 2))
    net.returning(*(net.add(f"CUSTOM:{name}", x, shape=(1, 2), name=name) for name in "ab"))
    ops = {"a": on_the_host(np.negative), "b": on_the_host(np.square)}
    model, x = tfl2jax.load(file_of(net), custom_ops=ops), np.float32([[2, 3]])
    for name, expected in (("a", -x), ("b", x * x)):
        assert_equal(model.select(name)(x), expected)
        assert_equal(model.select(name).predict(x), expected)


def test_other_weights_run_in_the_same_program():
    model, x = tfl2jax.load(file_of(dense_net([[1, 2], [3, 5]], [0, 1]))), np.float32([[1, 1]])
    assert model(x).tolist() == [[3, 9]]
    with compilations() as compiled:
        assert model.replace(params={"w": np.float32([[2, 2], [7, 5]])})(x).tolist() == [[4, 13]]
    assert not compiled


def test_a_model_that_has_been_through_grad_is_freed():
    model = tfl2jax.load(file_of(dense_net([[1, 2]], [3])))
    jax.grad(lambda model: model(np.float32([[1, 1]])).sum())(model)
    blueprint = weakref.ref(model._plan.blueprint)
    del model
    gc.collect()
    assert blueprint() is None


@pytest.mark.parametrize("way", ["call", "step", "vmap"])
def test_an_input_may_be_refilled_as_soon_as_the_call_returns(way):
    net, shape = Net(), (1, 256, 256)
    x, identity = net.input("float32", shape), net.constant(np.eye(256), "float32")
    y = net.add("BATCH_MATMUL", net.add("BATCH_MATMUL", x, identity), identity, shape=shape)
    model = tfl2jax.load(file_of(net.returning(net.add("ADD", x, y, shape=shape))))
    ways = {"call": model, "step": lambda x: model.step({}, x)[0]}
    run = ways.get(way, lambda x: jax.vmap(lambda gain: gain * model(x))(np.float32([1])))
    memory = np.empty(2**16 + 16, np.float32)
    buffer = memory[-memory.ctypes.data % 64 // 4 :][: 2**16].reshape(shape)
    results = []
    for frame in range(20):
        buffer[...] = frame
        results.append(run(buffer))
    assert [np.unique(y).tolist() for y in results] == [[2 * frame] for frame in range(20)]


@pytest.mark.parametrize(
    "value", [np.int32([1]), np.float32([1, 2]), np.float32(1), jax.numpy.int32([1]), "text"]
)
def test_state_that_does_not_fit_is_refused(value):
    model, x = tfl2jax.load(running_total()), np.float32([1])
    (key,) = model.init_state()
    assert model.step({key: [5.0]}, x)[0].tolist() == [6]
    with pytest.raises(tfl2jax.InputError, match="total"):
        model.step({key: value}, x)
    with pytest.raises(tfl2jax.InputError, match="total"):
        model.scan({key: value}, x[None])


@pytest.mark.parametrize("count", [None, 9])
def test_only_a_direct_call_limits_a_loop(count, monkeypatch):
    monkeypatch.setattr(limits, "ITERATIONS", 8)
    model = tfl2jax.load(doubling_loop(count))
    inputs = [np.float32([1, 3]), 9][: len(model.inputs)]
    assert jax.jit(model)(*inputs).tolist() == [512, 1536]
    with pytest.raises(tfl2jax.InputError, match="never turns false"):
        model(*inputs)
    assert tfl2jax.load(doubling_loop(8))(inputs[0]).tolist() == [256, 768]
    assert tfl2jax.load(doubling_loop())(inputs[0], 8).tolist() == [256, 768]


def test_calls_work_under_a_transfer_guard_and_without_jit():
    x, batch = jax.device_put((np.float32([1, 3]), np.ones((5, 4), np.float32)))
    for context in (jax.transfer_guard("disallow"), jax.disable_jit()):
        loop, total, negate = (
            tfl2jax.load(doubling_loop(2)),
            tfl2jax.load(running_total()),
            negation(),
        )
        state, steps = total.init_state(), jax.device_put(np.float32([[1], [2]]))
        with context:
            results = loop(x), negate(batch), total.scan(state, steps)[0]
        assert [y.ravel()[-1] for y in results] == [12, -1, 103]


def test_a_short_batch_does_not_keep_the_room_for_a_full_one():
    code = """
        import resource, numpy as np, tfl2jax
        from tests.building import Net, file_of
        net = Net()
        y = net.add("TILE", net.input("float32", (1, 4)), net.constant([1, 64], "int32"))
        model, batch = tfl2jax.load(file_of(net.returning(y))), np.ones((300, 4), np.float32)
        def peak(count):
            model.predict(iter([batch] * count))
            return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024
        print("grew", -peak(10) + peak(100))
    """
    assert int(output_of(start_python(code)).split("grew")[1]) < 150


def test_finished_batches_come_before_the_source_s_error():
    def source():
        yield from (np.full((1, 4), i, np.float32) for i in range(5))
        raise OSError("unreadable")

    results = negation().predict_iter(source())
    assert [next(results)[0, 0] for _ in range(5)] == [0, -1, -2, -3, -4]
    with pytest.raises(OSError, match="unreadable"):
        next(results)


def test_errors_say_which_sample_and_what_to_do():
    with pytest.raises(tfl2jax.InputError, match=r"sample 0 is \[7\]"):
        negation().predict([np.zeros(7), np.zeros(4)])
    with pytest.raises(tfl2jax.InputError, match="windows of 100 values") as error:
        negation((100,))(np.zeros(250))
    assert "strict_shapes" not in str(error.value)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_is_refused_and_a_late_thread_is_served():
    code = """
        import os, threading, numpy as np, tfl2jax
        from tests.building import dense_net, file_of
        model, x = tfl2jax.load(file_of(dense_net([[1, 2]], [3]))), np.ones((4, 2), np.float32)
        if os.fork() == 0:
            try:
                model.predict(x)
            except tfl2jax.BackendError as error:
                print(error, flush=True)
            os._exit(0)
        os.wait()
        def work():
            threading.main_thread().join()
            print("total", model.predict(x).sum())
        threading.Thread(target=work).start()
    """
    output = output_of(start_python(code))
    assert "get_context('spawn')" in output and "total 24.0" in output
