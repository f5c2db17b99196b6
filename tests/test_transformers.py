"""What generated code does for language models: low-bit weights, composites and a KV cache."""

from itertools import compress
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from building import Net, file_of
from checking import assert_agree, assert_equal
from generators import Draw, seeds
from guarding import assert_stays_in_bounds, needs_target, traced_programs
from test_generated import assert_equals_the_portable_rules
from test_regions import calls_in

import tfl2jax
from tfl2jax import ir, limits
from tfl2jax.codegen import bands, tiling

pytestmark = needs_target


def codes(d, type, shape):
    """Some rows lie at either extreme, where narrow sums would overflow."""
    lowest, highest = ir.code_range(ir.DTYPES[type])
    values = d.random.randint(lowest, highest + 1, shape)
    values[:1], values[1:2] = lowest, highest
    return values


def dense(d, type, scheme, rows, depth, outputs):
    """A layer as `assert_equals_the_portable_rules` takes it."""
    net, w, fields = Net(), codes(d, type, (outputs, depth)), {}
    x = d.tensor((rows, depth), "qint8" if scheme == "static" else "float32")
    x.value[-1:, 1:] = x.value.max()
    if scheme == "blocks":
        size = d.choice(*(n for n in (8, 16, 32, 32, 32, 64, 96) if depth % n == 0))
        shape = outputs, depth // size
        scales = net.constant(d.random.uniform(0.01, 0.1, shape), "float16")
        offsets = net.constant(codes(d, type, shape), "int8") if d.integer(0, 4) == 0 else None
        fields["block_quantization"] = ir.BlockQuantization(scales, offsets, size, (1, size))
    else:
        fields["q"] = d.random.uniform(0.01, 0.1, outputs), 0, 0
    out = d.output("qint8" if x.q else "float32", span=100)
    operands = net.input(x.type, x.shape, x.q), net.constant(w, type, **fields)
    options = {"shape": (rows, outputs), "q": out.q, "asymmetric_quantize_inputs": d.flag()}
    file = file_of(net.returning(net.add("FULLY_CONNECTED", *operands, **options)))
    return SimpleNamespace(d=d, file=lambda: file, inputs=[x.value])


@pytest.mark.parametrize("scheme", ["static", "hybrid", "blocks"])
@pytest.mark.parametrize("type", ["int2", "int4", "int8"])
def test_narrow_weights(type, scheme):
    for seed in seeds((type, scheme), weight=2):
        d = Draw(seed, "", "qint8" if scheme == "static" else "float32")
        sizes = d.choice(1, 1, 3, 21), d.choice(32, 48, 64, 192), d.choice(2, 8, 33, 100)
        assert_equals_the_portable_rules(dense(d, type, scheme, *sizes), seed)


@pytest.mark.parametrize("scheme", ["hybrid", "blocks"])
@pytest.mark.parametrize(("type", "bits"), [("int2", 2), ("int4", 4), ("int8", 8)])
def test_narrow_weights_stay_narrow_and_make_zeros_of_zeros(type, bits, scheme):
    layer = dense(Draw(1, "", "float32"), type, scheme, 1, 32 * 17, 128)
    with traced_programs() as traced:
        y = tfl2jax.load(layer.file(), backends="CpuAcc")(0 * layer.inputs[0])
    ((_, constants),) = traced
    assert sum(x.nbytes for x in constants) < 32 * 17 * 128 * (bits + 1.5) / 8
    assert not np.any(y)


@pytest.mark.parametrize("scheme", ["static", "hybrid", "blocks"])
@pytest.mark.parametrize("type", ["int2", "int4", "int8"])
def test_weights_that_are_arguments_are_multiplied_as_they_lie(type, scheme):
    for seed in seeds((type, scheme), weight=0.5):
        d = Draw(seed, "", "float32")
        layer = dense(d, type, scheme, d.choice(1, 3), d.choice(64, 320, 576), d.choice(5, 33))
        model, portable = (tfl2jax.load(layer.file(), backends=x) for x in ("CpuAcc", "CpuRef"))
        with traced_programs() as traced:
            actual = jax.jit(tfl2jax.Model.__call__)(model, *layer.inputs)
        assert_agree(actual, [np.asarray(portable(*layer.inputs))])
        for program, constants in traced:
            assert_stays_in_bounds(program, constants, seed)
        assert traced or scheme == "blocks"


@pytest.mark.parametrize(
    ("type", "scheme"), [("int2", "blocks"), ("int4", "blocks"), ("int8", "hybrid")]
)
def test_weights_that_are_arguments_are_packed_for_many_rows(type, scheme):
    for seed in seeds(type):
        d = Draw(seed, "", "float32")
        layer = dense(d, type, scheme, d.choice(17, 40), d.choice(64, 192), d.choice(5, 16, 33))
        model, portable = (tfl2jax.load(layer.file(), backends=x) for x in ("CpuAcc", "CpuRef"))
        with traced_programs() as traced:
            actual = jax.jit(tfl2jax.Model.__call__)(model, *layer.inputs)
        assert_agree(actual, [np.asarray(portable(*layer.inputs))])
        for program, constants in traced:
            assert_stays_in_bounds(program, constants, seed)


def weight_only(d, type, rows, depth, outputs):
    """Inputs that are all positive show whether a zero point cancels out in the sums."""
    net, x = Net(), abs(d.tensor((rows, depth), "float32").value)
    if type == "float16":
        w = net.constant(d.random.normal(size=(outputs, depth)), type)
    else:
        zero_points = codes(d, type, outputs) * d.flag()
        q = d.random.uniform(0.01, 0.1, outputs), zero_points, 0
        w = net.constant(codes(d, type, (outputs, depth)), type, q=q)
    real = net.add("DEQUANTIZE", w, type="float32", shape=(outputs, depth))
    y = net.add("FULLY_CONNECTED", net.input(shape=x.shape), real, shape=(rows, outputs))
    file = file_of(net.returning(y))
    return SimpleNamespace(d=d, file=lambda: file, inputs=[x])


@pytest.mark.parametrize("type", ["int2", "int4", "int8", "uint8", "float16"])
def test_weight_only_layers(type, monkeypatch):
    monkeypatch.setattr(limits, "FOLDED_BYTES", 0)
    for seed in seeds(type, weight=3):
        d = Draw(seed, "", "float32")
        sizes = d.choice(1, 1, 3, 21), d.choice(21, 48, 64, 200), d.choice(2, 8, 33, 100)
        assert_equals_the_portable_rules(weight_only(d, type, *sizes), seed)


@pytest.mark.parametrize(("type", "bits"), [("int2", 2), ("int4", 4), ("int8", 8), ("float16", 16)])
def test_weight_only_layers_stay_narrow(type, bits, monkeypatch):
    layer = weight_only(Draw(1, "", "float32"), type, 1, 512, 128)
    folded = np.asarray(tfl2jax.load(layer.file())(*layer.inputs))
    monkeypatch.setattr(limits, "FOLDED_BYTES", 0)
    model = tfl2jax.load(layer.file(), backends="CpuAcc")
    with traced_programs() as traced:
        assert_agree(model(*layer.inputs), [folded])
        assert_agree(jax.jit(tfl2jax.Model.__call__)(model, *layer.inputs), [folded])
    (_, constants), _ = traced
    assert sum(x.nbytes for x in constants) < 512 * 128 * (bits + 1) / 8


def embedding(d, ids_shape, width, *, is_constant):
    """Looks rows up, and adds them up along one axis or multiplies them by weights."""
    net, rows = Net(), d.choice(1, 7, 300)
    values = [d.random.randint(0, rows, ids_shape).astype(np.int32)]
    ids, table = net.input("int32", ids_shape), d.tensor((rows, width), "float32").value
    values += [table] * (not is_constant)
    x = net.add("GATHER", net.constant(table) if is_constant else net.input(shape=table.shape), ids)
    if d.flag():
        x = net.add("SUM", x, net.constant([d.integer(0, len(ids_shape))], "int32"))
    else:
        x = net.add("FULLY_CONNECTED", x, net.constant(d.tensor((5, width), "float32").value))
    file = file_of(net.returning(x))
    return SimpleNamespace(d=d, file=lambda: file, inputs=values)


@pytest.mark.parametrize("is_constant", [True, False])
def test_rows_that_data_picks(is_constant):
    for seed in seeds(is_constant, weight=2):
        d = Draw(seed, "", "float32")
        shape, width = d.choice((1,), (40,), (2, 9)), d.choice(4, 16, 37)
        assert_equals_the_portable_rules(embedding(d, shape, width, is_constant=is_constant), seed)


def test_a_region_reports_an_index_out_of_range():
    layer = embedding(Draw(0, "", "float32"), (40,), 16, is_constant=True)
    model, (ids,) = tfl2jax.load(layer.file(), backends="CpuAcc"), layer.inputs
    with traced_programs() as traced:
        model(ids)
    assert len(traced) == 1
    for wrong in (-1, 300, 2**31 - 1):
        batch = np.stack([ids, ids, np.where(np.arange(40) == 33, np.int32(wrong), ids)])
        with pytest.raises(tfl2jax.InputError, match=r"sample 2, GATHER.*out of range"):
            model.predict(batch)


def test_a_composite_joins_the_region_around_it():
    main, body = Net(), Net()
    x = body.input("float32", [40])
    body.returning(body.add("MUL", x, body.constant([0.5, 2] * 20, "float32"), shape=[40]))
    x = main.add("ABS", main.input("float32", [40]), shape=[40])
    y = main.add("STABLEHLO_COMPOSITE", x, shape=[40], decomposition_subgraph_index=1)
    file = file_of(main.returning(main.add("ADD", x, y, shape=[40])), body)
    model, x = tfl2jax.load(file, backends="CpuAcc"), np.arange(-20, 20, dtype=np.float32)
    assert calls_in(model, x) == 1
    assert_equal(model(x), expected := abs(x) * np.float32([1.5, 3] * 20))
    with traced_programs() as traced:
        assert_equal(jax.jit(tfl2jax.Model.__call__)(model, x), expected)
    assert len(traced) == 1


@pytest.fixture
def attending():
    """Puts a key into a cache, and multiplies that by the key."""
    net, shape = Net(), (64, 48)
    operands = net.input(shape=shape), net.input(shape=(1, 48)), net.input("int32", [2])
    cache = net.add("DYNAMIC_UPDATE_SLICE", *operands, shape=shape)
    scores = net.add("BATCH_MATMUL", operands[1], cache, shape=(1, 64), adj_y=True)
    return tfl2jax.load(file_of(net.returning(cache, scores)), backends="CpuAcc")


def test_a_cache_is_updated_in_place_only_if_it_is_donated(attending):
    cache = jax.device_put(np.ones((64, 48), np.float32), attending.device) * 1
    key, position = np.full((1, 48), 2, np.float32), np.int32([5, 0])
    expected = np.ones((64, 48), np.float32)
    expected[5] = 2
    for run in (attending, jax.jit(attending)):
        assert_agree(run(cache, key, position), (expected, key @ expected.T))
        assert (cache == 1).all()
    address = cache.unsafe_buffer_pointer()
    donating = jax.jit(attending, donate_argnums=0).lower(cache, key, position).compile()
    results = donating(cache, key, position)
    assert results[0].unsafe_buffer_pointer() == address
    assert donating.memory_analysis().temp_size_in_bytes < expected.nbytes
    assert_agree(results, (expected, key @ expected.T))


def test_samples_that_share_a_cache_each_update_their_own(attending):
    cache, key = np.zeros((64, 48), np.float32), np.ones((1, 48), np.float32)
    positions = np.int32([[row, 0] for row in range(37)])
    _, scores = jax.jit(jax.vmap(attending, (None, None, 0)))(cache, key, positions)
    assert_equal(scores[:, 0], 48 * np.eye(37, 64, dtype=np.float32))


def attention(d):
    """Over several heads, with a mask that may be the same for all of them."""
    net, heads = Net(), (d.choice(1, 2), d.choice(1, 3, 4))
    queries, keys, depth = d.choice(12, 17, 32), d.choice(16, 21), d.choice(4, 9)
    mask = *d.choice(heads, (1, heads[1]), (1, 1)), d.choice(1, queries), keys
    shapes = (*heads, queries, depth), (*heads, keys, depth), (*heads, keys, depth), mask
    values = [d.tensor(shape, span=2).value for shape in shapes]
    is_given = [True, *(d.flag() for _ in shapes[1:])]
    q, k, v, mask = (
        net.input(shape=x.shape) if flag else net.constant(x)
        for x, flag in zip(values, is_given, strict=True)
    )
    scores = net.add("ADD", net.add("BATCH_MATMUL", q, k, adj_y=True), net.add("TANH", mask))
    weights = net.add("SOFTMAX", scores, beta=1.0)
    y = net.add("BATCH_MATMUL", weights, v)
    file = file_of(net.returning(y, *[weights] * d.flag()))
    return SimpleNamespace(d=d, file=lambda: file, inputs=list(compress(values, is_given)))


@pytest.mark.parametrize("cache", [2**9, 2**10, 2**12])
def test_attention_runs_band_by_band(cache, monkeypatch):
    monkeypatch.setattr(tiling, "CACHE_BYTES", cache)
    counts, chains = [], bands.chains

    def counted(steps):
        counts.extend(chain.bands for chain in chains(steps))
        return chains(steps)

    monkeypatch.setattr(bands, "chains", counted)
    for seed in seeds(cache, weight=2):
        assert_equals_the_portable_rules(attention(Draw(seed, "", "float32")), seed)
    assert max(counts) > 1
