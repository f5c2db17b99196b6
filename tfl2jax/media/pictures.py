"""Reads picture files as a model's input."""

import itertools
import math
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError
from PIL.ExifTags import Base as Tag

from tfl2jax.errors import InputError
from tfl2jax.ir import Normalization
from tfl2jax.media.reading import Sample, reading
from tfl2jax.model.specs import TensorSpec
from tfl2jax.quant import Encoding
from tfl2jax.threads import core_count

SUFFIXES = (
    ".jpg .jpeg .jpe .jfif .png .bmp .gif .tif .tiff .webp .avif .heic .ppm .pgm .pbm".split()
)

_MOST_AHEAD, _LARGE_SIDE = 128, 2048
_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
_BATCH_BYTES = 2**23
_WHITE_IS_ZERO = 0
_USE_ARRAYS = "Save its values with numpy.save, and pass the .npy file."


def channel_axis(spec: TensorSpec) -> int | None:
    """`None` for an input that takes no pictures."""
    axes = (3, 1) if len(spec.shape) == 4 else ()
    return next((axis for axis in axes if spec.shape[axis] in _MODES), None)


class PictureReader:
    """For an input that has a `channel_axis`. `mean` and `std` each override the metadata's."""

    suffixes = SUFFIXES

    def __init__(self, spec: TensorSpec, mean: float | None = None, std: float | None = None):
        self._is_channels_first = channel_axis(spec) == 1
        if self._is_channels_first:
            _, channels, self._height, self._width = spec.shape
        else:
            _, self._height, self._width, channels = spec.shape
        assert channels
        self._mode = _MODES[channels]
        self._values = _values_of_levels(spec, channels, mean, std)
        pixels = (self._height or _LARGE_SIDE) * (self._width or _LARGE_SIDE)
        room = 4 * _BATCH_BYTES // (pixels * channels * self._values.itemsize)
        self.look_ahead = min(max(room, core_count()), _MOST_AHEAD)
        """How many files may wait, decoded, for their turn."""

    def read(self, path: Path) -> NDArray[Any]:
        """Without a batch axis. Where the input's size is free, it is the picture's."""
        return next(self.samples(path))[0].values

    def samples(self, path: Path) -> Iterator[list[Sample]]:
        with reading(path):
            picture = read_picture(path, self._mode)
            original = picture.size
            size = self._width or picture.width, self._height or picture.height
            pixels = np.atleast_3d(np.asarray(picture.resize(size, Image.Resampling.BILINEAR)))
        if (self._values == self._values[:, :1]).all():
            values = self._values[:, 0].take(pixels)
        else:
            values = self._values[pixels, np.arange(pixels.shape[2])]
        del picture  # This waits at its `yield` until the file's turn comes.
        yield [Sample(np.moveaxis(values, 2, 0) if self._is_channels_first else values, original)]

    def batches(self, paths: Iterable[Path]) -> Iterator[NDArray[Any]]:
        """A few megabytes at a time, each of one shape."""
        for shape, samples in itertools.groupby(map(self.read, paths), np.shape):
            count = max(_BATCH_BYTES // (math.prod(shape) * self._values.itemsize), 1)
            yield from _stacks(samples, count)


def _stacks(samples: Iterator[NDArray[Any]], count: int) -> Iterator[NDArray[Any]]:
    while some := list(itertools.islice(samples, count)):
        yield np.stack(some)


def read_picture(path: Path, mode: str) -> Image.Image:
    """As a viewer shows it: upright, in 8 bits, and on white unless the mode has an alpha."""
    try:
        opened = Image.open(path)
    except UnidentifiedImageError:
        raise ValueError(f"it is no picture in a format that Pillow knows. {_USE_ARRAYS}") from None
    with opened:
        # The further frames of a camera's MPO file are previews.
        if getattr(opened, "is_animated", False) and opened.format != "MPO":
            warnings.warn(f"Reading only the first frame of {str(path)!r}.", stacklevel=2)
        ImageOps.exif_transpose(opened, in_place=True)
        is_deep = opened.mode.startswith(("I", "F"))
        picture = _in_8_bits(opened) if is_deep else opened
        if picture.has_transparency_data and mode != "RGBA":
            white = Image.new("RGBA", picture.size, "white")
            picture = Image.alpha_composite(white, picture.convert("RGBA"))
        picture.load()
        picture = picture.convert("RGB") if picture.mode == "LAB" else picture
        return picture if picture.mode == mode else picture.convert(mode)


def _in_8_bits(picture: Image.Image) -> Image.Image:
    """Pillow's own conversion would clip a deep picture."""
    tags, levels = getattr(picture, "tag_v2", {}), np.asarray(picture)
    if picture.mode == "F":
        white = 1
    elif picture.mode.startswith("I;16") or picture.format in ("PNG", "PPM"):
        white = 2 ** tags.get(Tag.BitsPerSample, (16,))[0] - 1
    else:
        raise ValueError(f"its signed or 32-bit values do not say which is white. {_USE_ARRAYS}")
    if not 0 <= levels.min() <= levels.max() <= white:
        raise ValueError(
            f"its values go from {levels.min():g} to {levels.max():g}, where black is 0 and white "
            f"is {white}. {_USE_ARRAYS}"
        )
    grey = np.rint(levels * np.float32(255 / white)).astype(np.uint8)
    if tags.get(Tag.PhotometricInterpretation) == _WHITE_IS_ZERO:
        grey = 255 - grey
    shallow = Image.fromarray(grey)
    if "transparency" in picture.info:
        shallow.putalpha(Image.fromarray(levels != picture.info["transparency"]))
    return shallow


def _values_of_levels(
    spec: TensorSpec, channels: int, mean: float | None, std: float | None
) -> NDArray[Any]:
    """The input's value for each of the 256 levels of each channel."""
    levels = np.arange(256, dtype=np.uint8).repeat(channels).reshape(256, channels)
    if mean is None and std is None and not spec.normalization:
        if spec.dtype in (np.uint8, np.int8):
            return np.asarray(levels.astype(int) + np.iinfo(spec.dtype).min, spec.dtype)
        means, stds = _spanning(spec)
    else:
        means, stds = spec.normalization or Normalization((0,), (1,))
        means, stds = means if mean is None else (mean,), stds if std is None else (std,)
    is_usable = np.isfinite([*means, *stds]).all() and min(stds, default=0) > 0
    if not (is_usable and {len(means), len(stds)} <= {1, channels}):
        raise InputError(
            f"Cannot scale pictures for {spec} by the mean {list(means)} and the std {list(stds)}. "
            "Give a finite mean and a positive std."
        )
    real = (levels - np.array(means, np.float32)) / np.array(stds, np.float32)
    if "int" not in spec.dtype.name:
        return np.asarray(real, spec.dtype)
    return np.asarray(Encoding(spec.dtype, *spec.quantization or ()).quantize(real, saturate=True))


def _spanning(spec: TensorSpec) -> Normalization:
    """What spreads the levels over the input's whole range."""
    if spec.dtype.kind != "f" and not spec.real_range:
        return Normalization((0,), (1,))
    if not spec.real_range:
        message = "Scaling pixels to run from -1 to 1. A mean and a std change that."
        warnings.warn(message, stacklevel=1)
    low, high = spec.real_range or (-1, 1)
    return Normalization((-low * 255 / (high - low),), (255 / (high - low),))
