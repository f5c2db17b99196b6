"""Reductions."""

from generators.drawing import Q8, Case, constant, generates


def reduction_of(d, x, out):
    axes = [d.axis(len(x.shape)) for _ in range(d.integer(1, len(x.shape)))]
    return Case([x, constant(axes)], out, keep_dims=d.flag())


@generates("SUM MEAN", f"float32 int32 {Q8}")
def total(d):
    x = d.tensor(d.shape(largest=12))
    return reduction_of(d, x, d.choice(x.like(), d.output(span=30 if d.op == "SUM" else 4)))


@generates("REDUCE_MAX REDUCE_MIN", f"float32 int32 {Q8}")
def extremum(d):
    x = d.tensor(d.shape())
    return reduction_of(d, x, x.like())


@generates("REDUCE_PROD", "float32 int32 qint8")
def product(d):
    return reduction_of(d, d.tensor(d.shape(1, 2, 3), span=2), d.output(span=2))
