"""The reader and the writer, held against each other and against the makers' bindings."""

import dataclasses
import re

import numpy as np
import pytest
from building import Net, dense_net, file_of, quantized_net
from checking import CORPUS, assert_equal, needs_shared
from hypothesis import given
from hypothesis import strategies as st

import tfl2jax
from tfl2jax import formats, ir
from tfl2jax.formats import flatbuffer
from tfl2jax.formats.dialects import CIRCLE, TFLITE

SCHEMA = TFLITE.schema


@pytest.fixture(scope="module")
def bindings():
    return pytest.importorskip("ai_edge_litert.schema_py_generated")


def test_circles_own_numbers_match_its_generated_bindings():
    theirs = pytest.importorskip("circle_schema.v0_10.circle")
    for name in (
        "BuiltinOperator",
        "TensorType",
        "FullyConnectedOptionsWeightsFormat",
        "BuiltinOptions",
    ):
        ours = {**CIRCLE.schema.enums, **CIRCLE.schema.unions}[name]
        members = members_of(getattr(getattr(theirs, name), name))
        assert {n: x for n, x in members.items() if x != "NONE"}.items() <= ours.items()
    for table in ("Tensor", "InstanceNormOptions", "RmsNormOptions", "RoPEOptions"):
        for field in CIRCLE.schema.tables[table]:
            getattr(getattr(theirs, table), f"{table}Add{camel(field.name)}")(
                stored := Recorder(), 0
            )
            assert stored.arguments[0] == field.slot


def members_of(enum):
    return {n: member for member, n in vars(enum).items() if not member.startswith("__")}


def camel(name):
    return "".join(word[:1].upper() + word[1:] for word in name.split("_"))


class Recorder:
    """Stands in for a flatbuffers builder, to see what a generated function would store."""

    def __getattr__(self, method):
        return lambda *arguments: vars(self).update(method=method, arguments=arguments)


def test_tables_match_the_generated_bindings(bindings):
    for table, fields in SCHEMA.tables.items():
        theirs = {name for name in dir(bindings) if re.fullmatch(f"{table}Add[A-Z].*", name)}
        for field in fields:
            is_union = field.type in SCHEMA.unions
            theirs -= {f"{table}Add{camel(field.name)}Type"} if is_union else set()
            theirs.remove(adder := f"{table}Add{camel(field.name)}")
            getattr(bindings, adder)(stored := Recorder(), 0)
            assert stored.arguments[0] == field.slot + is_union, adder
            if field.scalar is not None and not field.is_vector:
                assert stored.method == f"Prepend{field.scalar.name.capitalize()}Slot", adder
                assert stored.arguments[2] == field.default, adder
        assert not theirs


def test_enums_and_unions_match_the_generated_bindings(bindings):
    for name, members in {**SCHEMA.enums, **SCHEMA.unions}.items():
        theirs = members_of(getattr(bindings, name))
        theirs.pop(0 if name in SCHEMA.unions else None, None)
        assert {n: member for n, member in theirs.items() if n < 10**4} == members, name


def plain(value):
    if dataclasses.is_dataclass(value):
        value = vars(value)
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, tuple):
        return [plain(item) for item in value]
    return (value.dtype, value.shape, value.tobytes()) if isinstance(value, np.ndarray) else value


@given(st.sampled_from(sorted(ir.DTYPES)), st.lists(st.integers(1, 5), max_size=3), st.text())
def test_constants_of_every_type_survive_writing(type, shape, name):
    net = Net()
    values = np.random.default_rng(0).integers(-8, 8, shape).astype(ir.DTYPES[type])
    tensor = (
        formats.read(file_of(net.returning(net.constant(values, name=name)))).graphs[0].tensors[0]
    )
    assert tensor.name == name
    assert_equal(tensor.data, values)


@needs_shared
def test_every_corpus_file_survives_writing():
    paths = sorted(CORPUS.glob("*/*.tflite"))
    assert len(paths) > 200
    for path in paths:
        module = formats.read(path.read_bytes())
        assert plain(formats.read(formats.write(module))) == plain(module), path.name


def edited(file, edit):
    root = flatbuffer.decode(file, SCHEMA)
    edit(root)
    return flatbuffer.encode(root, SCHEMA)


WEIGHTS = np.arange(6, dtype=np.float32).reshape(2, 3)
DENSE = file_of(dense_net(WEIGHTS, [1, 2]))


def test_buffers_may_follow_the_flatbuffer():
    def move_out(root):
        root["buffers"][1] = {"offset": 4096, "size": WEIGHTS.nbytes}

    file = edited(DENSE, move_out).ljust(4096, b"\0") + (2 * WEIGHTS).tobytes()
    assert_equal(tfl2jax.load(file).params["w"], 2 * WEIGHTS)


@pytest.mark.parametrize("name", ["weights.bin", "../weights.bin"])
def test_external_weights_come_only_from_the_models_folder(name, tmp_path):
    def move_out(root):
        root["subgraphs"][0]["tensors"][1].update(buffer=0, external_buffer=7)
        root["external_buffer_groups"] = [{"name": name}]
        root["external_buffers"] = [{"id": 7, "group": 0, "offset": 3, "length": WEIGHTS.nbytes}]

    (folder := tmp_path / "model").mkdir()
    (folder / "m.tflite").write_bytes(edited(DENSE, move_out))
    (folder / name).write_bytes(b"abc" + (3 * WEIGHTS).tobytes())
    if name.startswith(".."):
        with pytest.raises(tfl2jax.FormatError, match="inside its own folder"):
            tfl2jax.load(folder / "m.tflite")
    else:
        assert_equal(tfl2jax.load(folder / "m.tflite").params["w"], 3 * WEIGHTS)


@pytest.mark.parametrize("unset", ["builtin_code", "deprecated_builtin_code"])
def test_either_opcode_field_will_do(unset):
    file = edited(DENSE, lambda root: root["operator_codes"][0].update({unset: 0}))
    assert tfl2jax.inspect(file).ops == {"FULLY_CONNECTED": 1}


def test_every_truncation_is_a_format_error():
    file = file_of(quantized_net())
    for size in range(0, len(file) - 8, 7):
        with pytest.raises(tfl2jax.FormatError):
            tfl2jax.load(file[:size])
