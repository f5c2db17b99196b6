"""Picture files become the values that a viewer would show."""

from dataclasses import replace

import numpy as np
import pytest
from PIL import ExifTags, Image

from tfl2jax import InputError, TensorSpec, ir
from tfl2jax.media.pictures import PictureReader

RAMP = 4 * np.arange(48, dtype=np.uint8).reshape(6, 8)
DEEP = RAMP.astype(np.uint16) * 257
WITH_A_HOLE = np.where(RAMP == 8, 255, RAMP)
GREY = TensorSpec("x", 0, (1, None, None, 1), np.dtype(np.uint8), None, None, None, None, "x")


def turned():
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    return {"exif": exif}


def ink(mode):
    return Image.merge("LA", [Image.new("L", (8, 6)), Image.fromarray(255 - RAMP)]).convert(mode)


CASES = {
    "16 bits.png": (DEEP, {}, RAMP),
    "16 bits.pgm": (DEEP, {}, RAMP),
    "16 bits.tif": (DEEP, {}, RAMP),
    "big-endian.tif": (DEEP.astype(">u2"), {}, RAMP),
    "white is zero.tif": (DEEP, {"tiffinfo": {262: 0}}, 255 - RAMP),
    "float.tif": (RAMP / np.float32(255), {}, RAMP),
    "1 bit.png": (RAMP > 99, {}, 255 * (RAMP > 99)),
    "cmyk.tif": (Image.fromarray(RAMP).convert("CMYK"), {}, RAMP),
    "ink.png": (ink("RGBA"), {}, RAMP),
    "grey ink.png": (ink("LA"), {}, RAMP),
    "grey key.png": (RAMP, {"transparency": 8}, WITH_A_HOLE),
    "deep key.png": (DEEP, {"transparency": 8 * 257}, WITH_A_HOLE),
    "colour key.png": (np.dstack([RAMP] * 3), {"transparency": (8, 8, 8)}, WITH_A_HOLE),
    "palette.png": (Image.fromarray(RAMP).convert("P"), {"transparency": 8}, WITH_A_HOLE),
    "palette.gif": (Image.fromarray(RAMP).convert("P"), {"transparency": 8}, WITH_A_HOLE),
    "turned.png": (np.rot90(RAMP), turned(), RAMP),
    "turned and deep.png": (np.rot90(DEEP), turned(), RAMP),
    "turned.tif": (np.rot90(RAMP), turned(), RAMP),
}


@pytest.fixture
def saved(tmp_path):
    def save(picture, name="picture.png", **options):
        picture = Image.fromarray(picture) if isinstance(picture, np.ndarray) else picture
        picture.save(tmp_path / name, **options)
        return tmp_path / name

    return save


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("channels", [1, 3])
def test_a_picture_reads_like_its_plain_twin(name, channels, saved):
    picture, options, twin = CASES[name]
    reader = PictureReader(replace(GREY, shape=(1, None, None, channels)))
    expected = np.dstack([twin] * channels)
    assert reader.read(saved(picture, name, **options)).tolist() == expected.tolist()


def test_a_pgm_file_names_its_own_white(tmp_path):
    (tmp_path / "p").write_bytes(b"P5 3 1 1023\n" + np.array([0, 341, 1023], ">u2").tobytes())
    assert PictureReader(GREY).read(tmp_path / "p").ravel().tolist() == [0, 85, 255]


def test_an_input_with_four_channels_gets_the_alpha(saved):
    values = PictureReader(replace(GREY, shape=(1, 4, 6, 8))).read(saved(ink("RGBA")))
    assert values.tolist() == [*np.zeros((3, 6, 8)).tolist(), (255 - RAMP).tolist()]


@pytest.mark.parametrize("values", [np.int32(RAMP), np.float32(RAMP), np.float32([[np.nan]])])
def test_values_without_a_known_white_are_refused(values, saved):
    with pytest.raises(InputError, match=r"odd\.tif.*white.*\.npy"):
        PictureReader(GREY).read(saved(values, "odd.tif"))


def test_further_frames_are_not_dropped_silently(saved):
    path = saved(RAMP, "pages.tif", save_all=True, append_images=[Image.fromarray(~RAMP)])
    with pytest.warns(UserWarning, match="first frame"):
        assert PictureReader(GREY).read(path)[..., 0].tolist() == RAMP.tolist()


@pytest.mark.parametrize(
    ("mean", "std", "expected"),
    [(None, None, [45, 20, 7]), (20, None, [40, 20, 8]), (None, 1, [90, 80, 70]), (0, 4, [25] * 3)],
)
def test_mean_and_std_each_replace_only_their_own(mean, std, expected, saved):
    normalization = ir.Normalization((10, 20, 30), (2, 4, 10))
    spec = replace(GREY, shape=(1, 1, 1, 3), dtype=np.dtype("f4"), normalization=normalization)
    values = PictureReader(spec, mean, std).read(saved(np.uint8([[100]])))
    assert values.ravel().tolist() == expected
