"""Models that start from text, and starting from inner tensors."""

import pickle
from unittest import mock

import jax
import numpy as np
import pytest
from building import Net, file_of, quantized_net
from checking import assert_agree, assert_equal
from generators.text import hash_table

import tfl2jax
from tfl2jax.runtime.direct import Direct
from tfl2jax.testing import assert_parity, samples

VOCABULARY = np.array([b"good", b"bad", "caf\xe9".encode(), b"the"], object)
EMBEDDINGS = np.random.default_rng(0).standard_normal((5, 8), np.float32)


def text_net():
    """Looks up three words, and averages their embeddings."""
    net = Net()
    handle, filling = hash_table(net, VOCABULARY, np.arange(1, 5))
    words, unknown = net.input("string", (None, 3), name="words"), net.constant(0, "int64")
    ids = net.add(
        "HASHTABLE_FIND", handle, words, unknown, type="int64", shape=(None, 3), name="ids"
    )
    rows = net.add("GATHER", net.constant(EMBEDDINGS, name="table"), ids, shape=(None, 3, 8))
    return net.returning(
        net.add("MEAN", rows, net.constant([1], "int32"), shape=(None, 8))
    ), filling


FILE = file_of(*text_net())
WORDS, MEANS = (
    [["the", "caf\xe9", "?"], ["bad", "", "good"]],
    EMBEDDINGS[[[4, 3, 0], [2, 0, 1]]].mean(1),
)


@pytest.mark.parametrize(
    "form",
    [list, np.array, lambda x: np.char.encode(x), lambda x: np.array(x, np.dtypes.StringDType())],
)
def test_text_comes_in_any_form(form):
    model = pickle.loads(pickle.dumps(tfl2jax.load(FILE)))
    assert_agree(model(form(WORDS)), [MEANS])
    assert_agree(model.predict(form(WORDS)), [MEANS])


def test_predict_looks_up_whole_batches():
    model, words = tfl2jax.load(FILE), np.resize(np.array(WORDS), (3000, 3))
    with mock.patch.object(Direct, "call", side_effect=AssertionError):
        assert_agree(model.predict(words), [np.resize(MEANS, (3000, 8))])
    assert model.predict(words[:0]).shape == (0, 8)


def test_a_text_model_is_described_and_compared(oracle):
    assert "'words': string[?, 3]" in repr(tfl2jax.load(FILE))
    assert assert_parity(FILE, arithmetic="xnnpack").rows[0].tensor == "ids"


@pytest.mark.parametrize("wrong", [[[1, 2, 3]], np.zeros((1, 3)), [["a", "b", "c"], ["d"]]])
def test_what_is_no_text_is_refused(wrong):
    with pytest.raises(tfl2jax.InputError, match="takes strings"):
        tfl2jax.load(FILE)(wrong)


def test_under_a_transformation_the_error_names_the_way_round():
    model = tfl2jax.load(FILE)
    with pytest.raises(tfl2jax.UnsupportedError, match=r"inputs=\['ids'\]"):
        jax.grad(lambda model: model(WORDS).sum())(model)
    ids, rest = model.select("ids")(WORDS), model.select(inputs=["ids"])
    assert_agree(jax.jit(rest)(ids), [MEANS])
    gradient = jax.grad(lambda rest: rest(ids).sum())(rest).params["table"]
    np.testing.assert_allclose(gradient[:, 0], np.array([2, 1, 1, 1, 1]) / 3, 1e-6)


def test_the_interpreter_takes_and_gives_strings():
    interpreter = tfl2jax.Interpreter(model_content=FILE)
    (words,), (means,) = interpreter.get_input_details(), interpreter.get_output_details()
    assert words["dtype"] is np.bytes_
    interpreter.resize_tensor_input(words["index"], [2, 3])
    interpreter.allocate_tensors()
    interpreter.set_tensor(words["index"], np.array(WORDS))
    interpreter.invoke()
    assert_agree(interpreter.get_tensor(means["index"]), [MEANS])
    assert interpreter.get_tensor(words["index"])[0, 1] == "caf\xe9".encode()


def test_a_table_that_a_call_fills_is_refused():
    net, filling = text_net()
    filling.tensors[1] = filling.tensors[1].__class__("keys", "string", (4,))
    with pytest.raises(tfl2jax.UnsupportedError, match="not filled with constants"):
        tfl2jax.load(file_of(net, filling))


def test_a_loop_that_computes_strings_runs_on_the_host(oracle):
    main, test, body = nets = Net(), Net(), Net()
    carried = [(net.input("int32", [1]), net.input("string", [None])) for net in nets]
    test.returning(test.add("LESS", carried[1][0], test.constant([3], "int32"), type="bool"))
    count = body.add("ADD", carried[2][0], body.constant([1], "int32"))
    body.returning(count, body.add("TILE", carried[2][1], body.constant([2], "int32")))
    results = main.tensor("int32", [1]), main.tensor("string", [None])
    main.node(
        "WHILE", carried[0], results, options={"cond_subgraph_index": 1, "body_subgraph_index": 2}
    )
    model = tfl2jax.load(file_of(main.returning(*results), test, body))
    assert model(np.int32([1]), ["a", "b"])[1].tolist() == [b"a", b"b"] * 4


@pytest.mark.parametrize("arithmetic", ["reference", "xnnpack"])
def test_two_halves_make_the_whole(arithmetic, oracle):
    model = tfl2jax.load(file_of(quantized_net()), arithmetic=arithmetic)
    (x,) = samples.seeded(model.inputs, 5)
    head = pickle.loads(pickle.dumps(model.select(inputs="features")))
    assert [spec.key for spec in head.inputs] == ["features"]
    assert_equal(head.predict(model.select("features").predict(x)), model.predict(x))
    assert [row.tensor for row in assert_parity(head).rows] == ["flat", "scores"]


def test_only_what_lies_between_has_to_be_supported():
    net = Net()
    x, offset = net.input(shape=[4], name="x"), net.input(shape=[2], name="offset")
    halves = net.tensor(shape=[2], name="first"), net.tensor(shape=[2], name="second")
    net.node("SPLIT", [net.constant(0, "int32"), x], halves, options={"num_splits": 2})
    y = net.add("ADD", net.add("CUSTOM:Unknown", halves[0], shape=[2], name="known"), offset)
    file = file_of(net.returning(net.add("MUL", y, halves[1], shape=[2])))
    model = tfl2jax.load(file, inputs=["known", "second"])
    assert [spec.key for spec in model.inputs] == ["known", "second", "offset"]
    assert model([1, 2], [3, 4], offset=[1, 1]).tolist() == [6, 12]
    model = tfl2jax.load(file, inputs="first", outputs=["first", "second"])
    assert np.ravel(model([7, 7], x=[1, 2, 3, 4])).tolist() == [7, 7, 3, 4]
