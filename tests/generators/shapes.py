"""Ops that move values."""

from generators.drawing import Q8, Case, constant, generates

KINDS = f"float32 int32 {Q8}"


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


@generates("PAD", KINDS)
def pad(d):
    x = d.tensor(d.shape())
    paddings = constant(d.random.randint(0, 3, (len(x.shape), 2)), d.choice("int32", "int64"))
    return Case([x, d.maybe_constant(paddings)], x.like())


@generates("CONCATENATION", KINDS)
def concatenation(d):
    first = d.tensor(shape := d.shape(largest=9))
    axis, parts = d.axis(len(shape)), [first]
    for _ in range(d.integer(0, 3)):
        other = list(shape)
        other[axis] = d.integer(1, 9)
        parts.append(d.tensor(other) if d.kind == "quint8" else d.filled(first, other))
    return Case(parts, first.like(), axis=axis)
