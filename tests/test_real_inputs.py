"""Real models on real inputs, through each way to call them."""

import functools

import jax
import numpy as np
import pytest
from checking import CORPUS, assert_agree, needs_shared
from PIL import Image

import tfl2jax
from tfl2jax.testing import samples
from tfl2jax.testing.parity import as_tuple

pytestmark = needs_shared

PHOTOS = "cat_224.bmp grace_hopper.bmp"
MODELS = {
    "mobilenet_v2_1.0_224_uint8": PHOTOS,
    "mobilenet_v1_0.25_128_uint8": PHOTOS,
    "mobilenet_v1_0.25_128_f32": PHOTOS,
    "mobilenet_v2_0.35_160_two_class_int8": "burger.jpg",
    "ssd_slim_120x160_int8": "face.jpg",
    "mediapipe_face_detection_short_range_fp16": "face.jpg",
    "mediapipe_hand_landmark_lite_fp16": PHOTOS,
    "micro_speech_int8": "",
    "mlperf_ad01_int8": "ad01_*.int8",
    "mlperf_kws_int8": "kws_*.int8",
    "mlperf_vww_int8": "vww_*.int8",
    "mlperf_resnet8_int8": "cifar10_*.int8",
    "mlperf_resnet8_f32": PHOTOS,
}
"""Each model's real inputs."""


def path_of(name):
    return CORPUS / "models" / f"{name}.tflite"


def real_inputs(path, spec):
    """`[samples, *shape]`, from a file of raw codes or from a picture."""
    shape = tuple(size or 1 for size in spec.shape)
    if path.suffix == ".int8":
        return np.fromfile(path, np.int8).reshape(-1, *shape)
    with Image.open(path) as picture:
        pixels = np.asarray(picture.convert("L" if shape[3] == 1 else "RGB").resize(shape[2:0:-1]))
    values = {"uint8": pixels, "int8": pixels ^ 128, "float32": pixels / 127.5 - 1}
    return values[spec.dtype.name].astype(spec.dtype).reshape(1, *shape)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", MODELS)
def test_parity_singly_batched_predicted_and_under_vmap(name, oracle):
    model, file = tfl2jax.load(path_of(name)), path_of(name).read_bytes()
    paths = [p for pattern in MODELS[name].split() for p in (CORPUS / "inputs").glob(pattern)]
    real = [real_inputs(path, model.inputs[0]) for path in sorted(paths)]
    data = np.concatenate([*samples.seeded(model.inputs, 3), *real])

    @functools.cache
    def expected(runtime):
        return oracle.run(file, [[x] for x in data], runtime=runtime)

    singly = [as_tuple(model(x)) for x in data]
    for results in (
        [np.concatenate(output) for output in zip(*singly, strict=True)],
        as_tuple(model(data[:, 0])),
        as_tuple(model.predict(data[:, 0])),
        [output[:, 0] for output in as_tuple(jax.jit(jax.vmap(model))(data))],
    ):
        for i, wanted in enumerate(expected("reference")):
            others = lambda i=i: [expected(other)[i] for other in ("optimized", "xnnpack")]  # noqa: E731
            assert_agree(tuple(output[i : i + 1] for output in results), wanted, others)


def test_person_detector_that_litert_refuses_tells_its_pictures_apart():
    model = tfl2jax.load(path_of("person_detect_int8"))

    def sees_person(name):
        pixels = np.frombuffer((CORPUS / "inputs" / name).read_bytes()[-96 * 96 :], np.int8)
        absent, present = model(pixels.reshape(1, 96, 96, 1)[:, ::-1])[0]
        return present > absent

    assert sees_person("person_96.bmp")
    assert not sees_person("no_person_96.bmp")


def test_metadata_gives_labels_and_normalization():
    model = tfl2jax.load(path_of("mobilenet_v1_0.25_128_uint8"))
    assert model.inputs[0].normalization == ((127.5,), (127.5,))
    assert "imagenet_labels.txt" in model.associated_files
    assert "TFLITE_METADATA" in model.metadata
    scores = model(real_inputs(CORPUS / "inputs" / "cat_224.bmp", model.inputs[0])[0])
    assert "cat" in model.outputs[0].labels[int(scores.argmax())]
    with pytest.raises(tfl2jax.InputError, match=r"from -1 to 0\.992.*mean 127\.5 and std 127\.5"):
        model(np.zeros((1, 128, 128, 3), np.float32))
