"""What `save` writes, and what it leaves alone."""

import io
import os
import pickle
import stat
import zipfile

import jax
import numpy as np
import pytest
from building import Net, dense_net, file_of, quantized_net
from checking import CORPUS, assert_equal, needs_shared
from generators import GENERATORS, Draw

import tfl2jax
from tfl2jax import formats, ir
from tfl2jax.formats import archives, flatbuffer
from tfl2jax.formats.dialects import TFLITE
from tfl2jax.testing import samples

DENSE = file_of(dense_net([[1, 2]], [3]))


@pytest.fixture
def saved(tmp_path):
    def save(model):
        model.save(tmp_path / "saved")
        return (tmp_path / "saved").read_bytes()

    return save


def scaled(file, factor, arithmetic="float"):
    model = tfl2jax.load(file, arithmetic=arithmetic)
    return jax.tree.map(lambda w: w * np.asarray(factor, w.dtype), model)


def bundle_of(file, labels):
    with zipfile.ZipFile(stream := io.BytesIO(), "w") as bundle:
        bundle.writestr(zipfile.ZipInfo("model.tflite"), file)
        bundle.writestr(zipfile.ZipInfo("labels.txt"), labels)
    return stream.getvalue()


def with_rare_fields():
    """Fields for which the IR has no place."""
    root = flatbuffer.decode(file_of(quantized_net()), TFLITE.schema)
    first = len(root["buffers"])
    root["buffers"] += [{"data": np.uint8([1])}, {"data": np.uint8([2])}]
    root["metadata"] = [{"name": "note", "buffer": first}, {"name": "note", "buffer": first + 1}]
    root["metadata_buffer"] = np.int32([first])
    graph = root["subgraphs"][0]
    graph["tensors"][0]["quantization"].update(min=np.float32([-1]), max=np.float32([1]))
    graph["operators"][0]["mutating_variable_inputs"] = np.zeros(3, bool)
    graph["operators"][1]["builtin_options"] = None
    return flatbuffer.encode(root, TFLITE.schema)


@pytest.mark.parametrize("arithmetic", ["reference", "xnnpack", "float", "fake_quant"])
def test_an_unedited_model_comes_back_byte_for_byte(arithmetic, saved):
    for file in (with_rare_fields(), bundle_of(with_rare_fields(), "cat")):
        assert saved(tfl2jax.load(file, arithmetic=arithmetic)) == file


@needs_shared
@pytest.mark.parametrize("name", ["mnist_lstm_int8", "mnist_lstm_f32", "mlperf_kws_hybrid"])
@pytest.mark.parametrize("arithmetic", ["reference", "float"])
def test_published_models_come_back_byte_for_byte(name, arithmetic, saved):
    file = (CORPUS / "models" / f"{name}.tflite").read_bytes()
    assert saved(tfl2jax.load(file, arithmetic=arithmetic)) == file


def test_an_edit_that_needs_room_keeps_the_other_fields(saved):
    per_channel = ir.Quantization(np.full(4, 0.5), np.zeros(4, np.int64), 0)
    file = saved(tfl2jax.load(with_rare_fields()).with_quantization({"conv/weights": per_channel}))
    assert tfl2jax.load(file).tensors["conv/weights"].quantization.scale.tolist() == [0.5] * 4
    root = flatbuffer.decode(file, TFLITE.schema)
    graph, notes = root["subgraphs"][0], [entry["buffer"] for entry in root["metadata"]]
    assert [root["buffers"][index]["data"].item() for index in notes] == [1, 2]
    assert root["metadata_buffer"].tolist() == notes[:1]
    assert graph["tensors"][0]["quantization"]["min"].tolist() == [-1]
    assert len(graph["operators"][0]["mutating_variable_inputs"]) == 3
    assert graph["operators"][1]["builtin_options"] is None


def test_an_edited_bundle_keeps_its_other_members(saved):
    file = saved(scaled(bundle_of(DENSE, "cat"), 2))
    with zipfile.ZipFile(io.BytesIO(file)) as bundle:
        assert bundle.read("labels.txt") == b"cat"
        assert bundle.read("model.tflite") == file_of(dense_net([[2, 4]], [6]))


def test_an_edit_that_needs_room_moves_what_follows_the_flatbuffer(saved, oracle):
    root = flatbuffer.decode(file_of(quantized_net()), TFLITE.schema)
    raw = root["buffers"][1]["data"].tobytes()
    root["buffers"][1] = {"offset": 4096, "size": len(raw)}
    file = flatbuffer.encode(root, TFLITE.schema).ljust(4096, b"\0") + raw
    model = tfl2jax.load(archives.with_appended(file, {"labels.txt": b"cat"}))
    scales = {"dense/weights": 0.01, "dense/bias": 0.0003}
    edited = model.with_quantization(
        {k: ir.Quantization(np.full(5, x), np.zeros(5, np.int64), 0) for k, x in scales.items()}
    )
    x, file = samples.seeded(model.inputs, 1)[0][0], saved(edited)
    assert tfl2jax.load(file).associated_files == {"labels.txt": b"cat"}
    assert_equal(oracle.run(file, [[x]])[0][0], edited(x))
    assert_equal(tfl2jax.load(file).params["conv/weights"], model.params["conv/weights"])


def test_external_weights_move_into_the_saved_file_and_the_pickle(saved, tmp_path):
    root = flatbuffer.decode(DENSE, TFLITE.schema)
    root["subgraphs"][0]["tensors"][1].update(buffer=0, external_buffer=7)
    root["external_buffer_groups"] = [{"name": "weights"}]
    root["external_buffers"] = [{"id": 7, "group": 0, "offset": 0, "length": 8}]
    (tmp_path / "model").write_bytes(flatbuffer.encode(root, TFLITE.schema))
    (tmp_path / "weights").write_bytes(np.float32([5, 6]).tobytes())
    model = tfl2jax.load(tmp_path / "model")
    (tmp_path / "weights").unlink()
    forced = model.with_quantization({})
    for twin in (tfl2jax.load(saved(model)), pickle.loads(pickle.dumps(model)), forced):
        assert twin.params["w"].tolist() == [[5, 6]]


def test_shuffled_weights_are_saved_shuffled(saved):
    def shuffled(factor):
        net = dense_net(factor * np.arange(96).reshape(32, 3), np.zeros(32))
        net.nodes[0].options["weights_format"] = "SHUFFLED16x1FLOAT32"
        return file_of(net, dialect="circle")

    assert saved(scaled(shuffled(1), 2)) == shuffled(2)


@pytest.mark.parametrize("factor", [1.005, 1.01, 3])
def test_symmetric_weights_stop_at_minus_127(factor, saved, oracle):
    net, x = Net(), -np.ones((1, 16), np.float32)
    w = net.constant(np.full((4, 16), -127), "int8", q=(0.01, 0), name="w")
    net.returning(net.add("FULLY_CONNECTED", net.input("float32", (1, 16)), w, None, shape=(1, 4)))
    file = saved(scaled(file_of(net), factor))
    assert (tfl2jax.load(file).params["w"] == -127).all()
    np.testing.assert_allclose(oracle.run(file, [[x]])[0][0], 16 * 1.27 * factor, rtol=1e-3)


@pytest.mark.parametrize("type", ["int8", "uint8"])
def test_weights_past_their_range_get_new_scales_and_biases(type, saved, oracle):
    model = tfl2jax.load(file_of(quantized_net(type=type)), arithmetic="fake_quant")
    tuned = model.replace(params={key: 2 * model.params[key] for key in list(model.params)[2:]})
    loaded = tfl2jax.load(file := saved(tuned))
    weights, bias = (loaded.tensors[f"dense/{key}"].quantization for key in ("weights", "bias"))
    assert weights.scale == pytest.approx(0.02, rel=0.02)
    assert bias.scale == pytest.approx(0.03 * weights.scale)
    assert_equal(loaded.params["conv/bias"], tfl2jax.load(saved(model)).params["conv/bias"])

    codes = samples.seeded(loaded.inputs, 1)[0][0]
    before, after = (spec.quantization for spec in (*loaded.inputs, *loaded.outputs))
    expected = tuned((np.float32(codes) - before.zero_point) * before.scale)
    actual = (np.float32(oracle.run(file, [[codes]])[0][0]) - after.zero_point) * after.scale
    np.testing.assert_allclose(actual, expected, atol=1.01 * after.scale)


CODED = [k for k in GENERATORS if k[1].startswith(("q", "hybrid")) and "CUSTOM" not in k[0]]
TIED_TO_AN_INPUT = {
    ("FULLY_CONNECTED", "qint8", "sparse_weights"),
    *(key for key in CODED if key[0] in ("MAXIMUM", "MINIMUM") and key[2] == "same_scale"),
}


@pytest.mark.exhaustive
@pytest.mark.parametrize("key", CODED, ids=lambda key: "-".join(map(str, key)))
def test_no_op_has_its_weights_clipped(key, saved):
    op, kind, _ = key
    file = GENERATORS[key](Draw(1, op, kind)).file(op)
    assert saved(tfl2jax.load(file, arithmetic="float")) == file
    tuned = scaled(file, 3)
    if key in TIED_TO_AN_INPUT:
        with pytest.raises(tfl2jax.InputError, match="cannot be widened"):
            saved(tuned)
        return
    tfl2jax.load(file := saved(tuned))
    loaded = tfl2jax.load(file, arithmetic="float")
    for name, value in tuned.params.items():
        quantization = loaded.tensors[name].quantization
        step = np.max(quantization.scale) if quantization else 0.1 * abs(value).max(initial=0)
        np.testing.assert_allclose(loaded.params[name], value, 1e-6, 0.51 * step, err_msg=name)


def test_a_bias_that_outgrows_its_type_widens_the_weights(saved):
    model = tfl2jax.load(file_of(quantized_net()), arithmetic="float")
    tuned = model.replace(params={"dense/bias": np.full(5, 1e7, np.float32)})
    bias = tfl2jax.load(saved(tuned), arithmetic="float").params["dense/bias"]
    np.testing.assert_allclose(bias, 1e7, rtol=1e-6)


@needs_shared
def test_the_biases_of_an_svdf_may_outgrow_their_type(saved):
    model = tfl2jax.load(CORPUS / "models/keyword_scrambled_svdf_int8.tflite", arithmetic="float")
    biases = {key: np.full_like(w, 1e5) for key, w in model.params.items() if w.ndim == 1}
    loaded = tfl2jax.load(saved(model.replace(params=biases)), arithmetic="float")
    for key, bias in biases.items():
        np.testing.assert_allclose(loaded.params[key], bias, rtol=1e-5)


def test_a_range_that_an_input_fixes_is_kept_only_by_a_model_that_clips_too(saved):
    net, q = Net(), (0.1, 0)
    operands = net.input("int8", (2,), q), net.constant([100, 1], "int8", q=q, name="w")
    file = file_of(net.returning(net.add("MAXIMUM", *operands, shape=(2,), q=q)))
    with pytest.raises(tfl2jax.InputError, match="'w' lies outside the range"):
        saved(scaled(file, 3))
    tuned = scaled(file, 3, "fake_quant")
    np.testing.assert_allclose(tuned([0, 0]), [12.7, 0.3], rtol=1e-6)
    assert tfl2jax.load(saved(tuned))(np.int8([0, 0])).tolist() == [127, 3]


def test_a_constant_that_shares_its_scale_is_saved_as_the_model_computes(saved, oracle):
    net, q = Net(), (0.1, 0)
    x = net.add("QUANTIZE", net.input("float32", (1,)), type="int8", shape=(1,), q=q)
    y = net.add("CONCATENATION", x, net.constant([100], "int8", q=q), shape=(2,), q=q)
    file = file_of(net.returning(net.add("DEQUANTIZE", y, type="float32", shape=(2,))))
    for arithmetic in ("float", "fake_quant"):
        tuned, x = scaled(file, 3, arithmetic), np.float32([5])
        np.testing.assert_allclose(oracle.run(saved(tuned), [[x]])[0][0], tuned(x), atol=0.15)


def two_signatures():
    """Both compute `x * w + b`. The file stores one `w`, and one `b`, which is zero."""
    nets, signatures = [Net(), Net()], []
    for index, (net, name) in enumerate(zip(nets, ("prefill", "decode"), strict=True)):
        x, w = net.input("float32", (2,)), net.constant([1.5, 2.5], "float32", name=f"{name}/w")
        b = net.constant([0, 0], "float32", name=f"{name}/b")
        net.returning(net.add("ADD", net.add("MUL", x, w, shape=(2,)), b, shape=(2,)))
        signatures.append(ir.Signature(name, index, {"x": x}, {"y": net.outputs[0]}))
    return file_of(*nets, signatures=tuple(signatures))


def answers(model):
    return [model.signature(name)(np.float32([1, 1])).tolist() for name in model.signatures]


def test_a_shared_weight_trains_as_one_and_zero_biases_stay_apart(saved):
    model = tfl2jax.load(two_signatures())
    assert list(model.params) == ["prefill/w", "prefill/b", "decode/b"]
    gradients = jax.grad(lambda model: model(np.float32([1, 1])).sum())(model)
    tuned = jax.tree.map(lambda w, g: w - g, model, gradients)
    for form in (tuned, tfl2jax.load(saved(tuned)), pickle.loads(pickle.dumps(tuned))):
        assert answers(form) == [[-0.5, 0.5], [0.5, 1.5]]
    extents = formats.read_file(saved(tuned)).extents
    assert extents[ir.TensorId(0, 1)] == extents[ir.TensorId(1, 1)]


def test_the_interpreter_reads_each_copy_of_a_shared_weight():
    interpreter = tfl2jax.Interpreter(model_content=two_signatures())
    interpreter.allocate_tensors()
    assert interpreter.get_tensor(1, subgraph_index=1).tolist() == [1.5, 2.5]


@pytest.mark.parametrize(("second", "leaves"), [([1, 2], 3), ([3, 4], 4)])
def test_a_checkpoint_with_a_key_for_each_copy_opens(second, leaves, saved):
    values = {"prefill/w": [1, 2], "prefill/b": [0, 0], "decode/w": second, "decode/b": [0, 0]}
    checkpoint = {key: np.float32(value) for key, value in values.items()}
    model = tfl2jax.load(two_signatures()).replace(params=checkpoint)
    for form in (model, tfl2jax.load(saved(model)), pickle.loads(pickle.dumps(model))):
        assert len(form.params) == leaves
        assert answers(form) == [[1, 2], second]


def test_a_read_only_file_is_not_replaced(tmp_path):
    (path := tmp_path / "model").write_bytes(b"keep")
    path.chmod(0o444)
    with pytest.raises(PermissionError, match="read-only"):
        tfl2jax.load(DENSE).save(path)
    assert path.read_bytes() == b"keep"


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_a_pipe_is_written_to(tmp_path):
    os.mkfifo(path := tmp_path / "pipe")
    with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        tfl2jax.load(DENSE).save(path)
        assert reader.read() == DENSE
    assert stat.S_ISFIFO(path.stat().st_mode)


@pytest.mark.parametrize("name", ["folder", "missing/model"])
def test_an_error_names_the_target(name, tmp_path):
    (tmp_path / "folder").mkdir()
    with pytest.raises(OSError, match=r"directory|folder") as raised:
        tfl2jax.load(DENSE).save(tmp_path / name)
    assert raised.value.filename == str(tmp_path / name)
