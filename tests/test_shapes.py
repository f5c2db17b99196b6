"""Shapes that are only resolved while tracing."""

import jax
import numpy as np
import pytest
from building import Net, dense_net, file_of
from checking import assert_equal

import tfl2jax

X = np.arange(12, dtype=np.float32).reshape(3, 4)


def test_a_free_batch_is_one_call():
    net = Net()
    x = net.input("float32", (None, 4))
    model = tfl2jax.load(file_of(net.returning(net.add("SUM", x, net.constant([0], "int32")))))
    assert model.inputs[0].shape == (None, 4)
    assert model.outputs[0].shape == (4,)
    assert_equal(model(X), X.sum(axis=0))


@pytest.mark.parametrize("target", [[1, 4], [1, -1]])
def test_a_free_batch_that_a_constant_pins_is_many_calls(target):
    net = Net()
    x = net.input("float32", (None, 2, 2))
    net.returning(net.add("RESHAPE", x, net.constant(target, "int32"), shape=(None, 4)))
    assert_equal(tfl2jax.load(file_of(net))(X.reshape(3, 2, 2)), X)


def test_missing_shapes_are_inferred_with_their_free_sizes():
    net = Net()
    net.returning(net.add("ADD", net.input("float32", (None, 1)), net.input("float32", (5,))))
    assert tfl2jax.load(file_of(net)).outputs[0].shape == (None, 5)


def test_only_a_declared_batch_axis_is_dropped():
    net = Net()
    x = net.input("float32", (1, 4))
    net.returning(net.add("RESHAPE", x, net.constant([2, 2], "int32"), shape=(2, 2)))
    assert_equal(tfl2jax.load(file_of(net))(X), X.reshape(3, 2, 2))


def test_loose_shapes_are_a_choice():
    net = Net()
    file = file_of(net.returning(net.add("RELU", net.input("float32", (2, 2)))))
    assert_equal(tfl2jax.load(file, strict_shapes=False)(X), X)
    with pytest.raises(tfl2jax.InputError, match="strict_shapes=False"):
        tfl2jax.load(file)(X)


def test_a_node_that_cannot_take_its_operands_is_named():
    model = tfl2jax.load(file_of(dense_net(np.eye(4), np.zeros(4))), strict_shapes=False)
    with pytest.raises(tfl2jax.InputError, match=r"FULLY_CONNECTED \(subgraph 0, node 0.*\[1, 3\]"):
        model(X[:1, :3])


def test_an_input_that_sets_a_shape():
    net = Net()
    x, half = net.input("float32", (3, 4)), net.input("int32", (2,), name="half")
    model = tfl2jax.load(file_of(net.returning(net.add("RESHAPE", x, net.add("ADD", half, half)))))
    assert model(X, [1, 3]).shape == (2, 6)
    assert jax.jit(lambda x: model(x, [3, 1]))(X).shape == (6, 2)
    assert model.predict([X, X], [[3, 1], [3, 1]]).shape == (2, 6, 2)
    with pytest.raises(tfl2jax.InputError, match="sample 1 has the shape"):
        model.predict([X, X], [[3, 1], [1, 3]])
    with pytest.raises(tfl2jax.Error, match=r"RESHAPE.*concrete"):
        jax.jit(model)(X, np.int32([1, 3]))


def test_an_input_with_a_stored_value_may_be_left_out():
    net = Net()
    offset = net.input("float32", (1,), name="offset", data=np.float32([10]))
    model = tfl2jax.load(file_of(net.returning(net.add("SUB", net.input("float32", (1,)), offset))))
    assert model([1]).item() == -9
    assert model([2], [1]).item() == model([1], offset=[2]).item() == -1


def test_nodes_run_in_the_order_that_their_operands_need():
    net = Net()
    x = net.input("float32", (3, 4))
    net.returning(net.add("MUL", net.add("RELU6", net.add("ADD", x, x)), x))
    net.nodes.reverse()
    assert_equal(tfl2jax.load(file_of(net))(X), np.minimum(2 * X, 6) * X)


def positives():
    net = Net()
    x = net.input("float32", (None,))
    places = net.add(
        "WHERE", net.add("GREATER", x, net.constant(0, "float32"), type="bool"), type="int64"
    )
    picked = net.add("GATHER_ND", x, places)
    return file_of(net.returning(net.add("ADD", picked, picked)))


def test_a_shape_that_depends_on_data():
    model = tfl2jax.load(positives())
    assert model([1, -2, 3]).tolist() == [2, 6]
    assert model([-1, -2, -3]).shape == (0,)
    with pytest.raises(tfl2jax.UnsupportedError, match=r"WHERE.*Call the model directly"):
        jax.jit(model)(np.float32([1, -2, 3]))
    with pytest.raises(tfl2jax.UnsupportedError, match=r"WHERE.*on the host"):
        tfl2jax.load(positives(), options="disable-tflite-runtime-fallback=true")


def test_shape_arithmetic_on_symbolic_sizes():
    net = Net()
    x = net.input("float32", (None, None))
    size = net.add(
        "REDUCE_PROD", net.add("SHAPE", x, type="int32"), net.constant([0], "int32"), keep_dims=True
    )
    model = tfl2jax.load(file_of(net.returning(net.add("RESHAPE", x, size))))
    exported = jax.export.export(jax.jit(model))(
        jax.ShapeDtypeStruct(jax.export.symbolic_shape("a, b"), np.float32)
    )
    for x in (X, X[:1], X[:, :2]):
        assert_equal(exported.call(x), x.ravel())
        assert_equal(model(x), x.ravel())


def test_a_constant_that_pins_a_size_is_named():
    net = Net()
    x, target = net.input("float32", (3, None)), net.constant([12], "int32", name="twelve")
    model = tfl2jax.load(file_of(net.returning(net.add("RESHAPE", x, target))))
    with pytest.raises(tfl2jax.InputError, match=r"RESHAPE.*the constant 'twelve' = \[12\]"):
        model(X[:, :3])


def test_an_index_out_of_range():
    net = Net()
    table = net.constant([5, 6], "float32")
    model = tfl2jax.load(file_of(net.returning(net.add("GATHER", table, net.input("int32", (1,))))))
    with pytest.raises(tfl2jax.InputError, match=r"GATHER.*out of range"):
        model([2])
    with pytest.raises(tfl2jax.InputError, match=r"sample 1.*out of range"):
        model.predict([[0], [-1]])
    assert np.isnan(jax.jit(model)(np.int32([2]))).all()
