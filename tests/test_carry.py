"""`carry=`: state that a file passes through its inputs and outputs."""

import pickle

import jax
import numpy as np
import pytest
from building import Net, file_of
from checking import CORPUS, assert_agree, assert_equal, needs_shared

import tfl2jax
from tfl2jax import formats, ir
from tfl2jax.testing import compare
from tfl2jax.testing.parity import as_tuple

Q = 0.05, -7
PAIR = {"new": "old"}


def cell(type="int8", q=Q, new_q=Q, batch=1):
    """`new = old + dense(x)`, and `y = new + x`."""
    net, random = Net(), np.random.default_rng(0)
    old = net.input(type, (batch, 4), q=q, name="old")
    x = net.input(type, (batch, 4), q=q, name="x")
    weights = random.integers(-9, 10, (4, 4)) + 128 * (type == "uint8")
    w = net.constant(weights, type, q=q and (0.02, 128 * (type == "uint8")), name="w")
    dense = net.add("FULLY_CONNECTED", x, w, None, shape=(batch, 4), q=q, name="dense")
    new = net.add("ADD", old, dense, shape=(batch, 4), q=new_q, name="new")
    return net.returning(new, net.add("ADD", new, x, shape=(batch, 4), q=q, name="y"))


def float_cell(batch=1):
    return cell("float32", None, None, batch)


def codes(*shape, type="int8"):
    values = np.random.default_rng(1).integers(-30, 30, (*shape, 1, 4))
    return (values + 128 * (type == "uint8")).astype(type)


def by_hand(call, state, xs):
    """From a function that takes the state first, and gives it first."""
    ys = []
    for x in xs:
        state, y = call(state, x)
        ys.append(y)
    return np.stack(ys), np.asarray(state)


def scanned(model, xs):
    ys, state = model.scan(model.init_state(), xs)
    return ys, *state.values()


def stepped(step, state, xs):
    ys, state = by_hand(lambda state, x: step(state, x)[::-1], state, xs)
    return ys, *state.item().values()


def signature(name, index, net):
    """It names each tensor as its subgraph does, without a closing apostrophe."""
    sides = net.inputs, net.outputs
    named = ({net.tensors[i].name.removesuffix("'"): i for i in side} for side in sides)
    return ir.Signature(name, index, *named)


def signed(**nets):
    signatures = tuple(signature(name, i, net) for i, (name, net) in enumerate(nets.items()))
    return file_of(*nets.values(), signatures=signatures)


def writer(count, rows=16, width=4):
    """Puts `count` rows into a cache, at a place."""
    net = Net()
    cache = net.input("float32", (rows, width), name="cache")
    x, at = net.input("float32", (count, width), name="x"), net.input("int32", (2,), name="at")
    new = net.add("DYNAMIC_UPDATE_SLICE", cache, x, at, shape=(rows, width), name="cache'")
    return net.returning(new)


def decoder(**sizes):
    net = writer(1, **sizes)
    (cache,) = net.outputs
    shape = net.tensors[cache].shape[1:]
    return net.returning(cache, net.add("SUM", cache, net.constant([0], "int32"), shape=shape))


def negation(input, output, shape=(16, 4), type="float32"):
    net = Net()
    return net.returning(
        net.add("NEG", net.input(type, shape, name=input), shape=shape, name=output)
    )


def language_model():
    return signed(
        prefill=writer(3),
        decode=decoder(),
        fill=negation("x", "cache"),
        peek=negation("cache", "y"),
        other=negation("x", "y"),
    )


@pytest.mark.parametrize("arithmetic", ["reference", "optimized", "xnnpack"])
@pytest.mark.parametrize(("type", "zero"), [("int8", -7), ("uint8", 121)])
def test_every_way_gives_literts_integers(oracle, arithmetic, type, zero):
    file, xs = file_of(cell(type, (0.05, zero), (0.05, zero))), codes(5, type=type)
    expected = by_hand(
        lambda *inputs: oracle.run(file, [inputs], runtime=arithmetic)[0],
        np.full((1, 4), zero, type),
        xs,
    )
    model = tfl2jax.load(file, carry=PAIR, arithmetic=arithmetic)
    assert_equal(scanned(model, xs), expected)
    assert_equal(jax.jit(scanned)(model, xs), expected)
    for step in (model.step, jax.jit(model.step)):
        assert_equal(stepped(step, model.init_state(), xs), expected)


@pytest.mark.parametrize("arithmetic", ["micro", "float", "fake_quant"])
def test_the_other_arithmetics(arithmetic):
    plain, model = (
        tfl2jax.load(file_of(cell()), carry=carry, arithmetic=arithmetic) for carry in (None, PAIR)
    )
    is_real = arithmetic != "micro"
    xs = codes(5).astype(np.float32) / 20 if is_real else codes(5)
    start = np.full((1, 4), 0 if is_real else -7, xs.dtype)
    assert_agree(scanned(model, xs), by_hand(plain, start, xs), exact=not is_real)


def test_gradients_pass_through_the_state():
    model, xs = tfl2jax.load(file_of(float_cell()), carry=PAIR), codes(3, type="float32")
    gradient = jax.grad(lambda model: scanned(model, xs)[1].sum())(model)
    assert_equal(gradient.params["w"], np.tile(xs.sum(axis=0), (4, 1)))


def test_carried_tensors_leave_the_inputs_and_outputs():
    model = tfl2jax.load(file_of(cell()), carry=PAIR)
    assert [spec.key for spec in (*model.inputs, *model.outputs)] == ["x", "y"]
    assert model.stateful
    assert_equal(model.init_state()["carry/old"], np.full((1, 4), -7, np.int8))
    assert "carried:\n    'carry/old': int8[1, 4]" in repr(model)
    assert "carry/old" in model._repr_html_()
    for run in (model, model.predict):
        with pytest.raises(tfl2jax.InputError, match=r"model\.step"):
            run(codes())


def test_each_channel_starts_at_its_zero_point():
    net = Net()
    old = net.input("int8", (2, 3), q=([0.1, 0.2], [4, -5], 0), name="old")
    model = tfl2jax.load(file_of(net.returning(old)), carry={"old": "old"})
    assert model.init_state()["carry/old"].tolist() == [[4] * 3, [-5] * 3]


def test_under_float_io_the_state_stays_in_codes():
    file, xs = file_of(cell()), codes(5)
    ys, state = scanned(tfl2jax.load(file, carry=PAIR), xs)
    real = lambda x: (np.float32(x) + 7) * np.float32(0.05)  # noqa: E731
    assert_equal(
        scanned(tfl2jax.load(file, carry=PAIR, float_io=True), real(xs)), (real(ys), state)
    )


def test_many_streams():
    model, xs = tfl2jax.load(file_of(cell()), carry=PAIR), codes(3, 5)
    ys, states = jax.vmap(model.scan, (None, 0))(model.init_state(), xs[:, :4])
    last, states = jax.vmap(model.step)(states, xs[:, 4])
    for stream, x in enumerate(xs):
        whole = np.concatenate([ys[stream], last[stream][None]])
        assert_equal((whole, states["carry/old"][stream]), scanned(model, x))


def test_a_free_batch_takes_a_state_of_its_size():
    net = Net()
    old, x = (net.input("float32", (None, 2), name=name) for name in ("old", "x"))
    both = net.add("CONCATENATION", old, x, shape=(None, 4), axis=1)
    file = file_of(net.returning(both, net.add("ADD", old, x, shape=(None, 2), name="new")))
    model, x = tfl2jax.load(file, carry=PAIR), np.float32([[1, 2], [3, 4], [5, 6]])
    y, state = model.step({"carry/old": -x}, x)
    assert_equal((y, state["carry/old"]), (np.hstack([-x, x]), 0 * x))
    with pytest.raises(tfl2jax.InputError, match=r"'carry/old' has the shape \[1, 2\]"):
        model.step({"carry/old": x.T}, x)


def test_a_cache_that_grows():
    net = Net()
    old, x = net.input("float32", (None,), name="old"), net.input("float32", (1,))
    new = net.add("CONCATENATION", old, x, shape=(None,), name="new")
    model = tfl2jax.load(file_of(net.returning(new)), carry=PAIR)
    assert scanned(model, [[1], [2]])[1].tolist() == [0, 1, 2]
    assert model.scan({"carry/old": []}, [[1], [2]])[1]["carry/old"].tolist() == [1, 2]


@pytest.mark.parametrize("type", ["int32", "int64"])
def test_entries_may_trade_places(type):
    net = Net()
    a, b, x = (net.input(type, (1,), name=name) for name in "abx")
    total = net.add("ADD", net.add("ADD", a, b), x, name="total")
    model = tfl2jax.load(file_of(net.returning(b, total, total)), carry={"b": "a", "total": "b"})
    xs = np.int32([[1], [0], [0], [0], [0], [0]])
    for scan in (model.scan, jax.jit(model.scan)):
        assert scan(model.init_state(), xs)[0].ravel().tolist() == [1, 1, 2, 3, 5, 8]


def test_a_tensor_stays_an_output_under_its_other_name():
    net = float_cell()
    new = net.outputs[0]
    names = ir.Signature("cell", 0, {"h": 0, "x": 1}, {"h": new, "y": new})
    model = tfl2jax.load(file_of(net.returning(new), signatures=(names,)), carry=True)
    y, state = model.step(model.init_state(), x=codes(type="float32"))
    assert_equal(y, state["carry/h"])


def test_an_input_with_a_default_starts_at_zero_too():
    net = Net()
    net.inputs.append(old := net.constant([5, 6], "float32", name="old"))
    new = net.add("ADD", old, net.input("float32", (2,)), shape=(2,), name="new")
    model = tfl2jax.load(file_of(net.returning(new)), carry=PAIR)
    assert scanned(model, [[1, 2], [1, 2]])[1].tolist() == [2, 4]


def test_prefill_then_decode(oracle):
    file, x = language_model(), codes(4, type="float32")[:, 0]
    prefill = tfl2jax.load(file, carry=True)
    decode, at = prefill.signature("decode"), np.int32([[0, 0], [3, 0]])
    assert [len(prefill.inputs), len(prefill.outputs), len(decode.outputs)] == [2, 0, 1]
    nothing, state = prefill.step(decode.init_state(), x=x[:3], at=at[0])
    total, state = decode.step(state, x=x[3:], at=at[1])
    cache = np.zeros((16, 4), np.float32)
    ((cache,),) = oracle.run(file, [[cache, x[:3], at[0]]], signature="prefill")
    (expected,) = oracle.run(file, [[cache, x[3:], at[1]]], signature="decode")
    assert nothing == ()
    assert_equal((state["carry/cache"], total), tuple(expected))


@pytest.mark.parametrize("wrap", [lambda step: step, jax.jit])
def test_signatures_that_only_write_only_read_or_do_neither(wrap):
    model, x = tfl2jax.load(language_model(), carry=True), codes(16, type="float32")[:, 0]
    fill, peek, other = map(model.signature, ("fill", "peek", "other"))
    assert not other.stateful
    assert_equal(other(x), -x)
    state = other.init_state()
    for _ in range(2):
        _, state = wrap(fill.step)(state, x)
        _, state = wrap(other.step)(state, 2 * x)
        _, state = wrap(other.scan)(state, x[None])
        y, state = wrap(peek.step)(state)
        assert_equal((y, state["carry/cache"]), (x, -x))


def test_names_keys_and_indices_are_one_model():
    file = language_model()
    ways = True, {"cache": "cache"}, {"cache'#1:3": "cache#0:0"}, {3: 0}
    structures = {jax.tree.structure(tfl2jax.load(file, carry=carry)) for carry in ways}
    assert len(structures) == 1
    plain = {jax.tree.structure(tfl2jax.load(file, carry=carry)) for carry in (None, False, {})}
    assert len(plain) == 1
    assert plain != structures


def test_select():
    model, xs = tfl2jax.load(file_of(cell()), carry=PAIR), codes(3)
    ys, last = scanned(model, xs)
    (old, new, y), state = scanned(model.select(["old", "new", "y"]), xs)
    assert_equal((y, state, new[-1], old[1:]), (ys, last, last, new[:-1]))
    assert_equal(scanned(tfl2jax.load(file_of(cell()), carry=PAIR, outputs="y"), xs), (ys, last))
    assert not model.select("dense").stateful


def test_edits_keep_the_state_and_the_file_has_none(tmp_path):
    file, xs, path = file_of(cell()), codes(3), tmp_path / "cell.tflite"
    model = tfl2jax.load(file, carry=PAIR)
    model.save(path)
    assert path.read_bytes() == file
    edited = model.replace(params={"w": -model.params["w"]})
    edited = edited.with_quantization(dict.fromkeys(["old", "new"], (0.1, 3)))
    assert edited.init_state()["carry/old"].tolist() == [[3] * 4]
    edited.save(path)
    assert_equal(scanned(edited, xs), by_hand(tfl2jax.load(path), np.int8([[3] * 4]), xs))
    with pytest.raises(tfl2jax.InputError, match="quantization differs"):
        model.with_quantization({"old": (0.1, 3)})


def test_pickles():
    model = tfl2jax.load(language_model(), carry=True, signature="fill")
    restored, x = pickle.loads(pickle.dumps(model)), codes(16, type="float32")[:, 0]
    assert jax.tree.structure(restored) == jax.tree.structure(model)
    _, state = restored.step(model.init_state(), x)
    assert_equal(restored.signature("peek").step(state)[0], x)


def test_comparing():
    file, xs = file_of(cell()), codes(5)
    model, plain = tfl2jax.load(file, carry=PAIR), tfl2jax.load(file)
    ys, _ = by_hand(plain, np.full((1, 4), -7, np.int8), xs)
    assert compare(model, xs, expected=ys).ok
    assert not compare(model, xs, expected=ys[::-1]).ok
    for one, other in ((model, None), (model, "float"), (plain, model)):
        with pytest.raises(tfl2jax.UnsupportedError, match="without carry="):
            compare(one, against=other)


def with_output(op, *operands, **fields):
    net = Net()
    old = net.input("float32", (2, 2), name="old")
    operands = (net.constant(operand, "int32") for operand in operands)
    return file_of(net.returning(net.add(op, old, *operands, name="new", **fields)))


def with_variable():
    net = Net()
    old = net.input("float32", (2,), name="old", is_variable=True)
    return file_of(net.returning(net.add("NEG", old, shape=(2,), name="new")))


@pytest.mark.parametrize(
    ("file", "carry", "message"),
    [
        (file_of(cell()), {"neww": "old"}, "no output for carry= named 'neww'. Did you mean 'new'"),
        (file_of(cell()), {"new": "dense"}, "no input for carry= named 'dense'"),
        (file_of(cell()), {"new": None}, "no input for carry= named None"),
        (file_of(cell()), {"new": 9}, r"tensor 9, but the inputs are \[0, 1\]"),
        (file_of(cell()), {"old": "new"}, "write {'new': 'old'}"),
        (file_of(cell()), {"new": "old", "y": "old"}, "several outputs to the input 'old'"),
        (file_of(cell()), ["new", "old"], "True or a dict"),
        (file_of(cell()), True, "no signature name.*outputs are 'new', 'y'"),
        (file_of(cell(new_q=(0.05, 0))), PAIR, "'new' and 'old'.*quantization differs"),
        (with_output("CAST", type="int32", shape=(2, 2)), PAIR, "types differ: int32 and float32"),
        (with_output("TILE", [1, 2], shape=(2, 4)), PAIR, r"shapes differ: \[2, 4\] and \[2, 2\]"),
        (with_output("TILE", [1, 2]), PAIR, r"shapes differ: \[2, 4\] and \[2, 2\]"),
        (signed(a=writer(1), b=writer(1, rows=8)), True, "'cache#1:0'.*shapes differ"),
        (with_variable(), PAIR, "'old', which is a variable"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_a_mistake_is_named(file, carry, message):
    with pytest.raises(tfl2jax.InputError, match=message):
        tfl2jax.load(file, carry=carry)


def test_a_donated_state_is_updated_in_place():
    """On `CpuRef`, so that only XLA and the state's own plumbing could copy."""
    model = tfl2jax.load(signed(decode=writer(1, 4096, 64)), carry=True, backends="CpuRef")
    xs, places = np.ones((3, 1, 64), np.float32), np.int32([[0, 0], [1, 0], [2, 0]])
    for method, inputs in ((model.step, (xs[0], places[0])), (model.scan, (xs, places))):
        state = model.init_state()
        size, address = state["carry/cache"].nbytes, state["carry/cache"].unsafe_buffer_pointer()
        compiled = jax.jit(method, donate_argnums=0).lower(state, *inputs).compile()
        memory = compiled.memory_analysis()
        assert memory.alias_size_in_bytes == size
        assert memory.temp_size_in_bytes < size / 100
        assert compiled(state, *inputs)[1]["carry/cache"].unsafe_buffer_pointer() == address
    assert not model.init_state()["carry/cache"].any()


@needs_shared
@pytest.mark.parametrize(
    ("name", "entry", "carry"),
    [
        ("dtln_stage1_hybrid", None, {"Identity_1": "input_3"}),
        (
            "toy_transformer_kv_cache_two_signatures",
            "signature_2",
            {"output_1_0": "cache_0", "output_1_1": "cache_1"},
        ),
    ],
)
def test_public_models(oracle, name, entry, carry):
    file, random = (CORPUS / "models" / f"{name}.tflite").read_bytes(), np.random.default_rng(0)
    model = tfl2jax.load(file, signature=entry, carry=carry)
    plain, module = tfl2jax.load(file, signature=entry), formats.read(file)
    names = next((s for s in module.signatures if s.name == entry), None)
    inputs = names.inputs if names else {spec.key: spec.index for spec in plain.inputs}
    outputs = names.outputs if names else {spec.key: spec.index for spec in plain.outputs}
    state = model.init_state()
    values = {spec.index: np.zeros(spec.shape, spec.dtype) for spec in plain.inputs}
    for _ in range(3):
        xs = [(4 * random.random(spec.shape)).astype(spec.dtype) for spec in model.inputs]
        values.update(zip((spec.index for spec in model.inputs), xs, strict=True))
        (results,) = oracle.run(file, [list(values.values())], signature=entry)
        theirs = dict(zip((spec.index for spec in plain.outputs), results, strict=True))
        values.update({inputs[to]: theirs[outputs[source]] for source, to in carry.items()})
        ys, state = model.step(state, *xs)
        assert_agree(
            (*as_tuple(ys), *(state[f"carry/{to}"] for to in carry.values())),
            [theirs[index] for index in (model.outputs[0].index, *map(outputs.get, carry))],
        )
