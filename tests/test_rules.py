"""Every registered rule can be reached, and what it declares about itself holds."""

import itertools
from dataclasses import replace

import jax
import numpy as np
import pytest
from building import Net, file_of
from checking import assert_equal

import tfl2jax
from tfl2jax import ir
from tfl2jax.ops import RULES
from tfl2jax.profiles import PROFILES


def tensor_of(net, kind, slot):
    if kind in ir.DTYPES or kind in ("resource", "string"):
        return net.tensor(kind)
    if kind.startswith("b"):
        return net.tensor(kind[1:], block_quantization=ir.BlockQuantization(0, None, 32))
    return net.tensor(kind[1:], q=(1.0, 0))


def nodes_for(rule):
    """Graphs of one node, for combinations of the kinds that the rule takes."""
    slots = (*rule.inputs, *rule.outputs)
    choices = {slot.variable or place: sorted(slot.kinds) for place, slot in enumerate(slots)}
    for kinds in itertools.islice(itertools.product(*choices.values()), 2000):
        net, chosen = Net(), dict(zip(choices, kinds, strict=True))
        tensors = [tensor_of(net, chosen[s.variable or place], s) for place, s in enumerate(slots)]
        count = len(rule.inputs)
        yield net.graph(), ir.Node(rule.op, tuple(tensors[:count]), tuple(tensors[count:]), {})


@pytest.mark.parametrize("op", RULES)
def test_no_rule_is_hidden_by_one_before_it(op):
    for place, rule in enumerate(RULES[op]):
        before = [other for other in RULES[op][:place] if other.when is None]
        assert any(
            replace(rule, when=None).fits(*case) and not any(other.fits(*case) for other in before)
            for case in nodes_for(rule)
        ), rule.function
        assert rule.when is None or not before


@pytest.mark.parametrize("name", PROFILES)
def test_no_variant_is_hidden_by_one_before_it(name):
    for op, variants in PROFILES[name].variants.items():
        taken = set()
        for variant in variants:
            assert variant.schemes - taken, op
            taken |= set() if variant.when else variant.schemes


def test_slices_at_a_computed_offset_work_under_jit():
    net = Net()
    x, begin = net.input("float32", (4, 3)), net.input("int32", (2,))
    ones = net.constant([1, 1], "int32")
    corner = net.add("SLICE", x, begin, net.constant([2, 1], "int32"))
    row = net.add(
        "STRIDED_SLICE", x, begin, begin, ones, shrink_axis_mask=1, begin_mask=2, end_mask=2
    )
    data = np.arange(12, dtype=np.float32).reshape(4, 3)
    model = jax.jit(tfl2jax.load(file_of(net.returning(corner, row))))
    assert_equal(model(data, np.int32([1, 2])), (data[1:3, 2:], data[1]))


def by_position(op, depth):
    """Ops whose optimized kernels round the values after the last whole vector otherwise."""
    net, shape = Net(), (None, depth)
    x = net.input("int8", shape, q=(0.1, 3))
    match op:
        case "requantize":
            y = net.add("QUANTIZE", x, type="uint8", shape=shape, q=(0.4, 128))
        case "dequantize":
            y = net.add("DEQUANTIZE", x, type="float32", shape=shape)
        case "add a row":
            row = net.constant(np.arange(depth)[None] * 7, "int8", q=(0.025, -5))
            y = net.add("ADD", x, row, shape=shape, q=(0.2, 1))
        case "add a gate":
            gate = net.add("LOGISTIC", x, shape=shape, q=(1 / 256, -128))
            y = net.add("ADD", x, gate, shape=shape, q=(0.2, 1))
    return file_of(net.returning(y))


@pytest.mark.parametrize("op", ["requantize", "dequantize", "add a row", "add a gate"])
@pytest.mark.parametrize("depth", [10, 16, 19])
def test_a_free_batch_is_rounded_as_one_tensor(op, depth, oracle):
    file = by_position(op, depth)
    x = np.random.default_rng(0).integers(-128, 128, (203, depth), np.int8)
    (expected,) = oracle.run(file, [[x]], runtime="optimized")
    assert_equal(tfl2jax.load(file, arithmetic="optimized")(x), tuple(expected))


@pytest.mark.parametrize("op", ["MINIMUM", "FLOOR_MOD"])
def test_a_slice_may_start_at_a_function_of_the_batch_size(op):
    net = Net()
    x = net.input("float32", (None, 4))
    count = net.add("GATHER", net.add("SHAPE", x, type="int32"), net.constant([0], "int32"))
    column = net.add(op, count, net.constant([3], "int32"))
    begin = net.add("CONCATENATION", net.constant([0], "int32"), column)
    y = net.add("SLICE", x, begin, net.constant([-1, 1], "int32"), shape=(None, 1))
    data = np.arange(20, dtype=np.float32).reshape(5, 4)
    start = {"MINIMUM": 3, "FLOOR_MOD": 2}[op]
    assert_equal(tfl2jax.load(file_of(net.returning(y)))(data), data[:, start : start + 1])


@pytest.mark.parametrize("stored", [(1, 2), (1, 1)])
def test_stale_output_shapes_do_not_split_a_free_batch(stored):
    net, data = Net(), np.float32([[1, 2], [3, 4], [8, 9]])
    x = net.input("float32", (None, 2))
    gram = net.add("BATCH_MATMUL", x, x, shape=stored, adj_y=True)
    assert_equal(tfl2jax.load(file_of(net.returning(gram)))(data), data @ data.T)
