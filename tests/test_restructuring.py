"""Graphs that run in another form than the file spells out, and must give the same results."""

import jax
import numpy as np
import pytest
from building import Net, file_of
from checking import assert_equal

import tfl2jax
from tfl2jax import limits, testing
from tfl2jax.kernels import cpu
from tfl2jax.passes import lookups
from tfl2jax.testing import samples


@pytest.mark.usefixtures("oracle")
@pytest.mark.parametrize("arithmetic", ["reference", "xnnpack", "optimized"])
@pytest.mark.parametrize("type", ["int8", "uint8"])
def test_a_swish_is_one_table(type, arithmetic):
    net, shift, shape = Net(), 128 * (type == "uint8"), (1, 259)
    x = net.input(type, shape, q=(0.05, shift + 9))
    gate = net.add("LOGISTIC", x, shape=shape, q=(1 / 256, shift - 128))
    swish = net.add("MUL", x, gate, shape=shape, q=(0.03, shift - 110))
    total = net.add("SUB", swish, x, shape=shape, q=(0.04, shift))
    other = net.add(
        "ADD", total, net.input(type, shape, q=(0.04, shift)), shape=shape, q=(0.1, shift)
    )
    model = tfl2jax.load(file_of(net.returning(gate, other)), arithmetic=arithmetic)
    tabulated = lookups.sources(model._plan.graph, model._plan.blueprint.profile)
    assert [node.op for node in tabulated] == ["LOGISTIC", "MUL", "SUB"]
    codes = np.arange(259).astype(type)[None]
    testing.assert_parity(model, codes, codes[:, ::-1])


def residual_blocks(seed):
    """Each has scales of its own and reads a second input. One in the middle is also returned."""
    random, net, shape = np.random.default_rng(seed), Net(), (1, 8)

    def add(op, *operands):
        return net.add(op, *operands, shape=shape, q=(random.uniform(0.02, 0.03), 2))

    x, side = (net.input("int8", shape, q=(scale, -3)) for scale in (0.025, 0.001))
    results = []
    for _ in range(90):
        w = net.constant(
            random.integers(-9, 9, (8, 8)), "int8", q=(random.uniform(0.01, 0.02, 8), 0)
        )
        results.append(x := add("ADD", x, add("ADD", add("FULLY_CONNECTED", x, w, None), side)))
    return file_of(net.returning(results[44], x))


@pytest.mark.parametrize("seed", range(2))
def test_many_repeated_blocks(seed, oracle):
    file = residual_blocks(seed)
    model = tfl2jax.load(file)
    inputs = samples.seeded(model.inputs, 5)
    expected = oracle.run(file, list(zip(*inputs, strict=True)))
    assert_equal(model(*(x[0] for x in inputs)), tuple(expected[0]))
    assert_equal(model.predict(*inputs), tuple(map(np.concatenate, zip(*expected, strict=True))))


def delay_lines():
    """Two dense layers behind delay lines, a running total, and a variable that only lags."""
    random, net, setup = np.random.default_rng(0), Net(), Net()
    net.node("CALL_ONCE", [], [], options={"init_subgraph_index": 1})

    def variable(name, size):
        own = setup.add("VAR_HANDLE", type="resource", shared_name=name)
        setup.node("ASSIGN_VARIABLE", [own, setup.constant(np.ones((1, size)), "float32")], [])
        handle = net.add("VAR_HANDLE", type="resource", shared_name=name)
        return handle, net.add("READ_VARIABLE", handle, type="float32")

    x = net.input("float32", (1, 4))
    for size in (2, 10):
        handle, past = variable(f"line {size}", size)
        line = net.add("CONCATENATION", past, x, axis=1)
        recent = net.add("SLICE", line, *(net.constant(n, "int32") for n in ([0, 4], [1, size])))
        net.node("ASSIGN_VARIABLE", [handle, recent], [])
        w = net.constant(random.integers(-1, 2, (4, size + 4)), "float32")
        x = net.add("FULLY_CONNECTED", line, w, None)
    handle, total = variable("total", 4)
    net.node("ASSIGN_VARIABLE", [handle, net.add("ADD", total, x)], [])
    handle, lagging = variable("lag", 4)
    net.node("ASSIGN_VARIABLE", [handle, total], [])
    return file_of(net.returning(x, lagging, net.constant([7], "float32")), setup)


@pytest.mark.parametrize("count", [0, 1, 45, 1100])
def test_a_scan_through_delay_lines_equals_its_steps(count):
    xs = np.random.default_rng(0).integers(-3, 4, (count, 1, 4)).astype(np.float32)
    model = tfl2jax.load(delay_lines())
    outputs, last = model.scan(state := model.init_state(), xs)
    assert [len(y) for y in outputs] == [count] * 3
    for x, *scanned in zip(xs, *map(np.asarray, outputs), strict=True):
        stepped, state = model.step(state, x)
        assert_equal(tuple(scanned), stepped)
    jax.tree.map(assert_equal, last, state)


@pytest.mark.parametrize(
    ("type", "q"),
    [("int8", ([0.5, 0.25] * 6, 0)), ("uint8", (0.5, 3)), ("int4", (2, 0)), ("float16", None)],
)
def test_dense_weights_that_stay_packed(type, q, monkeypatch):
    random, net = np.random.default_rng(0), Net()
    w = net.add(
        "DEQUANTIZE",
        net.constant(random.integers(0, 8, (12, 5)), type, q=q),
        type="float32",
        shape=(12, 5),
    )
    operands = net.input("float32", (1, 3, 5)), w, net.constant(np.arange(-60, 60, 10), "float32")
    y = net.add("FULLY_CONNECTED", *operands, keep_num_dims=True, fused_activation_function="RELU")
    file, xs = file_of(net.returning(y)), np.float32(random.integers(-4, 5, (6, 3, 5)))
    folded = tfl2jax.load(file)
    monkeypatch.setattr(limits, "FOLDED_BYTES", 0)
    monkeypatch.setattr(cpu, "_SLAB_VALUES", 25)
    packed = tfl2jax.load(file, arithmetic="xnnpack")
    assert [node.op for node in packed._plan.graph.nodes] == ["FULLY_CONNECTED"]
    for use in (
        lambda model: model(xs[:1]),
        lambda model: model.predict(xs),
        lambda model: jax.jit(jax.grad(lambda x: model(x).sum()))(xs),
    ):
        assert_equal(use(packed), use(folded))


@pytest.mark.parametrize("arithmetic", ["reference", "xnnpack"])
@pytest.mark.parametrize(
    ("type", "q"),
    [("int4", ([0.5, 0.25] * 6, [1, -2] * 6)), ("uint8", (0.5, 3)), ("float16", None)],
)
def test_an_embedding_that_stays_packed(type, q, arithmetic, monkeypatch):
    net, values = Net(), np.random.default_rng(0).integers(0, 8, (12, 20))
    table = net.add("DEQUANTIZE", net.constant(values, type, q=q), type="float32", shape=(12, 20))
    rows = net.add("EMBEDDING_LOOKUP", net.input("int32", (3,)), table, type="float32")
    file, ids = file_of(net.returning(rows)), np.int32([11, 0, 4])
    expected = tfl2jax.load(file)(ids)
    monkeypatch.setattr(limits, "FOLDED_BYTES", 0)
    packed = tfl2jax.load(file, arithmetic=arithmetic)
    assert [node.op for node in packed._plan.graph.nodes] == ["EMBEDDING_LOOKUP"]
    assert_equal(packed(ids), expected)
    assert_equal(jax.jit(tfl2jax.Model.__call__)(packed, ids), expected)
