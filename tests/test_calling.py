"""Arguments, shapes, names and transformations of a call."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from building import Net, dense_net, file_of, quantized_net
from checking import assert_equal

import tfl2jax
from tfl2jax import InputError, ir
from tfl2jax.testing import samples


@pytest.fixture(scope="module")
def model():
    return tfl2jax.load(file_of(quantized_net()))


@pytest.fixture(scope="module")
def images(model):
    return samples.seeded(model.inputs, 5)[0][:, 0]


@pytest.fixture(scope="module")
def scores(model, images):
    return np.concatenate([model(image[None]) for image in images])


@pytest.fixture(scope="module")
def two_by_two():
    net = Net()
    a, b = (net.input("float32", (1, 2), name=f"serving_{name}:0") for name in "ab")
    total, gap = (net.add(op, a, b, shape=(1, 2), name=op.lower()) for op in ("ADD", "SUB"))
    names = ir.Signature("serve", 0, {"b": b, "a": a}, {"minus": gap, "plus": total})
    return tfl2jax.load(file_of(net.returning(total, gap), signatures=(names,)))


def test_public_names():
    assert all(hasattr(tfl2jax, name) for name in tfl2jax.__all__)
    errors = [getattr(tfl2jax, name) for name in tfl2jax.__all__ if name.endswith("Error")]
    assert len(errors) == 6
    assert all(issubclass(error, tfl2jax.Error) for error in errors)


def test_specs(model):
    (image,) = model.inputs
    assert (image.name, image.index, image.shape, image.dtype) == (
        "image",
        0,
        (1, 6, 6, 3),
        np.int8,
    )
    assert image.quantization == (1 / 128, -3)
    assert image.real_range == (-125 / 128, 130 / 128)
    assert image.labels is image.normalization is None
    assert model.tensors["flat"].shape == (1, 36)
    assert "'image': int8[1, 6, 6, 3]" in repr(model)


def test_a_leading_axis_means_independent_calls(model, images, scores):
    assert_equal(model(images), scores)
    assert_equal(jax.jit(model)(images), scores)
    assert_equal(jax.vmap(model)(images[:, None])[:, 0], scores)
    assert_equal(jax.lax.map(model, images[:, None])[:, 0], scores)
    assert model(images[:0]).shape == (0, 5)


def test_a_concrete_call_inside_a_trace(images, scores):
    fresh = tfl2jax.load(file_of(quantized_net()))
    assert_equal(jax.jit(lambda: fresh(images[:1]))(), scores[:1])
    assert_equal(jax.jit(lambda: fresh(images))(), scores)
    assert_equal(fresh(images[:1]), scores[:1])


def test_export_with_a_symbolic_batch(model, images, scores):
    shape = jax.export.symbolic_shape("n, 6, 6, 3")
    export = jax.export.export(jax.jit(model), platforms=["cpu", "cuda"])
    restored = jax.export.deserialize(export(jax.ShapeDtypeStruct(shape, np.int8)).serialize())
    assert_equal(restored.call(images), scores)


def test_gradients_flow_through_a_float_model():
    model = tfl2jax.load(file_of(dense_net([[1, 2], [3, 4]], [0, 0])))
    x = np.float32([[5, 7]])
    by_model, by_x = jax.grad(lambda m, x: m(x).sum(), (0, 1))(model, x)
    assert by_x.tolist() == [[4, 6]]
    assert by_model.params["w"].tolist() == [[5, 7], [5, 7]]


def test_names_of_inputs_and_outputs(two_by_two):
    a, b = np.float32([[5, 6]]), np.float32([[1, 2]])
    for result in (
        two_by_two(a, b),
        two_by_two(b=b, a=a),
        two_by_two(a, **{"serving_b:0": b}),
        jax.jit(two_by_two)(a, b),
        pickle.loads(pickle.dumps(two_by_two.predict(b=b, a=a))),
    ):
        assert_equal(result, (a + b, a - b))
        assert_equal((result["plus"], result["sub"]), result)
    with pytest.raises(InputError, match="Did you mean 'minus'"):
        result["minos"]


@pytest.mark.parametrize(
    ("positional", "named", "message"),
    [
        (1, "", r"takes 2 inputs but got 1.*'serving_a:0': float32\[1, 2\]"),
        (3, "", "takes 2 inputs but got 3"),
        (1, "c", "no input 'c'"),
        (1, "a", "given twice"),
    ],
)
def test_wrong_count_or_name(two_by_two, positional, named, message):
    x = np.float32([[0, 0]])
    with pytest.raises(InputError, match=message):
        two_by_two(*[x] * positional, **dict.fromkeys(named, x))


@pytest.mark.parametrize(
    ("shape", "advice"),
    [((6, 6, 3), "leading axis"), ((1, 3, 6, 6), "channels last"), ((1, 7, 6, 3), "Resize")],
)
def test_wrong_shape(model, shape, advice):
    with pytest.raises(InputError, match=rf"'image': int8\[1, 6, 6, 3\] got the shape.*{advice}"):
        model(np.zeros(shape, np.int8))


def test_harmless_conversions(model, images, scores, two_by_two):
    assert_equal(model(images.tolist()), scores)
    assert_equal(model(images.astype(np.int64)), scores)
    assert_equal(model(jnp.asarray(images)), scores)
    assert_equal(two_by_two([[1, 2]], np.float64([[3, 4]]))[0], np.float32([[4, 6]]))


def test_the_classic_slips(model, images, two_by_two):
    for slip in (images.astype(np.float32), images.view(np.uint8), images.astype(int) * 3):
        with pytest.raises(InputError, match=r"real values from -0\.97"):
            model(slip)
    with pytest.raises(InputError, match="int32"):
        jax.jit(model)(images.astype(np.int32))
    with pytest.raises(InputError, match="got uint8"):
        two_by_two(np.uint8([[1, 2]]), [[1, 2]])
    with pytest.raises(InputError, match="array of numbers"):
        model("cat.jpg")


def test_float_io(images, scores):
    model = tfl2jax.load(file_of(quantized_net()), float_io=True)
    real = (images.astype(np.float32) + 3) / 128
    assert model.inputs[0].dtype == model.outputs[0].dtype == np.float32
    assert_equal(model(real), (scores.astype(np.float32) - 7) * np.float32(0.2))
    edges = np.zeros((1, 6, 6, 3), np.float32)
    edges.flat[:5] = 0.5 / 128, -0.5 / 128, 1e12, np.inf, -np.inf
    assert (model.select("image")(edges).ravel()[:5] * 128).tolist() == [1, -1, 130, 130, -125]
    for run in (model, model.predict):
        with pytest.raises(InputError, match="float_io"):
            run(images)
        with pytest.raises(InputError, match="outside its range"):
            run(real * 255)


def test_selecting_inner_tensors_needs_only_their_ops(model, images):
    net = quantized_net()
    net.returning(net.add("CUSTOM:Mystery", net.outputs[0]))
    inner = tfl2jax.load(file_of(net), outputs=["features", model.tensors["flat"].index])
    features, flat = inner(images)
    assert_equal(features, model.select("features")(images))
    assert_equal(flat, features.reshape(5, 36))


def test_repeated_names_need_keys():
    net = Net()
    x = net.input("float32", (2,), name="")
    model = tfl2jax.load(
        file_of(net.returning(net.add("RELU", net.add("ADD", x, x, name="t"), name="t")))
    )
    assert list(model.tensors) == ["#0:0", "t#0:1", "t#0:2"]
    assert model.select("t#0:1")([-1, 1]).tolist() == [-2, 2]
    with pytest.raises(InputError, match=r"ambiguous.*'t#0:1', 't#0:2'"):
        model.select("t")


def test_signatures_are_siblings():
    nets = dense_net([[1]], [0]), dense_net([[2]], [0])
    names = [ir.Signature(name, i, {"x": 0}, {"y": 3}) for i, name in enumerate(["one", "two"])]
    model = tfl2jax.load(file := file_of(*nets, signatures=tuple(names)))
    assert model.signatures == ("one", "two")
    assert model(x=[[3]]).item() == 3
    assert tfl2jax.load(file, signature="two")(x=[[3]]).item() == 6
    assert model.replace(params={"w#1:1": [[5.0]]}).signature("two")([[3]]).item() == 15
    with pytest.raises(InputError, match="Did you mean 'two'"):
        model.signature("twoo")


def test_int64_is_never_narrowed_silently():
    net = Net()
    x = net.input("int64", (1,))
    model = tfl2jax.load(file_of(net.returning(net.add("CONCATENATION", x, x))))
    for run in (model, jax.jit(model)):
        assert_equal(run(np.int64([7])), np.int32([7, 7]))
    with pytest.raises(InputError, match="64-bit mode"):
        model(np.int64([2**32 + 5]))
    with jax.enable_x64(True):
        assert model(np.int64([2**32 + 5])).tolist() == [2**32 + 5] * 2
