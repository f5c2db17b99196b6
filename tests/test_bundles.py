"""Files that hold several models: `.task` and `.litertlm`."""

import json
import pickle
import random
import tracemalloc
import zipfile

import numpy as np
import pytest
from building import dense_net, file_of, quantized_net
from bundling import litertlm_of, tokenizer_section, zipped
from mutating import with_damaged_bytes

import tfl2jax
from tfl2jax import cli, formats
from tfl2jax.formats import flatbuffer
from tfl2jax.formats.dialects import TFLITE

X = np.float32([[1, 2]])
TWICE, THRICE = (file_of(dense_net([[n, n]], [0])) for n in (2, 3))
TASK = zipped(
    {
        "detector.tflite": TWICE,
        "labels.txt": b"hand",
        "inner.task": zipped({"marks.tflite": THRICE}),
    }
)
LLM = litertlm_of(
    ("MODEL", "tf_lite_embedder", TWICE),
    tokenizer_section(b'{"model": {}}'),
    ("MODEL", "tf_lite_prefill_decode", THRICE),
    ("LLM_METADATA", None, b"settings"),
)
BUNDLES = {
    "task": (TASK, ("detector.tflite", "inner.task/marks.tflite"), {"labels.txt": b"hand"}),
    "deflated": (zipped({"a": TWICE, "b": THRICE}, zipfile.ZIP_DEFLATED), ("a", "b"), {}),
    "litertlm": (
        LLM,
        ("tf_lite_embedder", "tf_lite_prefill_decode"),
        {"tokenizer.json": b'{"model": {}}', "llm_metadata.pb": b"settings"},
    ),
}
each_bundle = pytest.mark.parametrize(("data", "members", "files"), BUNDLES.values(), ids=BUNDLES)


@each_bundle
def test_each_member_loads_by_the_name_that_inspect_lists(data, members, files):
    described = tfl2jax.inspect(data)
    assert (described.members, described.associated_files) == (members, files)
    for member, expected in zip(members, (6, 9), strict=True):
        model = tfl2jax.load(data, member=member)
        assert model(X).item() == pickle.loads(pickle.dumps(model))(X).item() == expected
        assert model.associated_files == files
        assert tfl2jax.inspect(data, member=member).ops == {"FULLY_CONNECTED": 1}
    with pytest.raises(tfl2jax.FormatError, match=f"Choose one, as in member='{members[0]}'"):
        tfl2jax.load(data)


@pytest.mark.parametrize(
    ("data", "member"),
    [(TASK, "marks"), (TASK, " Marks.TFLITE\n"), (LLM, "prefill_decode")],
    ids=["stem", "case", "type"],
)
def test_a_member_may_be_named_loosely(data, member):
    assert tfl2jax.load(data, member=member)(X).item() == 9


def test_a_wrong_member_says_what_there_is():
    with pytest.raises(tfl2jax.InputError, match=r"Did you mean 'detector\.tflite'"):
        tfl2jax.load(TASK, member="detecter.tflite")
    with pytest.raises(tfl2jax.FormatError, match="no bundle"):
        tfl2jax.load(TWICE, member="detector")


@each_bundle
@pytest.mark.parametrize("place", [0, 1])
def test_saving_changes_one_member_and_keeps_the_rest(data, members, files, place, tmp_path):
    model = tfl2jax.load(data, member=members[place])
    model.save(path := tmp_path / "same")
    assert path.read_bytes() == data
    model.replace(params={"w": np.float32([[5, 5]])}).save(path)
    results = [tfl2jax.load(path, member=name)(X).item() for name in members]
    assert results == [[15, 9], [6, 15]][place]
    assert tfl2jax.inspect(path).associated_files == files


def with_external_weights(file):
    """The model, and the bytes that it no longer holds."""
    root = flatbuffer.decode(file, TFLITE.schema)
    tensor = root["subgraphs"][0]["tensors"][1]
    weights = root["buffers"][tensor["buffer"]].pop("data").tobytes()
    tensor.update(buffer=0, external_buffer=9)
    root["external_buffer_groups"] = [{"name": "weights"}]
    root["external_buffers"] = [
        {"id": 9, "offset": 4, "length": len(weights), "packing": "unpacked"}
    ]
    return flatbuffer.encode(root, TFLITE.schema), b"skip" + weights


def test_weights_in_a_section_of_their_own_move_into_a_member_that_is_saved(tmp_path):
    file, weights = with_external_weights(file_of(dense_net(np.ones((4096, 2)), np.zeros(4096))))
    data = litertlm_of(("MODEL", "a", file), ("WEIGHTS", "a", weights), ("MODEL", "b", THRICE))
    model = pickle.loads(pickle.dumps(tfl2jax.load(data, member="a")))
    assert (model(X) == 3).all()
    model.replace(params={"b": np.ones(4096, np.float32)}).save(path := tmp_path / "grown")
    assert (tfl2jax.load(path, member="a")(X) == 4).all()
    assert tfl2jax.load(path, member="b")(X).item() == 9


def test_a_member_can_be_requantized():
    model = tfl2jax.load(zipped({"a": TWICE, "b": file_of(quantized_net())}), member="b")
    assert model.with_quantization({"scores": (0.5, 1)}).outputs[0].quantization == (0.5, 1)


@pytest.mark.parametrize("kind", ["task", "litertlm"])
def test_a_member_is_not_copied(kind):
    file = file_of(dense_net(np.ones((2048, 2048)), np.zeros(2048)))
    data = zipped({"a": file}) if kind == "task" else litertlm_of(("MODEL", "a", file))
    tracemalloc.start()
    tfl2jax.load(data)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < len(file) / 8


def test_a_damaged_header_gives_one_of_our_errors():
    choose, refused = random.Random(0), 0
    for _ in range(300):
        data = with_damaged_bytes(LLM[:400], choose) + LLM[400:]
        try:
            formats.read_file(data, member="embedder")
        except tfl2jax.Error:
            refused += 1
    assert 50 < refused < 300


def test_the_command_line_lists_and_runs_members(tmp_path, capsys):
    (path := tmp_path / "hands.task").write_bytes(TASK)
    np.save(tmp_path / "x.npy", X)
    assert cli.main(["inspect", str(path), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["members"] == list(BUNDLES["task"][1])
    assert cli.main(["run", str(path), str(tmp_path / "x.npy"), "--member", "marks"]) == 0
    assert "[[9.]]" in capsys.readouterr().out
