"""Reductions."""

from generators.drawing import Case, Operand, Q, constant, generates


def reduction_of(d, x, out):
    axes = [d.axis(len(x.shape)) for _ in range(d.integer(1, len(x.shape)))]
    return Case([x, constant(axes)], out, keep_dims=d.flag())


@generates("SUM MEAN", f"float32 int32 {Q}")
def total(d):
    x = d.tensor(d.shape(largest=12))
    return reduction_of(d, x, d.choice(x.like(), d.output(span=30 if d.op == "SUM" else 4)))


@generates("REDUCE_MAX REDUCE_MIN", f"float32 int32 {Q}")
def extremum(d):
    x = d.tensor(d.shape())
    return reduction_of(d, x, x.like())


@generates("REDUCE_PROD", "float32 int32 qint8 qint16")
def product(d):
    return reduction_of(d, d.tensor(d.shape(1, 2, 3), span=2), d.output(span=2))


@generates("REDUCE_ANY REDUCE_ALL", "bool")
def quantifier(d):
    return reduction_of(d, d.tensor(d.shape(largest=3)), d.output())


@generates("ARG_MAX ARG_MIN", "float32 int32 bool qint8 quint8")
def position_of_extremum(d):
    x, type = d.tensor(d.shape(largest=20)), d.choice("int32", "int64")
    return Case([x, constant([d.axis(len(x.shape))])], Operand(type), output_type=type.upper())


@generates("TOPK_V2", f"float32 int32 int64 {Q}")
def top_k(d):
    x = d.tensor(d.shape(1, 3, 30))
    return Case(
        [x, constant(d.integer(1, x.shape[-1]))], [x.like(), Operand(d.choice("int32", "int16"))]
    )


@generates("CUMSUM", "float32 int32 int64")
def running_sum(d):
    x = d.tensor(d.shape())
    return Case([x, constant(d.axis(len(x.shape)))], x.like(), exclusive=d.flag(), reverse=d.flag())


@generates("REDUCE_WINDOW", "float32 int32 int8")
def reduce_window(d):
    x, function = d.tensor((8, 9)), d.choice("ADD", "MINIMUM", "MAXIMUM", "MUL")
    window = [constant(d.shape(2, 2, 3), "int64") for _ in range(3)]
    return Case(
        [x, constant(int(function == "MUL"), x.type), *window], x.like(), reduce_function=function
    )


@generates("MEAN", "qint8 quint8")
def global_pooling(d):
    x = d.tensor((1, d.integer(1, 7), d.integer(1, 7), d.choice(40, 200)))
    return Case([x, constant([1, 2])], d.choice(x.like(), d.output(span=4)), keep_dims=True)
