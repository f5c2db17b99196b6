"""Ops that move values."""

import numpy as np

from generators.drawing import Case, Operand, Q, constant, generates

KINDS = f"float32 int32 {Q}"


@generates("RESHAPE", KINDS)
def reshape(d):
    x = d.tensor(d.shape())
    shape = [*d.random.permutation(x.shape), 1]
    shape[d.axis(len(shape))] = -1
    return (
        Case([x, constant(shape)], x.like()) if d.flag() else Case([x], x.like(), new_shape=shape)
    )


@generates("SQUEEZE", KINDS)
def squeeze(d):
    x = d.tensor(d.shape(1, 5, largest=2))
    ones = [axis - d.choice(0, len(x.shape)) for axis, n in enumerate(x.shape) if n == 1]
    return Case([x], x.like(), squeeze_dims=ones[: d.integer(0, len(ones))])


@generates("PAD PADV2", KINDS)
def pad(d):
    x = d.tensor(d.shape())
    paddings = constant(d.random.randint(0, 3, (len(x.shape), 2)), d.choice("int32", "int64"))
    return Case([x, d.maybe_constant(paddings), *[d.filled(x, [1])] * (d.op == "PADV2")], x.like())


@generates("CONCATENATION", KINDS)
def concatenation(d):
    first = d.tensor(shape := d.shape(largest=9))
    axis, parts = d.axis(len(shape)), [first]
    for _ in range(d.integer(0, 3)):
        other = list(shape)
        other[axis] = d.integer(1, 9)
        parts.append(d.tensor(other) if d.kind == "quint8" else d.filled(first, other))
    return Case(parts, first.like(), axis=axis)


@generates("MIRROR_PAD", KINDS)
def mirror_pad(d):
    x, mode = d.tensor(d.shape()), d.choice("REFLECT", "SYMMETRIC")
    paddings = [[d.integer(0, n - (mode == "REFLECT")) for _ in range(2)] for n in x.shape]
    return Case([x, constant(paddings)], x.like(), mode=mode)


@generates("STABLEHLO_PAD", "float32 int32")
def pad_edges_and_interior(d):
    x = d.tensor((5, 6))
    low, high = ([d.integer(-2, 3) for _ in range(2)] for _ in range(2))
    options = {
        "edge_padding_low": low,
        "edge_padding_high": high,
        "interior_padding": d.shape(2, 2, 2),
    }
    return Case([x, d.tensor(())], x.like(), **options)


@generates("DILATE", "float32 int32 int8")
def dilate(d):
    x = d.tensor(d.shape())
    return Case([x, constant([d.integer(1, 3) for _ in x.shape]), d.tensor(())], x.like())


@generates("SHAPE RANK", "float32 qint8")
def measure(d):
    type = d.choice("int32", "int64") if d.op == "SHAPE" else "int32"
    return Case(
        [d.tensor(d.shape(0))],
        Operand(type),
        **{"out_type": type.upper()} if d.op == "SHAPE" else {},
    )


@generates("ZEROS_LIKE", "float32 int32 int64")
@generates("MATRIX_DIAG", "float32 int32 int8")
def by_itself(d):
    return Case([d.tensor(d.shape())], d.output())


@generates("MATRIX_SET_DIAG", KINDS)
def set_diagonal(d):
    x = d.tensor(d.shape(2))
    return Case([x, d.filled(x, (*x.shape[:-2], min(x.shape[-2:])))], x.like())


@generates("FILL", "float32 int32 int64 bool qint8 qint16")
def fill(d):
    value = d.tensor(())
    return Case([d.maybe_constant(constant(d.shape())), value], value.like())


@generates("RANGE", "float32 int32 int64")
def count(d):
    start, sign = d.tensor(()), d.choice(1, -1)
    limit, delta = (
        start.value + sign * d.integer(0, 20),
        sign * (d.between(0.3, 3) + (d.kind != "float32")),
    )
    return Case([start, start.having(limit), start.having(delta).constant()], d.output())


@generates("BROADCAST_ARGS", "int32 int64")
def broadcast_shapes(d):
    shape = d.shape()
    return Case(
        [Operand(d.kind, None, np.array(s, d.kind)) for s in (d.broadcastable(shape), shape)],
        d.output(),
    )


@generates("BROADCAST_TO", KINDS)
def broadcast(d):
    x = d.tensor(d.broadcastable(shape := d.shape()))
    return Case([x, constant(shape)], x.like())


@generates("EXPAND_DIMS", KINDS)
def expand(d):
    x = d.tensor(d.shape(0))
    return Case([x, constant(d.axis(len(x.shape) + 1))], x.like())


@generates("TILE", f"{KINDS} bool")
def tile(d):
    x = d.tensor(d.shape())
    return Case([x, constant([d.integer(1, 3) for _ in x.shape])], x.like())


@generates("TRANSPOSE", f"{KINDS} bool int64")
def transpose(d):
    x = d.tensor(d.shape(1, 6, 3))
    return Case([x, constant(d.random.permutation(len(x.shape)))], x.like())


@generates("REVERSE_V2", KINDS)
def reverse(d):
    x = d.tensor(d.shape())
    return Case([x, constant([d.axis(len(x.shape))])], x.like())


@generates("REVERSE_SEQUENCE", "float32 int32 quint8 qint16")
def reverse_sequence(d):
    x = d.tensor(d.shape(2))
    time, batch = map(int, d.random.permutation(len(x.shape))[:2])
    return Case(
        [x, d.indices([x.shape[batch]], x.shape[time] + 1)], x.like(), seq_dim=time, batch_dim=batch
    )


@generates("DEPTH_TO_SPACE SPACE_TO_DEPTH", "float32 int32 qint8 quint8")
def depth_and_space(d):
    n, shape = d.integer(1, 3), d.shape(4, 4, 3)
    x = d.tensor(np.multiply(shape, (1, 1, 1, n * n) if d.op == "DEPTH_TO_SPACE" else (1, n, n, 1)))
    return Case([x], x.like(), block_size=n)


@generates("SPACE_TO_BATCH_ND BATCH_TO_SPACE_ND", KINDS)
def batch_and_space(d):
    block = np.array(d.shape(1, 2, 3))
    edges, counts = d.random.randint(0, 2, (len(block), 2)), d.random.randint(3, 5, len(block))
    if d.op == "SPACE_TO_BATCH_ND":
        x = d.tensor((2, *(counts * block - edges.sum(1)), 3))
    else:
        x = d.tensor((2 * block.prod(), *counts, 3))
    return Case([x, constant(block), constant(edges)], x.like())


@generates("PACK", KINDS)
def pack(d):
    x, count = d.tensor(d.shape(0)), d.integer(1, 4)
    parts = [d.filled(x, x.shape) for _ in range(count)]
    return Case(parts, x.like(), axis=d.axis(len(x.shape) + 1), values_count=count)


@generates("UNPACK SPLIT SPLIT_V", KINDS)
def cut(d):
    shape = list(d.shape())
    axis, sizes = d.axis(len(shape)), list(d.shape(1, 3, 3))
    shape[axis] = {"UNPACK": len(sizes), "SPLIT": 2 * len(sizes), "SPLIT_V": sum(sizes)}[d.op]
    x, sizes[d.axis(len(sizes))] = d.tensor(shape), -1
    outputs = [x.like() for _ in sizes]
    if d.op == "UNPACK":
        return Case([x], outputs, axis=axis, num=len(sizes))
    operands = [constant(axis), x] if d.op == "SPLIT" else [x, constant(sizes), constant(axis)]
    return Case(operands, outputs, num_splits=len(sizes))


@generates("SLICE", f"{KINDS} int64")
def slice_(d):
    x = d.tensor(d.shape())
    begin = [d.integer(0, n - 1) for n in x.shape]
    size = [d.choice(-1, *[d.integer(0, n - at)] * 5) for n, at in zip(x.shape, begin, strict=True)]
    return Case(
        [x, Operand("int32", None, np.int32(begin)), d.maybe_constant(constant(size))], x.like()
    )


@generates("STRIDED_SLICE", f"{KINDS} bool")
def strided_slice(d):
    x = d.tensor(d.shape(1, 4))
    kinds = [d.choice("range", "range", "shrink") for _ in x.shape]
    sizes = list(x.shape)
    for extra in ("new_axis", "ellipsis")[: d.integer(0, 2)]:
        place = d.integer(0, len(kinds) - 1)
        if kinds[place] == "new_axis":  # LiteRT gets an ellipsis of no axes wrong.
            break
        kinds[place : place + (extra == "ellipsis")] = [extra]
        sizes[place : place + (len(kinds) == len(sizes))] = [1]
    begin = [
        d.axis(n) if kind == "shrink" else d.integer(-7, 7)
        for kind, n in zip(kinds, sizes, strict=True)
    ]
    strides = [d.choice(1, 1, 2, -1, -2) if kind == "range" else 1 for kind in kinds]

    def mask(kind, chance=1.0):
        return sum((k == kind and d.random.rand() < chance) << i for i, k in enumerate(kinds))

    masks = {
        "begin_mask": mask("range", 0.6),
        "end_mask": mask("range", 0.6),
        "ellipsis_mask": mask("ellipsis"),
    }
    vectors = (
        Operand("int32", None, np.int32(begin)),
        constant([d.integer(-7, 7) for _ in kinds]),
        constant(strides),
    )
    return Case(
        [x, *vectors],
        x.like(),
        new_axis_mask=mask("new_axis"),
        shrink_axis_mask=mask("shrink"),
        **masks,
    )


@generates("DYNAMIC_UPDATE_SLICE", "float32 int32 int64 bool qint8")
def update_slice(d):
    x = d.tensor(d.shape())
    starts = Operand("int32", None, np.int32([d.integer(-2, 7) for _ in x.shape]))
    return Case([x, d.filled(x, [d.integer(1, n) for n in x.shape]), starts], x.like())


@generates("STRIDED_SLICE", "float32 qint8")
def slice_of_a_length(d):
    """With `offset`, the end counts from the start."""
    x = d.tensor(d.shape(1, 3, 9))
    begin = [d.axis(n) for n in x.shape]
    strides = [d.choice(1, 2, -1 if at % n else 1) for at, n in zip(begin, x.shape, strict=True)]
    lengths = [
        d.integer(1, n - at % n) if stride > 0 else -d.integer(1, at % n)
        for at, n, stride in zip(begin, x.shape, strides, strict=True)
    ]
    return Case([x, *map(constant, (begin, lengths, strides))], x.like(), offset=True)
