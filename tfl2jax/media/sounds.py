"""Reads sound files as a model's input, a few seconds at a time."""

import importlib.util
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tfl2jax.errors import InputError, UnsupportedError
from tfl2jax.media.reading import Sample, reading
from tfl2jax.model.specs import TensorSpec
from tfl2jax.quant import Encoding

SUFFIXES = ".wav .flac .mp3 .ogg .oga .opus .aif .aiff .aifc .au .caf .w64 .m4a .aac .wma".split()
"""The last three cannot be read, and should not be passed over in silence."""

_BLOCK_FRAMES = 2**16
_MOST_CHANNELS = 8
_HIGHEST_RATE = 10**6


def time_axis(spec: TensorSpec) -> int | None:
    """`None` for an input that takes no sound. Channels may follow that axis."""
    shape = spec.shape
    long = [axis for axis, size in enumerate(shape) if size is None or size > _MOST_CHANNELS]
    if not long or spec.dtype.kind not in "fiu":
        return None
    lead, channels = shape[: long[-1]], shape[long[-1] + 1 :]
    return long[-1] if set(lead) <= {1, None} and len(channels) <= 1 else None


class SoundReader:
    """For an input that has a `time_axis`. Where that is free, a file is one window."""

    suffixes = SUFFIXES
    look_ahead = 32

    def __init__(self, spec: TensorSpec, sample_rate: float | None):
        rate, axis = spec.sample_rate if sample_rate is None else sample_rate, time_axis(spec)
        assert axis is not None
        if not (isinstance(rate, int | float | np.number) and 1 <= float(rate) <= _HIGHEST_RATE):
            raise InputError(
                f"For the input {spec} to take sound, give the rate that the model was trained at, "
                "in hertz: sample_rate=16000, or --sample-rate 16000."
            )
        if not all(map(importlib.util.find_spec, ("soundfile", "soxr"))):
            raise UnsupportedError("Reading sound needs an extra: pip install 'tfl2jax[audio]'.")
        self._spec, self._rate, self._length = spec, float(rate), spec.shape[axis]
        self._lead, self._trail = (1,) * axis, tuple(n or 1 for n in spec.shape[axis + 1 :])
        self._channels = max(self._trail, default=1)

    def samples(self, path: Path) -> Iterator[list[Sample]]:
        rest, start = np.zeros((0, self._channels), np.float32), 0
        with reading(path):
            blocks = self._blocks(path)
            for block in blocks if self._length else [np.concatenate([rest, *blocks])]:
                rest = np.concatenate([rest, block])
                length = self._length or max(len(rest), 1)
                whole, rest = np.split(rest, [len(rest) - len(rest) % length])
                yield self._windows(whole, length, start)
                start += len(whole)
            if len(rest):
                yield self._windows(np.pad(rest, [(0, length - len(rest)), (0, 0)]), length, start)
            elif not start:
                raise ValueError("it holds no sound.")

    def _blocks(self, path: Path) -> Iterator[NDArray[np.float32]]:
        """At the model's rate. Channels are mixed, unless the model takes as many."""
        import soundfile
        import soxr

        with path.open("rb") as raw:
            try:
                file = soundfile.SoundFile(raw)
            except soundfile.LibsndfileError as error:
                raise ValueError(f"{error.error_string} Save it as WAV or FLAC.") from None
            with file:
                resampler = soxr.ResampleStream(file.samplerate, self._rate, self._channels)
                frames = max(min(int(_BLOCK_FRAMES * file.samplerate / self._rate), 2**20), 1)
                is_last = False
                while not is_last:
                    block = file.read(frames, "float32", always_2d=True)
                    is_last = len(block) < frames
                    if file.channels != self._channels:
                        block = block.mean(axis=1, keepdims=True).repeat(self._channels, axis=1)
                    is_right = file.samplerate == self._rate
                    yield block if is_right else resampler.resample_chunk(block, last=is_last)

    def _windows(self, sound: NDArray[Any], length: int, start: int) -> list[Sample]:
        windows = self._typed(sound).reshape(-1, *self._lead, length, *self._trail)
        return [Sample(x, start=(start + n * length) / self._rate) for n, x in enumerate(windows)]

    def _typed(self, sound: NDArray[Any]) -> NDArray[Any]:
        """Integers without a scale span their whole range, as in a WAV file."""
        spec = self._spec
        if spec.dtype.kind == "f":
            return sound.astype(spec.dtype, copy=False)
        half = 2 ** (8 * spec.dtype.itemsize - 1)
        scaling = spec.quantization or (1 / half, half * (spec.dtype.kind == "u"))
        return np.asarray(Encoding(spec.dtype, *scaling).quantize(sound, saturate=True))
