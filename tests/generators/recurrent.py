"""Recurrent ops, each called several times."""

import numpy as np

from generators.convolution import weights
from generators.drawing import Case, Operand, generates

FLOAT = Operand("float32")


def matrix(d, *shape):
    w = weights(d, shape, 0, "float32" if d.kind == "float32" else "qint8", per_channel=False)
    return (w if w.q else w.having(w.value / 2)).constant()


def vector(d, size):
    return d.tensor([size], "float32", span=1).constant()


def memory(d, *shape, like=FLOAT):
    return d.filled(like, shape).variable()


def sequence(d, batch, features, like=FLOAT):
    """An input, and the options that say how to read it."""
    options = {"asymmetric_quantize_inputs": d.flag()}
    if "SEQUENCE" not in d.op:
        return d.filled(like, (batch, features), span=2), options
    time, options["time_major"] = d.integer(1, 5), d.flag()
    if d.kind == "hybrid" and d.op.startswith("BI"):  # The only layouts that LiteRT gets right.
        options["time_major"] = d.op.endswith("LSTM")
    shape = (time, batch) if options["time_major"] else (batch, time)
    return d.filled(like, (*shape, features), span=2), options


def both_ways(d, x, make_weights, count, time_major=True):
    """An auxiliary input and each direction's weights for it, and the outputs."""
    mode, merges = d.choice("none", "stacked", "parallel"), d.flag()
    if (d.op, d.kind) == ("BIDIRECTIONAL_SEQUENCE_RNN", "hybrid"):  # Otherwise LiteRT crashes.
        mode = "stacked"
    if mode == "parallel" and not time_major:  # LiteRT contradicts NNAPI's published values.
        mode = "none"
    aux = None if mode == "none" else d.filled(x, x.shape, span=2)
    aux_weights = make_weights() if mode == "stacked" else [None] * count
    return [aux, *aux_weights], [FLOAT] * (2 - merges), {"merge_outputs": merges}


@generates("RNN UNIDIRECTIONAL_SEQUENCE_RNN BIDIRECTIONAL_SEQUENCE_RNN", "float32 hybrid")
def rnn(d):
    batch, features, units = d.integer(1, 3), d.integer(1, 20), d.integer(1, 10)
    x, options = sequence(d, batch, features)
    operands, outputs = [x], [FLOAT]
    for _ in range(1 + d.op.startswith("BI")):
        operands += [
            matrix(d, units, features),
            matrix(d, units, units),
            vector(d, units),
            memory(d, batch, units),
        ]
    if d.op.startswith("BI"):
        more, outputs, merging = both_ways(
            d, x, lambda: [matrix(d, units, features) for _ in "fb"], 2, options["time_major"]
        )
        operands, options = operands + more, options | merging
    return Case(
        operands,
        outputs,
        calls=3,
        fused_activation_function=d.choice("TANH", "RELU6", "RELU_N1_TO_1"),
        **options,
    )


def lstm_weights(d, features, cells, size, has_input_gate, *, peephole, bias):
    def by_gate(make):
        return [make() if gate or has_input_gate else None for gate in range(4)]

    peepholes = by_gate(peephole) if d.flag() else [None] * 4
    projection = (
        [matrix(d, size, cells), d.choice(None, bias(size))] if size != cells else [None] * 2
    )
    return [
        *by_gate(lambda: matrix(d, cells, features)),
        *by_gate(lambda: matrix(d, cells, size)),
        *peepholes[:3],
        *by_gate(lambda: bias(cells)),
        *projection,
    ]


@generates("LSTM UNIDIRECTIONAL_SEQUENCE_LSTM BIDIRECTIONAL_SEQUENCE_LSTM", "float32 hybrid")
def lstm(d):
    batch, features, cells, has_input_gate = (
        d.integer(1, 3),
        d.integer(1, 20),
        d.integer(4, 9),
        d.flag(),
    )
    size, ways = d.choice(cells, 3), 1 + d.op.startswith("BI")
    x, options = sequence(d, batch, features)
    parts = {"peephole": lambda: matrix(d, cells), "bias": lambda n: vector(d, n)}
    operands, outputs = [x], [FLOAT]
    for _ in range(ways):
        operands += lstm_weights(d, features, cells, size, has_input_gate, **parts)
    operands += [memory(d, batch, n) for _ in range(ways) for n in (size, cells)]
    present = [gate or has_input_gate for gate in range(4)]
    if ways == 2:
        aux_weights = lambda: [matrix(d, cells, features) if p else None for p in present * 2]  # noqa: E731
        more, outputs, merging = both_ways(d, x, aux_weights, 8)
        operands, options = operands + more, options | merging
        if options["merge_outputs"] and not options["time_major"] and batch > 1:
            return lstm(d)  # LiteRT would read its state at the wrong offsets.
    elif d.flag():
        operands += [vector(d, cells) if p else None for p in present]
    clips = {"cell_clip": d.choice(0, 0.5), "proj_clip": d.choice(0, 0.3)}
    return Case(
        operands,
        outputs,
        calls=3,
        fused_activation_function=d.choice("TANH", "TANH", "RELU6"),
        **clips,
        **options,
    )


def wide_bias(d, size, reach=3000):
    return Operand("int32", (1e-4, 0), np.int32(d.random.randint(-reach, reach, size)), True)


@generates("LSTM UNIDIRECTIONAL_SEQUENCE_LSTM", "qint8")
def integer_lstm(d):
    batch, features, cells, has_input_gate = (
        d.integer(1, 3),
        d.integer(1, 20),
        d.choice(8, 16),
        d.flag(),
    )
    size, hidden = d.choice(cells, 3), d.output(span=2)
    x, options = sequence(d, batch, features, like=d.output(span=2))
    out = hidden if size == cells else d.output(span=4)

    def gain():
        return d.tensor([cells], "qint16", span=2).constant()

    operands = [
        x,
        *lstm_weights(
            d, features, cells, size, has_input_gate, peephole=gain, bias=lambda n: wide_bias(d, n)
        ),
    ]
    if size != cells:  # LiteRT's peepholes reach only as many cells as there are outputs.
        operands[9:12] = [None] * 3
    cell = Operand("int16", (2.0 ** -d.integer(9, 15), 0))
    operands += [memory(d, batch, size, like=out), memory(d, batch, cells, like=cell)]
    if d.flag():
        operands += [gain() if gate or has_input_gate else None for gate in range(4)]
    inner = [*(d.output("qint16", span=30) for _ in range(4)), hidden]
    clips = {"cell_clip": d.choice(0, 0.5), "proj_clip": d.choice(0, 0.3)}
    return Case(
        operands,
        out,
        calls=3,
        intermediates=inner,
        fused_activation_function="TANH",
        **clips,
        **options,
    )


@generates("LSTM", "float32 quint8")
def basic_lstm(d):
    batch, features, cells = d.integer(1, 3), d.integer(1, 9), d.integer(1, 9)
    activ, cell, gates = [FLOAT] * 3
    w, bias = d.tensor((4 * cells, features + cells), span=2).constant(), vector(d, 4 * cells)
    if w.q:
        activ, cell, gates = (
            Operand("uint8", (1 / 128, 128)),
            *(Operand("int16", (2.0**-n, 0)) for n in (11, 12)),
        )
        bias = wide_bias(d, 4 * cells)
        bias.q = w.scale / 128, 0
    operands = [
        d.filled(activ, (batch, features)),
        d.filled(activ, (batch, cells)),
        w,
        bias,
        d.filled(cell, (batch, cells)),
    ]
    return Case(
        operands, [activ, cell, activ, gates], kernel_type="BASIC", fused_activation_function="TANH"
    )


@generates("SVDF", "float32 hybrid qint8")
def svdf(d):
    batch, features, units, rank, time = d.shape(5, 5)
    filters, is_integer = units * rank, d.kind == "qint8"
    x, options = sequence(d, batch, features, like=d.output(span=2) if is_integer else FLOAT)
    by_time, bias, state, out = matrix(d, filters, time), vector(d, units), FLOAT, FLOAT
    if is_integer:
        by_time = d.tensor((filters, time), "qint16", span=2)
        by_time, bias = by_time.having(by_time.value // 64).constant(), wide_bias(d, units)
        state, out = d.output("qint16"), d.output(span=0.5)
        bias.q = state.scale * by_time.scale, 0  # TFLite Micro checks this.
    operands = [
        x,
        matrix(d, filters, features),
        by_time,
        d.choice(None, bias),
        memory(d, batch, filters * time, like=state),
    ]
    activation = "RELU" if is_integer else d.activation()
    return Case(operands, out, calls=6, rank=rank, fused_activation_function=activation, **options)
