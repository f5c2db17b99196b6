"""Fourier and Hadamard transforms, and audio features."""

import jax.numpy as jnp
import numpy as np

from tfl2jax.arrays import Array
from tfl2jax.errors import InputError
from tfl2jax.kernels import PORTABLE, Factor, Kernels, unchanged
from tfl2jax.ops.facts import PER_ROW
from tfl2jax.ops.registry import op

_LARGEST_HADAMARD = 32


@op("RFFT2D", "float32, static int32 -> complex64")
def real_fourier_2d(x: Array, lengths: Array) -> Array:
    height, width = lengths.tolist()
    if height == 1:
        return jnp.fft.rfft(x[..., :1, :], width)
    return jnp.fft.rfft2(x, (height, width))


@op(
    "CUSTOM:aeq.hadamard_rotation",
    "float32 -> float32",
    ignores="random_binary_vector",
    only={"hadamard_size": [2**n for n in range(21)]},
    facts=PER_ROW,
)
def hadamard_rotation(x: Array, *, hadamard_size: int, kernels: Kernels) -> Array:
    """Of each run of so many values. LiteRT's kernel does not use the vector of signs either."""
    if x.shape[-1] % hadamard_size:
        raise InputError(f"its rows are no multiple of {hadamard_size}")
    # The matrix is a Kronecker product of smaller ones, which are applied one after the other.
    runs, left = x.reshape(-1, hadamard_size), hadamard_size
    while left > 1:
        size = min(left, _LARGEST_HADAMARD)
        places = np.arange(size)
        signs = np.float32(1) - 2 * (np.bitwise_count(places[:, None] & places) & 1)
        mixed = kernels.matmul(Factor(runs.reshape(-1, size)), Factor(signs), None, unchanged)
        runs, left = mixed.reshape(len(runs), -1, size).swapaxes(1, 2), left // size
    return runs.reshape(x.shape) * np.float32(hadamard_size**-0.5)


@op("CUSTOM:AudioSpectrogram", "float32 -> float32")
def spectrogram(
    x: Array, *, window_size: int, stride: int, magnitude_squared: bool = False
) -> Array:
    (samples, _), cells = x.shape, np.arange(window_size)
    frames = jnp.asarray(x).T[:, np.arange(0, samples - window_size + 1, stride)[:, None] + cells]
    hann = np.float32(0.5 - 0.5 * np.cos(2 * np.pi * cells / window_size))
    spectrum = jnp.fft.rfft(frames * hann, 1 << (window_size - 1).bit_length())
    return spectrum.real**2 + spectrum.imag**2 if magnitude_squared else abs(spectrum)


@op("CUSTOM:Mfcc", "float32, static int32 -> float32")
def cepstrum(
    power: Array,
    sample_rate: Array,
    *,
    upper_frequency_limit: float,
    lower_frequency_limit: float,
    filterbank_channel_count: int,
    dct_coefficient_count: int,
) -> Array:
    bands, limits = (
        filterbank_channel_count,
        (int(lower_frequency_limit), int(upper_frequency_limit)),
    )
    bank = _mel_bank(power.shape[-1], sample_rate.item(), bands, *limits)
    angles = np.pi / bands * np.outer(np.arange(bands) + 0.5, np.arange(dct_coefficient_count))
    energies = jnp.log(jnp.maximum(PORTABLE.dot(jnp.sqrt(power), bank), 1e-12))
    return PORTABLE.dot(energies, np.float32(np.sqrt(2 / bands) * np.cos(angles)))


def _mel_bank(bins: int, sample_rate: int, bands: int, lowest: int, highest: int) -> Array:
    """Triangles of equal width on the mel scale, as a matrix `[bins, bands]`."""
    if not 0 <= lowest < highest <= sample_rate / 2:
        raise InputError(f"{lowest} to {highest} Hz does not suit a sample rate of {sample_rate}")

    def mel(hertz: Array) -> Array:
        return 1127 * np.log1p(hertz / 700)

    bin_width, index = sample_rate / 2 / (bins - 1), np.arange(bins)[:, None]
    edges, spacing = np.linspace(mel(lowest), mel(highest), bands + 2, retstep=True)
    triangles = np.maximum(1 - abs(mel(index * bin_width) - edges[1:-1]) / spacing, 0)
    is_used = (index >= int(1.5 + lowest / bin_width)) & (index <= int(highest / bin_width))
    return np.float32(triangles * is_used)
