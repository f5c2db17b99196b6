"""`save(calibration=...)`."""

import jax
import numpy as np
import pytest
from building import Net, dense_net, file_of, quantized_net
from checking import DIGITS, assert_equal

import tfl2jax
from tfl2jax import InputError

IMAGES = np.random.default_rng(0).uniform(-0.9, 0.9, (50, 6, 6, 3)).astype(np.float32)


@pytest.fixture
def saved(tmp_path):
    def save(model, samples):
        model.save(tmp_path / "saved", calibration=samples)
        return (tmp_path / "saved").read_bytes()

    return save


def amplified(file, factor=4, arithmetic="float"):
    return jax.tree.map(lambda w: w * np.float32(factor), tfl2jax.load(file, arithmetic=arithmetic))


def relative_error(file, model, samples):
    real = model.predict(samples)
    return abs(tfl2jax.load(file, float_io=True).predict(samples) - real).max() / abs(real).max()


@pytest.mark.parametrize("type", ["int8", "uint8"])
def test_activations_that_outgrew_their_ranges_fit_again(type, saved, oracle):
    model = amplified(file_of(quantized_net(type=type)))
    assert relative_error(saved(model, None), model, IMAGES) > 0.5
    file = saved(model, IMAGES)
    assert relative_error(file, model, IMAGES) < 0.03
    refitted = tfl2jax.load(file)
    tensors = refitted.tensors
    assert (
        tensors["image"].quantization == tfl2jax.inspect(saved(model, None)).inputs[0].quantization
    )
    assert tensors["flat"].quantization == tensors["features"].quantization
    assert tensors["features"].real_range[0] == 0
    codes = np.random.default_rng(0).integers(0, 128, (1, 6, 6, 3), type)
    for runtime in ("reference", "xnnpack"):
        (theirs,) = oracle.run(file, [[codes]], runtime=runtime)
        assert_equal(tfl2jax.load(file, arithmetic=runtime)(codes), tuple(theirs))


def test_samples_come_as_predict_takes_them_and_fake_quant_does_not_clip_them(saved):
    file = file_of(quantized_net())
    expected = saved(amplified(file), IMAGES)
    for samples in (iter(IMAGES), iter(np.split(IMAGES, 5)), (IMAGES,), {"image": IMAGES}):
        assert saved(amplified(file), samples) == expected
    assert saved(amplified(file, arithmetic="fake_quant"), IMAGES) == expected


def test_an_integer_model_is_calibrated_on_its_codes(saved):
    file = file_of(quantized_net())
    codes = np.int8(np.rint(IMAGES * 20))
    real = np.float32(codes + 3) / 128
    before, after = tfl2jax.load(file), saved(tfl2jax.load(file), codes)
    assert tfl2jax.load(after).outputs[0].quantization.scale < before.outputs[0].quantization.scale
    assert relative_error(after, tfl2jax.load(file, arithmetic="float"), real) < 0.03


@pytest.mark.parametrize(
    ("op", "q"),
    [("LOGISTIC", (2**-8, -128)), ("TANH", (2**-7, 0)), ("L2_NORMALIZATION", (2**-7, 0))],
)
def test_fixed_scales_stay_and_bind_what_is_tied_to_them(op, q, saved):
    net = Net()
    x = net.input("int8", (1, 4), (0.1, 0))
    doubled = net.add("ADD", x, x, shape=(1, 4), q=(1, 0), name="doubled")
    fixed, tied = net.add(op, doubled, shape=(1, 4), q=q), net.add("ADD", x, x, shape=(1, 4), q=q)
    joined = net.add("CONCATENATION", fixed, tied, shape=(1, 8), q=q, axis=1)
    model = tfl2jax.load(file_of(net.returning(joined)), arithmetic="float")
    tensors = tfl2jax.inspect(saved(model, np.float32([[-0.1, 0, 0.1, 0.2]]))).tensors
    assert [spec.quantization == q for spec in tensors.values()] == [False, False, True, True, True]
    np.testing.assert_allclose(tensors["doubled"].real_range, (-0.2, 0.4), atol=0.003)


def test_int16_stays_symmetric(saved):
    net = Net()
    x = net.input("int16", (1, 2), (0.001, 0))
    file = file_of(net.returning(net.add("MUL", x, x, shape=(1, 2), q=(1, 0))))
    (spec,) = tfl2jax.load(saved(tfl2jax.load(file), np.int16([[1000, 2000]]))).outputs
    assert spec.real_range[1] == pytest.approx(4)
    assert spec.quantization.zero_point == 0


def test_a_softmax_keeps_its_scale(saved):
    model, images = amplified(DIGITS, 1.5), np.float32(abs(IMAGES).reshape(-1)[:5120])
    file = saved(model, images.reshape(-1, 8, 8, 1))
    assert tfl2jax.load(file).outputs[0].quantization == (2**-8, -128)


@pytest.mark.parametrize(
    ("samples", "message"),
    [(IMAGES[:0], "no samples"), (IMAGES * np.nan, "NaN"), (IMAGES[:, 1:], "image")],
)
def test_bad_samples_leave_the_file_alone(samples, message, saved, tmp_path):
    model = tfl2jax.load(file_of(quantized_net()), arithmetic="float")
    before = saved(model, None)
    with pytest.raises(InputError, match=message):
        saved(model, samples)
    assert (tmp_path / "saved").read_bytes() == before


def test_a_float_file_says_that_nothing_is_quantized(saved):
    file = file_of(dense_net([[1, 2]], [3]))
    with pytest.raises(InputError, match="nothing to calibrate"):
        saved(tfl2jax.load(file), np.zeros((1, 2)))
    with pytest.warns(UserWarning, match="Nothing in .* is quantized"):
        tfl2jax.load(file, arithmetic="fake_quant")


def test_a_bias_takes_up_the_mean_error_of_the_layers_before(saved):
    net = Net()
    x = net.input("int8", (1, 50), (0.01, 0))
    w = net.constant(np.ones((1, 50)), "int8", q=(1.0, 0))
    bias = net.constant([0], "int32", q=(0.01, 0))
    file = file_of(net.returning(net.add("FULLY_CONNECTED", x, w, bias, shape=(1, 1), q=(1, 0))))
    model, random = tfl2jax.load(file, arithmetic="float"), np.random.default_rng(0)
    # Each value is rounded down by 0.004, and so their sum by 0.2.
    samples = np.float32(random.integers(-20, 20, (100, 50)) * 0.01 + 0.004)
    rounded = tfl2jax.load(saved(model, samples), float_io=True).predict(samples)
    assert abs((rounded - model.predict(samples)).mean()) < 0.02
