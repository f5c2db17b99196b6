"""TFLite Micro's Signal ops, which need the shapes of their results to be stored."""

import numpy as np

from generators.drawing import ORACLES, Case, Operand, constant, generates

TYPE_NUMBERS = {"float32": 0, "int32": 2, "int16": 7}


def signal(names, kinds):
    ops = [f"CUSTOM:Signal{name}" for name in names.split()]
    ORACLES.update(dict.fromkeys(ops, "micro"))
    return generates(" ".join(ops), kinds)


def result(type, *shape):
    return Operand(type, fields={"shape": shape})


def levels(d, type, *shape):
    """Of every magnitude up to one that is drawn, and sometimes clipped."""
    if type == "float32":
        return d.tensor(shape, type)
    info = np.iinfo(type)
    bits = d.random.uniform(-1, d.choice(info.bits / 2, info.bits, info.bits + 1), shape)
    signs = d.random.choice([-1, 1], shape) if info.min else 1
    return Operand(
        type, None, (signs * 2**bits).clip(info.min, min(info.max, 2**64 - 2**11)).astype(type)
    )


@signal("Window", "int16")
def window(d):
    shape = d.integer(1, 3), d.integer(1, 70)
    weights = constant(d.random.randint(0, 4097, shape[1]), "int16")
    return Case(
        [levels(d, "int16", *shape), weights], result("int16", *shape), shift=d.integer(10, 13)
    )


@signal("FftAutoScale", "int16")
def auto_scale(d):
    x = levels(d, "int16", size := d.integer(8, 60))
    if d.flag():  # Overflows the kernel's peak.
        x.value[:] >>= 4
        x.value[(at := d.integer(0, size - 4)) : at + 4] = -(2**15), -900, -20, d.choice(-30, 5, -1)
    return Case([x], [result("int16", size), result("int32")])


@signal("Rfft Irfft", "int16 int32 float32")
def fourier(d):
    length, rows = 2 ** d.integer(2, 9), d.integer(1, 2)
    sizes = (length + 2, length) if "Irfft" in d.op else (length - d.integer(0, 2), length + 2)
    x, out = levels(d, d.kind, rows, sizes[0]), result(d.kind, rows, sizes[1])
    return Case([x], out, T=TYPE_NUMBERS[d.kind], fft_length=length)


@signal("Energy", "int16")
def energy(d):
    bins = d.integer(3, 60)
    edges = {"start_index": 0, "end_index": bins}  # Some releases leave the others unwritten.
    return Case([levels(d, "int16", 2 * bins)], result("uint32", bins), **edges)


@signal("FilterBank", "uint32")
def filter_bank(d):
    channels = d.integer(1, 12)
    widths = d.random.randint(1, 9, channels + 1)
    starts = widths.cumsum() - widths
    weights = [constant(d.random.randint(0, 4097, widths.sum()), "int16") for _ in range(2)]
    bands = [constant(x, "int16") for x in (starts + 2, starts, widths)]
    energies = levels(d, "uint32", widths.sum() + 3)
    return Case([energies, *weights, *bands], result("uint64", channels), num_channels=channels)


@signal("FilterBankSquareRoot", "uint64")
def square_root(d):
    x = levels(d, "uint64", 60)
    roots = [2**16 - 1, 2**32 - 1, d.integer(2**27, 2**30)]
    x.value[:12] = [n * n + rest for n in roots for rest in (-1, 0, n, n + 1)]
    return Case(
        [x, Operand("int32", None, np.array(d.integer(0, 5), np.int32))], result("uint32", 60)
    )


@signal("FilterBankSpectralSubtraction", "uint32")
def spectral_subtraction(d):
    channels, even, odd = d.integer(1, 41), d.integer(1, 8000), d.integer(1, 8000)
    return Case(
        [levels(d, "uint32", channels)],
        [result("uint32", channels), result("uint32", channels)],
        calls=4,
        num_channels=channels,
        smoothing=even,
        one_minus_smoothing=2**14 - even,
        alternate_smoothing=odd,
        alternate_one_minus_smoothing=2**14 - odd,
        smoothing_bits=d.integer(0, 10),
        min_signal_remaining=d.integer(0, 2000),
        spectral_subtraction_bits=14,
        clamping=d.flag(),
    )


@signal("PCAN", "uint32")
def gain_control(d):
    gains = constant(d.random.randint(-900, 9000, 125), "int16")
    operands = [levels(d, "uint32", 80), levels(d, "uint32", 80), gains]
    return Case(operands, result("uint32", 80), snr_shift=d.integer(0, 12))


@signal("FilterBankLog", "uint32")
def logarithm(d):
    options = {"input_correction_bits": d.integer(0, 4), "output_scale": d.choice(64, 1600, 2900)}
    return Case([levels(d, "uint32", 900)], result("int16", 900), **options)


@signal("Delay", "int16")
def delay(d):
    shape = d.shape(most=3)
    return Case(
        [levels(d, "int16", *shape)], result("int16", *shape), calls=4, delay_length=d.integer(1, 9)
    )


@signal("Framer", "int16")
def framer(d, prefill=True):
    rows, frames, step = d.shape(3, 3, largest=4)
    size = step + d.integer(0, 7)
    outputs = [result("int16", rows, frames, size), result("bool")]
    options = {"frame_size": size, "frame_step": step, "prefill": prefill}
    return Case([levels(d, "int16", rows, frames * step)], outputs, calls=10, **options)


@signal("OverlapAdd", "int16 float32")
def overlap_add(d):
    rows, frames, step = d.shape(3, 3, largest=4)
    x, out = (
        levels(d, d.kind, rows, frames, step + d.integer(0, 7)),
        result(d.kind, rows, frames * step),
    )
    return Case([x], out, calls=4, T=TYPE_NUMBERS[d.kind], frame_step=step)


@signal("Stacker", "int16")
def stacker(d, right=0, step=1):
    channels, left = d.integer(2, 9), d.integer(1, 3)
    return Case(
        [levels(d, "int16", channels)],
        [result("int16", channels * (left + 1 + right)), result("bool")],
        calls=10,
        num_channels=channels,
        stacker_left_context=left,
        stacker_right_context=right,
        stacker_step=step,
    )
