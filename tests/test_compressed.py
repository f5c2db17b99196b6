"""TFLite Micro's compressed tensors."""

import numpy as np
import pytest
from building import Net, file_of
from checking import assert_equal

import tfl2jax
from tfl2jax import formats
from tfl2jax.formats import compression, flatbuffer
from tfl2jax.formats.dialects import TFLITE

SHAPE = 4, 10


def bits_of(text):
    return np.packbits(np.array(list(text + "0" * (-len(text) % 32)), np.uint8))


def header(kind, settings=0, table_size=0):
    return bytes([kind, 1, 0, 0, 1, settings, table_size]).ljust(16, b"\0")


def by_look_up(random, type, axis):
    bits, channels = int(random.integers(1, 8)), 1 if axis is None else SHAPE[axis]
    size = int(random.integers(1, 2**bits + 1))
    indices, tables = random.integers(0, size, SHAPE), random.integers(-99, 99, (channels, size))
    codes = bits_of("".join(f"{n:0{bits}b}" for n in indices.flat))
    return codes, header(0, bits, size) + tables.astype(type).tobytes()


def by_huffman(random, type, axis):
    """The words are 0, 10, 110 and 111. The last two need a second table."""
    width = 16 if type == "int8" and random.integers(2) else 32
    a, b, c, d = (random.integers(-99, 99, 4) % 2 ** (8 * np.dtype(type).itemsize)).tolist()
    entries = [(1, 1, a), (1, 1, a), (1, 2, b), (0, 0, 1), (1, 1, c), (1, 1, d)]
    table = [(flag << 4 | count) << width - 5 | value for flag, count, value in entries]
    codes = bits_of("".join(random.choice(["0", "10", "110", "111"], 44)))
    return codes, header(1, 1 << 4 | (width == 32)) + np.array(table, f"u{width // 8}").tobytes()


def by_pruning(random, type, axis):
    is_stored = random.integers(0, 2, SHAPE)
    values = random.integers(-99, 99, is_stored.sum()).astype(type)
    return bits_of("".join(map(str, is_stored.flat))), header(2) + values.tobytes()


def quantization(type, axis):
    zero_points = np.arange(1 if axis is None else SHAPE[axis]) + 3
    return None if type == "float32" else (zero_points / 10, zero_points * (type == "int8"), axis)


def decoding(net, codes, extra, type, q):
    operands = (net.constant(np.frombuffer(raw, np.uint8)) for raw in (codes, extra))
    return net.add(compression.DECODE, *operands, type=type, shape=SHAPE, q=q, name="w")


@pytest.mark.parametrize("axis", [None, 0, 1])
@pytest.mark.parametrize(
    ("encoded", "type"),
    [(way, type) for way in (by_look_up, by_pruning) for type in ("int8", "int16", "float32")]
    + [(by_huffman, "int8"), (by_huffman, "int16")],
)
def test_a_decode_op_equals_micro(encoded, type, axis, oracle):
    pytest.importorskip("tflite_micro")
    random, axis = np.random.default_rng(0), None if type == "float32" else axis
    for _ in range(4):
        net = Net()
        w = decoding(net, *encoded(random, type, axis), type, quantization(type, axis))
        file = file_of(net.returning(w))
        assert_equal(tfl2jax.load(file)(), oracle.run(file, [[]], runtime="micro")[0][0])


def layer(net, w):
    x = net.input("int8", (1, SHAPE[1]), q=(0.1, 0))
    return file_of(net.returning(net.add("FULLY_CONNECTED", x, w, shape=(1, SHAPE[0]), q=(0.3, 0))))


def with_a_decode_op(codes, extra):
    return layer(net := Net(), decoding(net, codes, extra, "int8", (0.01, 0)))


def with_metadata(codes, extra):
    file = layer(
        net := Net(), net.tensor("int8", SHAPE, q=(0.01, 0), name="w", data=codes.view(np.int8))
    )
    root = flatbuffer.decode(file, TFLITE.schema)
    described = {"tensor": 0, "values": len(root["buffers"]), "index_bits": extra[5]}
    entry = flatbuffer.encode({"subgraphs": [{"tensors": [described]}]}, compression._SCHEMA)
    root["buffers"] += [{"data": np.frombuffer(raw, np.uint8)} for raw in (extra[16:], entry)]
    root["metadata"] = [{"name": compression.ENTRY, "buffer": len(root["buffers"]) - 1}]
    return flatbuffer.encode(root, TFLITE.schema)


@pytest.mark.parametrize("compressed", [with_a_decode_op, with_metadata])
def test_compressed_weights_are_params_and_an_edit_saves_them_plain(compressed, oracle, tmp_path):
    parts, x = by_look_up(np.random.default_rng(1), "int8", None), np.int8([range(10)])
    model = tfl2jax.load(file := compressed(*parts))
    assert_equal(model.params["w"], tfl2jax.load(with_a_decode_op(*parts)).params["w"])
    model.save(path := tmp_path / "model.tflite")
    assert path.read_bytes() == file
    edited = model.replace(params={"w": np.arange(40, dtype=np.int8).reshape(SHAPE)})
    edited.save(path)
    assert not formats.read_file(path.read_bytes()).compressed
    assert_equal(edited(x), oracle.run(path.read_bytes(), [[x]])[0][0])


@pytest.mark.parametrize("encoded", [by_look_up, by_huffman, by_pruning])
def test_too_few_codes_are_refused(encoded):
    codes, extra = encoded(np.random.default_rng(0), "int8", None)
    with pytest.raises(tfl2jax.FormatError, match="compressed values of tensor 'w'"):
        tfl2jax.load(with_a_decode_op(codes[:2], extra))


def test_an_application_s_own_kind_is_refused_by_name():
    with pytest.raises(tfl2jax.UnsupportedError, match="TFLM_DECODE"):
        tfl2jax.load(with_a_decode_op(bytes(8), header(200)))
