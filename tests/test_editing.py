"""Other scales, gradients through quantized files, and saving."""

import dataclasses

import jax
import numpy as np
import optax
import pytest
from building import Net, file_of, quantized_net
from checking import CORPUS, assert_equal, needs_shared, one_in
from generators import GENERATORS, Draw

import tfl2jax
from tfl2jax import ir
from tfl2jax.testing import samples


def adder(dialect="tflite"):
    net = Net()
    x, y = (
        net.input("uint8", (1, 4), (1.0, 0), "x"),
        net.constant([[1, 2, 3, 4]], "uint8", q=(1.0, 0), name="y"),
    )
    return file_of(
        net.returning(net.add("ADD", x, y, shape=(1, 4), q=(1.0, 0), name="sum")), dialect=dialect
    )


CODES = np.uint8([[4, 10, 21, 90]])


@pytest.mark.parametrize("dialect", ["tflite", "circle"])
def test_forced_quantization_shows_computes_and_is_saved(dialect, oracle, tmp_path):
    (path := tmp_path / "model").write_bytes(adder(dialect))
    model = tfl2jax.load(path)
    forced = model.with_quantization({"x": (2.0, 4), "sum": (3.0, 8)})
    assert [forced.tensors[key].quantization for key in ("x", "y", "sum")] == [
        (2, 4),
        (1, 0),
        (3, 8),
    ]
    assert forced(CODES).tolist() == [[8, 13, 20, 67]]
    forced.save(path)
    assert model(CODES).tolist() == [[5, 12, 24, 94]]
    assert_equal(tfl2jax.load(path)(CODES), forced(CODES))
    assert [file.name for file in tmp_path.iterdir()] == ["model"]
    if dialect == "tflite":
        assert_equal(forced(CODES), oracle.run(path.read_bytes(), [[CODES]])[0][0])


def test_copied_quantization_leaves_the_stored_integers():
    model = tfl2jax.load(adder()).with_quantization({"x": (2.0, 1)})
    copied = model.with_quantization({"y": model.tensors["x"].quantization})
    assert copied.params["y"].tolist() == [[1, 2, 3, 4]]
    assert copied(CODES).tolist() == [[6, 20, 44, 184]]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"summ": (1.0, 0)}, "Did you mean 'sum'"),
        ({"x": (0.0, 0)}, "positive"),
        ({"x": (np.nan, 0)}, "positive"),
        ({"x": (1.0, 256)}, "outside the range"),
        ({"x": (1.0, 0.5)}, "whole zero point"),
        ({"x": 2.0}, "a scale and a whole zero point"),
    ],
)
def test_quantization_that_makes_no_sense_is_refused(change, message):
    with pytest.raises(tfl2jax.InputError, match=message):
        tfl2jax.load(adder()).with_quantization(change)


def test_saving_keeps_signatures_metadata_and_appended_files(tmp_path):
    net = quantized_net()
    names = ir.Signature("serve", 0, {"image": 0}, {"scores": net.outputs[0]})
    extras = {"metadata": {"note": b"hello"}, "associated_files": {"labels.txt": b"cat\ndog"}}
    tfl2jax.load(file_of(net, signatures=(names,), **extras), arithmetic="float").save(
        tmp_path / "m"
    )
    assert (tmp_path / "m").read_bytes() == file_of(net, signatures=(names,), **extras)


def test_an_integer_model_refuses_to_give_zero_gradients():
    model = tfl2jax.load(file_of(quantized_net()), float_io=True)
    with pytest.raises(tfl2jax.UnsupportedError, match=r'"float".*"fake_quant"'):
        jax.grad(lambda x: model(x).sum())(np.zeros((1, 6, 6, 3), np.float32))


def test_fake_quantization_follows_the_integers():
    exact, fake = (
        tfl2jax.load(file_of(quantized_net()), **how)
        for how in ({"float_io": True}, {"arithmetic": "fake_quant"})
    )
    (x,) = samples.seeded(exact.inputs, 50)
    steps = abs(exact.predict(x) - fake.predict(x)) / 0.2
    assert steps.max() < 1.01
    assert steps.mean() < 0.05


QUANTIZED = [
    key for key in GENERATORS if key[1] in ("qint8", "hybrid") and not key[0].startswith("CUSTOM")
]


@pytest.mark.exhaustive
@pytest.mark.parametrize("key", one_in(2, QUANTIZED), ids="-".join)
def test_every_quantized_op_has_a_differentiable_form(key):
    op, kind, _ = key
    case = GENERATORS[key](Draw(1, op, kind))
    model = tfl2jax.load(case.file(op), arithmetic="fake_quant")
    inputs = [
        np.float32((x - np.float32(spec.quantization.zero_point)) * spec.quantization.scale)
        if x.dtype != spec.dtype
        else x
        for x, spec in zip(case.inputs, model.inputs, strict=True)
    ]
    real = {
        place: np.nan_to_num(x, posinf=0, neginf=0)
        for place, x in enumerate(inputs)
        if x.dtype == np.float32
    }

    def total(model, real):
        outputs, _ = model.step(model.init_state(), *(real.get(i, x) for i, x in enumerate(inputs)))
        return sum(
            (y.sum() for y in jax.tree.leaves(outputs) if y.dtype == np.float32), np.float32(0)
        )

    if op not in ("WHERE", "UNIQUE"):  # Their shapes depend on data.
        by_model, by_input = jax.eval_shape(jax.grad(total, (0, 1)), model, real)
        assert jax.tree.map(np.shape, (by_model.params, by_input)) == jax.tree.map(
            np.shape, (model.params, real)
        )
    assert np.isfinite(total(model, real))


@needs_shared
@pytest.mark.parametrize("name", ["mnist_lstm_int8", "mnist_lstm_f32", "mlperf_kws_hybrid"])
def test_gradients_match_finite_differences(name):
    model = tfl2jax.load(CORPUS / "models" / f"{name}.tflite", arithmetic="float")
    x = samples.seeded(model.inputs, 1)[0][0] / 4
    loss = jax.jit(lambda model, x: jax.numpy.log(model(x)).mean())
    slopes = jax.grad(loss, (0, 1))(model, x)
    length = optax.tree.norm(slopes)
    ahead, behind = (
        loss(*optax.tree.add_scale((model, x), step / length, slopes)) for step in (1e-3, -1e-3)
    )
    assert float(ahead - behind) / 2e-3 == pytest.approx(float(length), rel=0.05)


def test_fine_tuning_carries_over_to_litert(oracle, tmp_path):
    net = quantized_net()
    net.tensors[-1] = dataclasses.replace(net.tensors[-1], quantization=ir.Quantization(0.1, 0))
    random, file = np.random.default_rng(0), file_of(net)
    labels = random.integers(0, 5, 600, np.int32)
    x = np.float32(
        random.uniform(-0.6, 0.6, (5, 6, 6, 3))[labels] + random.uniform(-0.3, 0.3, (600, 6, 6, 3))
    )
    model, optimizer = tfl2jax.load(file, arithmetic="fake_quant"), optax.adam(0.02)

    @jax.jit
    def update(model, state):
        def loss(model):
            return optax.softmax_cross_entropy_with_integer_labels(
                model(x[:400]), labels[:400]
            ).mean()

        changes, state = optimizer.update(jax.grad(loss)(model), state)
        return optax.apply_updates(model, changes), state

    with jax.numpy_dtype_promotion("standard"):
        state = optimizer.init(model)
        for _ in range(80):
            model, state = update(model, state)
    model.save(path := tmp_path / "tuned.tflite")

    codes = np.int8(np.round(x[400:] * 128) - 3)
    before, after = (
        np.concatenate([y for (y,) in oracle.run(f, codes[:, None, None])])
        for f in (file, path.read_bytes())
    )
    assert (before.argmax(axis=1) == labels[400:]).mean() < 0.5
    assert (after.argmax(axis=1) == labels[400:]).mean() > 0.95
    assert_equal(tfl2jax.load(path).predict(codes), after)
