"""Gathers, scatters, and ops whose shapes depend on data."""

import numpy as np

from generators.drawing import Case, Operand, Q, constant, generates

KINDS = f"float32 int32 {Q}"


def points(d, lead, sizes, type="int32"):
    return Operand(
        type, None, np.stack([d.random.randint(0, n, lead) for n in sizes], -1).astype(type)
    )


@generates("GATHER", f"{KINDS} bool int64")
def gather(d):
    x = d.tensor(d.shape())
    axis = d.integer(0, len(x.shape) - 1)
    batch = d.integer(0, axis)
    indices = d.indices(
        (*x.shape[:batch], *d.shape(0, 2)), x.shape[axis], d.choice("int16", "int32", "int64")
    )
    return Case([d.maybe_constant(x), indices], x.like(), axis=axis, batch_dims=batch)


@generates("GATHER_ND", KINDS)
def gather_points(d):
    x = d.tensor(d.shape())
    sizes = x.shape[: d.integer(1, len(x.shape))]
    return Case([x, points(d, d.shape(0, 2), sizes, d.choice("int32", "int64"))], x.like())


@generates("EMBEDDING_LOOKUP", "float32 int32 qint8 quint8")
def rows(d):
    table = d.tensor(d.shape(2, 3), symmetric=True)
    return Case([d.indices([4], len(table.value)), table], table.like())


@generates("HASHTABLE_LOOKUP", "float32 int32 quint8")
def keyed_rows(d):
    values, keys = d.tensor((5, 3)), constant(np.sort(d.random.permutation(10)[:5]))
    return Case([d.indices([7], 12), keys, values], [values.like(), Operand("uint8")])


@generates("ONE_HOT", "float32 int32 int8 bool")
def one_hot(d):
    indices = d.indices(d.shape(0, 3), 6, d.choice("int32", "int64"))
    axis = d.integer(-1, len(indices.shape))
    return Case([indices, constant(4), d.tensor(()), d.tensor(())], d.output(), axis=axis)


@generates("SCATTER_ND", "float32 int32 int64 bool qint8 quint8")
def scatter(d):
    shape, lead = d.shape(), d.shape(1, 2)
    depth = d.integer(1, len(shape))
    updates = d.tensor((*lead, *shape[depth:]))
    return Case([points(d, lead, shape[:depth]), updates, constant(shape)], updates.like())


@generates("SPARSE_TO_DENSE", "float32 int32 int8")
def densify(d):
    indices = points(d, [5], shape := d.shape())
    indices = indices.having(np.unique(indices.value, axis=0))
    values = d.tensor(d.choice((), indices.shape[:1]))
    return Case([indices, constant(shape), values, d.tensor(())], d.output())


@generates(
    " ".join(f"UNSORTED_SEGMENT_{how}" for how in ("SUM", "PROD", "MAX", "MIN")), "float32 int32"
)
def segments(d):
    x = d.tensor(d.shape(1, 3, 4))
    ids = d.indices(x.shape[: d.integer(1, len(x.shape))], 6)
    return Case([x, ids.having(ids.value - 1), constant([5])], d.output())


@generates("SEGMENT_SUM", "float32 int32")
def sorted_segments(d):
    x = d.tensor((count := d.choice(3, 40), *d.shape(0, 2)))
    return Case(
        [x, Operand("int32", None, np.int32([0, *d.random.randint(0, 2, count - 1).cumsum()]))],
        d.output(),
    )


@generates("WHERE", "bool float32 int32 int8")
def where(d):
    return Case([d.tensor(d.shape())], Operand("int64"))


@generates("UNIQUE", "float32 int32 int64 qint8")
def unique(d):
    x, type = d.tensor([30]), d.choice("int32", "int64")
    return Case([x.having(x.value.round())], [x.like(), Operand(type)], idx_out_type=type.upper())


@generates("EMBEDDING_LOOKUP_SPARSE", "float32")
def combined_rows(d):
    shape = d.shape(2, 3, 4)
    places = points(d, [6], shape)
    weights = d.tensor([6])
    operands = [d.indices([6], 5), places.having(sorted(places.value.tolist())), constant(shape)]
    operands += [weights.having(abs(weights.value) + 0.1), d.tensor((5, *d.shape(1, 2)))]
    return Case(operands, d.output(), combiner=d.choice("SUM", "MEAN", "SQRTN"))


@generates("STABLEHLO_GATHER", "float32 int32")
def gather_slices(d):
    x = d.tensor((4, 5, 3))
    options = {"offset_dims": [2, 3], "collapsed_slice_dims": [0], "start_index_map": [1, 0]}
    indices = points(d, (2, 3), (4, 4), d.choice("int32", "int64"))
    length = d.integer(1, 2)
    out = Operand(x.type, fields={"shape": (2, 3, length, 3)})
    return Case([x, indices], out, index_vector_dim=2, slice_sizes=[1, length, 3], **options)
