"""TFLite Micro's Signal ops that turn a frame of sound into features, all in integers."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tfl2jax import limits
from tfl2jax.arrays import Array
from tfl2jax.errors import InputError
from tfl2jax.ops.facts import Facts
from tfl2jax.ops.registry import op
from tfl2jax.quant import fourier

_POWERS_OF_TWO = {"fft_length": [2**n for n in range(1, 17)]}
_WIDE = Facts(needs_64_bits=True)
_LOWEST = -(2**15)
_SNR_BITS, _GAIN_BITS = 12, 6
_LOG_SEGMENTS = np.arange(130).clip(0, 128) / 128
_LOG_EXCESS = np.rint(2**16 * (np.log2(1 + _LOG_SEGMENTS) - _LOG_SEGMENTS)).astype(np.int32)
"""How far log2(1 + x) lies above x."""
_LN_2 = round(2**16 * np.log(2))


def _bit_length(x: Array) -> Array:
    return 32 - lax.clz(jnp.asarray(x).astype(np.int32))


@op("CUSTOM:SignalWindow", "int16, int16 -> int16", only={"shift": range(32)})
def apply_window(x: Array, weights: Array, *, shift: int) -> Array:
    rows = x.reshape(-1, weights.size).astype(np.int32) * weights.astype(np.int32)
    return (rows >> shift).clip(_LOWEST, -_LOWEST - 1).astype(np.int16).reshape(x.shape)


@op("CUSTOM:SignalFftAutoScale", "int16 -> int16, int32")
def scale_up(x: Array) -> tuple[Array, Array]:
    """The kernel's running peak overflows at -32768, and stays negative while the values rise."""
    values, places = jnp.asarray(x).astype(np.int32), np.arange(len(x), dtype=np.int32)
    overflow = jnp.where(values == _LOWEST, places, -1).max()
    rises = (values < 0) & (values > jnp.roll(values, 1)) & (overflow >= 0)
    first = jnp.where((places > overflow) & ~rises, places, len(x)).min()
    peak = jnp.where(places >= first, abs(values), 0).max()
    bits = jnp.where(peak > 0, 15 - _bit_length(peak), 0)
    return (values << bits).astype(np.int16), bits


@op("CUSTOM:SignalRfft", "float32 -> float32", ignores="T")
@op("CUSTOM:SignalRfft", "int16 -> int16", ignores="T", only=_POWERS_OF_TWO)
@op("CUSTOM:SignalRfft", "int32 -> int32", ignores="T", only=_POWERS_OF_TWO, facts=_WIDE)
def real_fourier(x: Array, *, fft_length: int) -> Array:
    limits.check_result((*x.shape[:-1], fft_length), x.dtype)
    padded = jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, fft_length - x.shape[-1])])
    if x.dtype == np.float32:
        spectrum = jnp.fft.rfft(padded)
        return fourier.interleaved(fourier.Complex(spectrum.real, spectrum.imag))
    transform = fourier.Transform(x.dtype, is_inverse=False)
    return fourier.interleaved(transform.forward(padded)).astype(x.dtype)


@op("CUSTOM:SignalIrfft", "float32 -> float32", ignores="T")
@op("CUSTOM:SignalIrfft", "int16 -> int16", ignores="T", only=_POWERS_OF_TWO)
@op("CUSTOM:SignalIrfft", "int32 -> int32", ignores="T", only=_POWERS_OF_TWO, facts=_WIDE)
def inverse_real_fourier(x: Array, *, fft_length: int) -> Array:
    if x.shape[-1] != fft_length + 2:
        raise InputError(f"a transform of {fft_length} values needs {fft_length + 2}")
    if x.dtype == np.float32:
        return jnp.fft.irfft(lax.complex(x[..., ::2], x[..., 1::2]), fft_length)
    return fourier.Transform(x.dtype, is_inverse=True).inverse(x).astype(x.dtype)


@op("CUSTOM:SignalEnergy", "int16 -> uint32")
def energy(spectrum: Array, *, start_index: int, end_index: int) -> Array:
    pairs = jnp.reshape(spectrum, (-1, 2)).astype(np.int32)
    bins, squares = np.arange(len(pairs)), pairs * pairs
    is_used = (start_index <= bins) & (bins < end_index)
    return jnp.where(is_used, squares[:, 0] + squares[:, 1], 0).astype(np.uint32)


@op("CUSTOM:SignalFilterBank", "uint32, static int16... -> uint64")
def filter_bank(
    energies: Array,
    weights: Array,
    unweights: Array,
    first_bins: Array,
    first_weights: Array,
    widths: Array,
    *,
    num_channels: int,
) -> Array:
    """A channel is the rising half of one band and the falling half of the next."""
    bands = slice(num_channels + 1)
    widest = int(widths.max())
    limits.check_result((len(widths), widest), np.dtype(np.uint64))
    offsets = np.arange(widest)
    is_inside = offsets < widths[bands, None]
    bins, places = ((x[bands, None] + offsets) * is_inside for x in (first_bins, first_weights))
    if not 0 <= min(bins.min(), places.min()) <= bins.max() < len(energies):
        raise InputError("its bands do not lie inside the spectrum")
    values = jnp.asarray(energies)[bins].astype(np.uint64)
    falling, rising = (
        (values * (x[places] * is_inside).astype(np.uint64)).sum(axis=1)
        for x in (weights, unweights)
    )
    return rising[:-1] + falling[1:]


@op("CUSTOM:SignalFilterBankSquareRoot", "uint64, int32 -> uint32")
def nearest_root(x: Array, scale_bits: Array) -> Array:
    """It is never rounded up to a value that needs one more bit."""
    x, one = jnp.asarray(x), np.uint64(1)
    highest = jnp.where(x < 2**32, np.uint64(2**16 - 1), np.uint64(2**32 - 1))
    guess = jnp.minimum(jnp.sqrt(x.astype(np.float64)).astype(np.uint64), highest)
    below = jnp.where(guess * guess > x, guess - one, guess)
    root = jnp.where((x - below * below > below) & (below < highest), below + one, below)
    return root.astype(np.uint32) >> (scale_bits.reshape(()) & 31).astype(np.uint32)


@op(
    "CUSTOM:SignalFilterBankSpectralSubtraction",
    "uint32, state uint32 -> uint32, uint32",
    ignores="num_channels",
    facts=Facts(hidden_state=lambda _, options: [("uint32", (options["num_channels"],))]),
)
def subtract_noise(
    x: Array,
    noise: Array,
    *,
    smoothing: int,
    one_minus_smoothing: int,
    alternate_smoothing: int,
    alternate_one_minus_smoothing: int,
    smoothing_bits: int,
    min_signal_remaining: int,
    spectral_subtraction_bits: int,
    clamping: bool,
) -> tuple[Array, Array, Array]:
    """The noise is a running mean, which odd channels keep at another rate."""

    def weighted(*terms: tuple[Array, list[int]]) -> Array:
        with jax.enable_x64(True):
            products = [v.astype(np.uint64) * np.resize(np.uint64(w), len(x)) for v, w in terms]
            return (sum(products[1:], products[0]) >> spectral_subtraction_bits).astype(np.uint32)

    fine = x << smoothing_bits
    noise = weighted(
        (fine, [smoothing, alternate_smoothing]),
        (noise, [one_minus_smoothing, alternate_one_minus_smoothing]),
    )
    bounded = jnp.minimum(noise, fine)
    rest = jnp.maximum((fine - bounded) >> smoothing_bits, weighted((x, [min_signal_remaining])))
    kept = bounded if clamping else noise
    return rest, kept, kept


@op("CUSTOM:SignalPCAN", "uint32, uint32, int16 -> uint32", only={"snr_shift": range(64)})
def normalize_gain(x: Array, noise: Array, gains: Array, *, snr_shift: int) -> Array:
    """`gains` holds a parabola for each power of two that the noise may lie above."""
    table, bits = jnp.asarray(gains).astype(np.int32), _bit_length(noise)
    fraction = ((noise << (32 - bits).astype(np.uint32)) >> 21).astype(np.int32) & 0x3FF
    start, slope, bend = (table.take(4 * bits - 6 + n, mode="clip") for n in range(3))
    rise = (((bend * fraction >> 5) + (slope << 5)) * fraction + 2**14) >> 15
    small = table.take(noise.astype(np.int32), mode="clip")
    gain = jnp.where(noise <= 2, small, start + rise).astype(np.int16).astype(np.uint32)
    with jax.enable_x64(True):
        snr = (x.astype(np.uint64) * gain.astype(np.uint64) >> snr_shift).astype(np.uint32)
    quiet = snr * snr >> 2 + 2 * _SNR_BITS - _GAIN_BITS
    return jnp.where(snr < 2 << _SNR_BITS, quiet, (snr >> _SNR_BITS - _GAIN_BITS) - 2**_GAIN_BITS)


@op("CUSTOM:SignalFilterBankLog", "uint32 -> int16", only={"input_correction_bits": range(32)})
def scaled_log(x: Array, *, input_correction_bits: int, output_scale: int) -> Array:
    scaled = jnp.asarray(x) << input_correction_bits
    whole = jnp.maximum(_bit_length(scaled), 1) - 1
    fraction = ((scaled << (31 - whole).astype(np.uint32)) >> 15).astype(np.int32) & 0xFFFF
    low, high = (jnp.take(_LOG_EXCESS, (fraction >> 9) + n, mode="clip") for n in (0, 1))
    log2 = (whole << 16) + fraction + low + ((high - low) * (fraction & 511) >> 16)
    # In two halves, since the whole product takes 37 bits.
    halves = (log2 >> 16).astype(np.uint32), (log2 & 0xFFFF).astype(np.uint32)
    natural = halves[0] * _LN_2 + ((halves[1] * _LN_2 + 2**15) >> 16)
    result = (natural * np.uint32(output_scale % 2**32) + 2**15) >> 16
    return jnp.where(scaled > 1, jnp.minimum(result, 2**15 - 1), 0).astype(np.int16)
