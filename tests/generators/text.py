"""Ops on strings, hash tables and hashes."""

import numpy as np
from building import Net, file_of

from generators.drawing import Case, Operand, constant, generates

WORDS = np.array(
    [b"", b"a", b"b", b"ab", b"a\0", b"two words", "\xe9t\xe9".encode(), b"\xff"], object
)
STRING, INTEGERS = Operand("string"), Operand("int32")


def strings(d, *shape):
    return Operand("string", None, np.asarray(d.random.choice(WORDS, shape), object))


@generates("SKIP_GRAM", "string")
def skip_gram(d):
    pieces = d.random.choice(
        np.array([b"a", b"b", b"cd", b" ", b" ", b"\t\n"], object), d.integer(6, 30)
    )
    text = Operand("string", None, np.array([b"".join(pieces) + b" x y z"], object))
    options = {"ngram_size": d.integer(1, 2), "max_skip_size": d.integer(0, 2)}
    options["ngram_size"] += d.integer(0, 1)
    return Case([text], STRING, **options, include_all_ngrams=d.flag())


@generates("LSH_PROJECTION", "int32 float32")
def projection(d):
    seeds, x = d.tensor((d.integer(1, 4), d.integer(1, 8)), "float32"), d.tensor(d.shape(most=3))
    weights = [d.tensor(x.shape[:1], "float32")] * d.flag()
    return Case([d.maybe_constant(seeds), x, *weights], INTEGERS, type=d.choice("SPARSE", "DENSE"))


@generates("HASHTABLE_LOOKUP", "string")
def look_up_strings(d):
    keys = constant(np.sort(d.random.choice(12, 5, replace=False)))
    operands = [d.indices([d.integer(1, 9)], 12), keys, d.maybe_constant(strings(d, 5))]
    return Case(operands, [STRING, Operand("uint8")])


@generates("EQUAL NOT_EQUAL", "string")
def compare_strings(d):
    shape = d.shape()
    others = d.maybe_constant(strings(d, *d.broadcastable(shape) or [1]))
    return Case([strings(d, *shape), others], Operand("bool"))


@generates(
    "RESHAPE SQUEEZE EXPAND_DIMS TILE FILL SLICE STRIDED_SLICE GATHER GATHER_ND SHAPE", "string"
)
def move_strings(d):
    x = strings(d, rows := d.integer(2, 5), 1, 4)
    operands = {
        "RESHAPE": [x, constant([-1, 2])],
        "SQUEEZE": [x],
        "EXPAND_DIMS": [x, constant(d.axis(4))],
        "TILE": [x, constant(d.shape(3, 3, largest=2))],
        "FILL": [Operand("int32", None, np.int32(d.shape())), strings(d).constant()],
        "SLICE": [x, constant([1, 0, 1]), constant([-1, 1, d.integer(1, 3)])],
        "STRIDED_SLICE": [x, constant([0, 0, 3]), constant([rows, 1, 0]), constant([2, 1, -1])],
        "GATHER": [d.maybe_constant(strings(d, rows)), d.indices([d.integer(1, 6)], rows)],
        "GATHER_ND": [x, d.indices((3, 1), rows)],
        "SHAPE": [x],
    }[d.op]
    return Case(operands, INTEGERS, out_type="INT32") if d.op == "SHAPE" else Case(operands, STRING)


def hash_table(net, keys, values):
    """Its handle in this subgraph, and the subgraph that fills it."""

    def handle(owner):
        types = {"key_dtype": type_of(keys).upper(), "value_dtype": type_of(values).upper()}
        return owner.add("HASHTABLE", type="resource", shape=(1,), table_id=7, **types)

    filling = Net()
    columns = (filling.tensor(type_of(x), x.shape, data=x) for x in (keys, values))
    filling.node("HASHTABLE_IMPORT", [handle(filling), *columns], [])
    net.node("CALL_ONCE", [], [], options={"init_subgraph_index": 1})
    return handle(net), filling


def type_of(array):
    return "string" if array.dtype == object else array.dtype.name


class TableCase(Case):
    def file(self, op, shapes=()):
        net, (wanted, keys, values) = Net(), (x.value for x in self.operands)
        handle, filling = hash_table(net, keys, values)
        operands = (
            net.input(type_of(keys), wanted.shape),
            net.tensor(type_of(values), data=values[-1, ...]),
        )
        found = net.add("HASHTABLE_FIND", handle, *operands, type=type_of(values))
        size = net.add("HASHTABLE_SIZE", handle, type="int64")
        return file_of(net.returning(found, size), filling)


@generates("HASHTABLE_FIND", "string int64")
def find(d):
    """Some keys are there twice, and some not at all."""
    words, numbers = (
        (lambda *shape: strings(d, *shape)),
        (lambda *shape: d.indices(shape, 8, "int64")),
    )
    keys, values = (words, numbers) if d.kind == "string" else (numbers, words)
    return TableCase([keys(*d.shape()), keys(6).constant(), values(6).constant()], [])
