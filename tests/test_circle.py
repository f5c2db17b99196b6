"""What only Circle has. The published cases cover its quantization and its own ops."""

import numpy as np
import pytest
from building import Net, dense_net, file_of
from checking import CORPUS, assert_equal, needs_shared

import tfl2jax
from tfl2jax.formats import flatbuffer
from tfl2jax.formats.dialects import CIRCLE


def test_an_old_file_has_its_opcode_in_the_byte_alone():
    net = Net()
    ones, zeros = (net.constant([value], "float32") for value in (1, 0))
    net.returning(net.add("INSTANCE_NORM", net.input("float32", (1, 1, 2, 1)), ones, zeros))
    root = flatbuffer.decode(file_of(net, dialect="circle"), CIRCLE.schema)
    root["operator_codes"][0]["builtin_code"] = 0
    model = tfl2jax.load(flatbuffer.encode(root, CIRCLE.schema))
    np.testing.assert_allclose(model([[[[3], [7]]]]).ravel(), [-1, 1], rtol=1e-6)


def test_shuffled_weights():
    w, x = np.arange(96, dtype=np.float32).reshape(32, 3), np.float32([[1, 2, 3]])
    net = dense_net(w.reshape(2, 16, 3).swapaxes(1, 2).reshape(32, 3), np.zeros(32))
    net.nodes[0].options["weights_format"] = "SHUFFLED16x1FLOAT32"
    assert_equal(tfl2jax.load(file_of(net, dialect="circle"))(x), x @ w.T)


@pytest.mark.parametrize(
    "op", ["GRU", "BCQ_GATHER", "BCQ_FULLY_CONNECTED", "ATTENTION", "RUN_MODEL"]
)
def test_ops_without_an_oracle_are_refused_by_name(op):
    net = Net()
    with pytest.raises(tfl2jax.UnsupportedError, match=op):
        tfl2jax.load(file_of(net.returning(net.add(op, net.input())), dialect="circle"))


@pytest.mark.parametrize(
    ("change", "name"), [({"type": "MXFP4"}, "mxfp4"), ({"compression_type": "HUFFMAN"}, "HUFFMAN")]
)
def test_tensors_without_an_oracle_are_refused_by_name(change, name):
    root = flatbuffer.decode(file_of(dense_net([[1]], [0]), dialect="circle"), CIRCLE.schema)
    root["subgraphs"][0]["tensors"][1].update(change)
    with pytest.raises(tfl2jax.UnsupportedError, match=name):
        tfl2jax.load(flatbuffer.encode(root, CIRCLE.schema))


@needs_shared
def test_a_custom_op_inside_a_loop():
    model = tfl2jax.load(
        CORPUS / "ops" / "one_while_000.circle", custom_ops={"BatchMatMulV2": lambda a, b: a * b}
    )
    x = np.float32([[1, 2, 3], [4, 5, 6]])
    assert_equal(model(0, x), np.int32(0))
    assert_equal(model(10, x), np.int32(11))
