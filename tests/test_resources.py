"""Threads, memory, and the short cuts that keep time and programs few."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.extend
import numpy as np
import pytest
from building import Net, dense_net, file_of, quantized_net
from checking import assert_equal, compilations, output_of, start_python

import tfl2jax
from tfl2jax.calling.binding import Mode, bind
from tfl2jax.model.memo import MOST_SHAPES
from tfl2jax.runtime.compiler import Compiler
from tfl2jax.testing import samples


def test_calls_from_several_threads_at_once():
    file = file_of(quantized_net())
    model, (images,) = tfl2jax.load(file), samples.seeded(tfl2jax.load(file).inputs, 48)
    expected = tfl2jax.load(file).predict(images)
    ways = [model, jax.jit(model), model.predict, lambda x: model(np.tile(x, (3, 1, 1, 1)))[:1]]
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda i: ways[i % 4](images[i]), range(len(images))))
    assert_equal(np.concatenate(results), expected)


def test_a_dropped_model_leaves_nothing_behind():
    model, x = tfl2jax.load(file_of(dense_net(np.ones((37, 41)), np.ones(37)))), np.ones((1, 41))
    gc.collect()
    before = len(jax.extend.backend.get_backend().live_executables())
    for run in (model, model, model.predict, jax.jit(model)):
        run(x)
    blueprint = weakref.ref(model._plan.blueprint)
    del model, run
    gc.collect()
    assert blueprint() is None
    assert len(jax.extend.backend.get_backend().live_executables()) <= before
    assert not [x for x in jax.live_arrays() if x.size == 37 * 41]


def test_many_input_sizes_keep_a_bounded_number_of_programs():
    net = Net()
    model = tfl2jax.load(file_of(net.returning(net.add("NEG", net.input("float32", (1, None))))))
    for size in range(1, 2 * MOST_SHAPES):
        assert_equal(model(x := np.ones((1, size), np.float32)), -x)
    assert len(Compiler.of(model._plan.blueprint)._executables) == MOST_SHAPES


def test_a_repeated_call_is_still_checked():
    net = Net()
    picked = net.add("GATHER", net.constant([4, 5], "float32"), net.input("int32", (1,)))
    model = tfl2jax.load(file_of(net.returning(picked)))
    assert [model(np.int32([i])).item() for i in (0, 1, 0)] == [4, 5, 4]
    with pytest.raises(tfl2jax.InputError, match="out of range"):
        model(np.int32([2]))


def test_a_free_batch_of_independent_samples_needs_one_program():
    model = tfl2jax.load(file_of(quantized_net(batch=None)))
    images = samples.seeded(model.inputs, 9)[0][:, 0]
    expected = np.concatenate([model(x[None]) for x in images])
    assert_equal(model(images), expected)
    with compilations() as compiled:
        for count in (2, 5, 7):
            assert_equal(model(images[:count]), expected[:count])
    assert not compiled


@pytest.mark.parametrize("op", ["MEAN", "REVERSE_V2", "CUMSUM"])
def test_a_free_batch_whose_samples_mix_is_not_split(op):
    net = Net()
    x = net.input("float32", (None, 2))
    mixed = net.add(op, x, net.constant([0], "int32"), shape=(None, 2))
    model = tfl2jax.load(file_of(net.returning(net.add("SUB", x, mixed, shape=(None, 2)))))
    data = np.float32([[1, 2], [3, 4], [8, 9]])
    by_op = {"MEAN": data.mean(0), "REVERSE_V2": data[::-1], "CUMSUM": data.cumsum(0)}
    assert_equal(model(data), data - by_op[op])


def sliced(x, net, stride):
    bounds = (net.constant(n, "int32") for n in ([0, 1], [0, 0], [stride, 1]))
    return net.add("STRIDED_SLICE", x, *bounds, shape=(None, 1), begin_mask=1, end_mask=3)


def totals(x, net, op):
    sums = net.add("SUM", x, net.constant([1], "int32"), shape=(None,))
    return net.add(op, sums, shape=(None,), **({"beta": 0.0} if op == "SOFTMAX" else {}))


@pytest.mark.parametrize(
    ("build", "how", "expected", "is_split"),
    [
        (sliced, 1, [[2], [4]], True),
        (sliced, -1, [[4], [2]], False),
        (totals, "NEG", [-3, -7], True),
        (totals, "SOFTMAX", [0.5, 0.5], False),
    ],
)
def test_a_free_batch_through_slices_and_scalars(build, how, expected, is_split):
    net, data = Net(), np.float32([[1, 2], [3, 4]])
    model = tfl2jax.load(file_of(net.returning(build(net.input("float32", (None, 2)), net, how))))
    assert bind(model._plan, [data]).mode == (Mode.SPLITTABLE if is_split else Mode.ONCE)
    assert_equal(model(data), np.float32(expected))


@pytest.mark.skipif(jax.__version_info__ < (0, 12), reason="older JAX hangs wherever this runs")
def test_a_custom_op_may_call_back_into_jax():
    """With the callbacks on all of XLA's threads, their products would never start."""
    code = """
        import jax, numpy as np, tfl2jax
        from tests.building import Net, file_of
        net, shape = Net(), (1, 256, 256)
        net.returning(net.add("CUSTOM:Square", net.input("float32", shape), shape=shape))
        def square(x):
            return np.asarray((jax.numpy.complex64(x[0]) @ jax.numpy.complex64(x[0])).real[None])
        def on_host(x):
            return jax.pure_callback(square, x, x, vmap_method="sequential")
        tfl2jax.runtime.sizing._CACHED_BYTES = 1
        model = tfl2jax.load(file_of(net), custom_ops={"Square": on_host})
        print("least", model.predict(np.ones((64, 256, 256), np.float32)).min())
    """
    assert "least 256.0" in output_of(start_python(code))


def test_a_variable_on_both_sides_of_a_shape_that_depends_on_data():
    net = Net()
    net.node("VAR_HANDLE", [], [handle := net.tensor("resource")], options={"shared_name": "n"})
    old = net.add("READ_VARIABLE", handle, type="int32")
    found = net.add("WHERE", net.input("bool", (3,)), type="int32")
    total = net.add("ADD", old, net.add("SUM", found, net.constant([0, 1], "int32")))
    net.node("ASSIGN_VARIABLE", [handle, total], [])
    model = tfl2jax.load(file_of(net.returning(total)))
    totals, _ = model.scan(model.init_state(), np.array([[0, 1, 1], [0, 0, 1]], bool))
    assert totals.tolist() == [3, 5]


def test_vmap_keeps_results_and_gradients():
    net = Net()
    a, b = (net.input("float32", (1, 2)) for _ in range(2))
    model = tfl2jax.load(file_of(net.returning(net.add("MUL", a, b, shape=(1, 2)))))
    x = np.arange(10, dtype=np.float32).reshape(5, 1, 2)
    assert_equal(jax.jit(jax.vmap(model))(x, x + 1), x * (x + 1))
    assert_equal(jax.jit(model)(x[:, 0], x[:, 0]), x[:, 0] ** 2)
    assert_equal(jax.vmap(model, (0, None))(x, x[1]), x * x[1])
    assert_equal(jax.vmap(jax.vmap(model))(*[np.stack([x] * 3)] * 2)[2], x * x)
    assert_equal(jax.grad(lambda x: jax.vmap(model)(x, x).sum())(x), 2 * x)
    assert_equal(jax.vmap(jax.grad(lambda x: model(x, x).sum()))(x), 2 * x)


def test_equal_programs_that_read_different_inputs_are_told_apart():
    net = Net()
    a, b = (net.add("NEG", net.input("float32", (2,))) for _ in range(2))
    model, x = tfl2jax.load(file_of(net.returning(a, b))), np.float32([1, 2])
    for index, expected in ((a, -x), (b, -3 * x)):
        assert_equal(model.select(index)(x, 3 * x), expected)
        assert_equal(model.select(index).predict(x[None], 3 * x[None])[0], expected)
