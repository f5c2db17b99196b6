"""Other runtimes' integers, and the differentiable form."""

import jax
import numpy as np
import pytest
from building import Net, file_of, quantized_net
from checking import assert_equal

import tfl2jax
from tfl2jax.testing import samples


def test_micro_rounds_a_dense_layer_as_tflite_micro_does(oracle):
    pytest.importorskip("tflite_micro")
    file = file_of(quantized_net())
    micro, reference = (tfl2jax.load(file, arithmetic=name) for name in ("micro", "reference"))
    (x,) = samples.seeded(micro.inputs, 2000)
    expected = np.concatenate(
        [y for (y,) in oracle.run(file, x[:, None], runtime="micro", keep_state=True)]
    )
    assert_equal(micro.predict(x), expected)
    assert not np.array_equal(reference.predict(x), expected)


def test_what_a_runtime_lacks_is_refused_by_name():
    with pytest.raises(tfl2jax.UnsupportedError, match=r"CONV_2D.*'micro' arithmetic.*uint8"):
        tfl2jax.load(file_of(quantized_net(type="uint8")), arithmetic="micro")


def test_the_float_form_of_a_dense_layer():
    net = Net()
    x = net.input("int8", (1, 2), q=(0.5, 3))
    w = net.constant([[2, 4], [-6, 8]], "int8", q=([0.25, 0.5], 0, 0), name="w")
    bias = net.constant([8, 4], "int32", q=([0.125, 0.25], 0, 0))
    net.returning(net.add("FULLY_CONNECTED", x, w, bias, q=(1.0, 0)))
    model = tfl2jax.load(file_of(net), arithmetic="float")
    assert model.params["w"].tolist() == [[0.5, 1], [-3, 4]]
    assert model([[0.125, 1]]).tolist() == [[2.0625, 4.625]]
    assert jax.grad(lambda x: model(x).sum())(np.float32([[1, 1]])).tolist() == [[-2.5, 5]]
