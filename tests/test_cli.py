"""The tfl2jax command."""

import io
import json
import os
import sys
import zipfile

import jax
import numpy as np
import pytest
from building import Net, file_of
from checking import (
    CORPUS,
    DIGITS,
    assert_agree,
    assert_equal,
    needs_shared,
    output_of,
    start_python,
)
from PIL import Image
from test_state import running_total

import tfl2jax
from tfl2jax import cli, ir
from tfl2jax.cli import arrays
from tfl2jax.media import pictures
from tfl2jax.testing import samples

RAMP = 4 * np.arange(64, dtype=np.uint8).reshape(8, 8)
NUMBERS = "zero one two three four five six seven eight nine".split()


@pytest.fixture(scope="module")
def scored_digits():
    model = tfl2jax.load(DIGITS)
    x = samples.seeded(model.inputs, 5)[0][:, 0]
    return x, model.predict(x, progress=False)


@pytest.fixture
def digits(command, scored_digits):
    np.save("x.npy", scored_digits[0])
    return scored_digits


@pytest.fixture
def two_by_two(tmp_path):
    net = Net()
    a, b = (net.input("float32", (2,), name=name) for name in "ab")
    total, gap = net.add("ADD", a, b, name="../total"), net.add("SUB", a, b)
    names = ir.Signature("serve", 0, {}, {"gap": gap})
    (tmp_path / "two.tflite").write_bytes(file_of(net.returning(total, gap), signatures=(names,)))
    return "two.tflite"


def test_inspect_lists_unsupported_ops(command, tmp_path):
    net = Net()
    (tmp_path / "m").write_bytes(
        file_of(net.returning(net.add("SKIP_GRAM", net.input("int8", (None, 3), (0.5, 1)))))
    )
    assert "unsupported:\n  SKIP_GRAM" in command("inspect", "m")
    described = json.loads(command("inspect", "m", "--json"))
    assert list(described["unsupported"]) == ["SKIP_GRAM"]
    assert described["inputs"][0]["shape"] == [None, 3]
    assert described["inputs"][0]["quantization"] == {"scale": 0.5, "zero_point": 1}


def test_run_on_arrays(command, digits, two_by_two):
    command(
        "run",
        DIGITS,
        "x.npy",
        "-o",
        "y.npy",
        "--backends",
        "GpuAcc, cpuacc",
        "--options",
        "number-of-threads=1",
    )
    assert_equal(np.load("y.npy"), digits[1])
    np.savez("in.npz", b=np.float32([1, 2]), a=np.float32([5, 5]))
    command("run", two_by_two, "in.npz", "-o", "out.npz")
    with np.load("out.npz") as out:
        assert {key: x.tolist() for key, x in out.items()} == {"___total": [6, 7], "gap": [4, 3]}


def test_run_on_images(command, tmp_path):
    pixels = np.zeros((8, 8), np.uint8)
    pixels[:, 3:5] = 255
    Image.fromarray(pixels).resize((32, 32), Image.Resampling.NEAREST).convert("RGBA").save(
        "one.png"
    )
    (tmp_path / "labels.txt").write_text("\r\n".join(NUMBERS), "utf-8-sig")
    printed = command("run", DIGITS, "one.png", "--labels", "labels.txt", "--top", 1)
    assert printed.split()[-2:] == ["1", "one"]


@needs_shared
@pytest.mark.parametrize("name", ["mobilenet_v1_0.25_128_uint8", "mobilenet_v1_0.25_128_f32"])
def test_run_shows_the_files_own_labels(name, command):
    photo, labels = (
        CORPUS / "inputs" / "cat_224.bmp",
        ["--labels", CORPUS / "inputs" / "labels_imagenet.txt"],
    )
    printed = command(
        "run",
        CORPUS / "models" / f"{name}.tflite",
        photo,
        *labels * ("f32" in name),
        "--mean",
        127.5,
        "--std",
        127.5,
    )
    assert " cat" in printed


def test_a_streaming_model_takes_steps(command, tmp_path):
    (tmp_path / "m").write_bytes(running_total())
    np.save("x.npy", np.float32([[1], [2]]))
    command("run", "m", "x.npy", "-o", "y.npy")
    assert np.load("y.npy").tolist() == [[101], [103]]
    assert "scan:" in command("bench", "m", "--seconds", 0.01)


def test_check(command, digits, oracle):
    assert "All 4 samples agree" in command("check", DIGITS)
    np.save("y.npy", digits[1] ^ 1)
    assert "5 of 5 samples differ" in command(
        "check", DIGITS, "x.npy", "--expected", "y.npy", status=1
    )


def test_bench(command):
    assert "samples/s" in command("bench", DIGITS, "--seconds", 0.01)


def test_an_export_needs_only_jax(command, digits, two_by_two, tmp_path):
    command("export", DIGITS, "-o", "digits.jax")
    command("export", two_by_two, "-o", "two.jax")
    command("export", DIGITS, "-o", "digits.mlir")
    assert "tensor<?x8x8x1xi8>" in (tmp_path / "digits.mlir").read_text()
    code = """
        import os, sys, jax, numpy as np
        sys.modules["tfl2jax"] = None
        os.chdir(sys.argv[1])
        load = lambda name: jax.export.deserialize(bytearray(open(name, "rb").read())).call
        np.save("y.npy", load("digits.jax")(np.load("x.npy")))
        assert type(load("two.jax")(*np.ones((2, 3, 2), np.float32))) is tuple
    """
    output_of(start_python(code, tmp_path))
    assert_equal(np.load("y.npy"), digits[1])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "missing.tflite"], "No such file"),
        (["run", "x.npy"], "not a TFLite or Circle model"),
        (["run", DIGITS], "takes 1 input but got 0"),
        (["run", DIGITS, DIGITS], "Cannot read"),
        (["run", DIGITS, "x.npy", "-o", "x.npy"], "also an input"),
        (["run", DIGITS, "x.npy", "-o", "y.txt"], "must end in .npz"),
        (["run", DIGITS, "x.npy", "--options", "number-of-thread=1"], "Did you mean"),
        (["run", DIGITS, "x.npy", "-o", "nowhere/y.npy"], "no folder 'nowhere'"),
        (["run", DIGITS, "x.npy", "--std", 2], "scale only images"),
        (["bench", DIGITS, "--mean", 0], "scale only images"),
        (["run", DIGITS, "x.png", "--std", 0], "a positive std"),
        (["run", DIGITS, "x.png", "--mean", "nan"], "a finite mean"),
        (["run", DIGITS, "x.png", "x.npy"], "either arrays or pictures"),
        (["run", DIGITS, "x.png", "cut.png"], "Cannot read 'cut.png'"),
        (["run", DIGITS, "short.bin"], "has 9 values, but each sample"),
        (["run", DIGITS, "cut.npy"], "Cannot read 'cut.npy'"),
        (["run", DIGITS, "text.npz"], "holds 'notes.txt'"),
        (["run", DIGITS, "x.npy", "--labels", "raw.bin"], "Save it as UTF-8"),
        (["check", DIGITS, "x.npy", "--expected", "raw.bin"], "has 64 values, but 5 samples"),
        (["bench", DIGITS, "none.npy"], "no samples"),
    ],
)
def test_errors_have_no_traceback(arguments, message, command, digits, tmp_path):
    Image.fromarray(RAMP).save("x.png")
    for name in ("png", "npy"):
        (tmp_path / f"cut.{name}").write_bytes((tmp_path / f"x.{name}").read_bytes()[:50])
    RAMP.tofile("raw.bin")
    RAMP[:3, :3].tofile("short.bin")
    np.save("none.npy", digits[0][:0])
    with zipfile.ZipFile("text.npz", "w") as archive:
        archive.writestr("notes.txt", "hello")
    printed = command(*arguments, status=2)
    assert printed.startswith("error: ")
    assert message in printed


@pytest.mark.parametrize("flag", ["--seconds=nan", "--seconds=inf", "--seconds=-1", "--top=-1"])
def test_a_number_out_of_range_is_a_usage_error(flag, capsys):
    with pytest.raises(SystemExit, match="2"):
        cli.main(["run" if "top" in flag else "bench", str(DIGITS), flag])
    assert "is not from 0" in capsys.readouterr().err


def copier(shape, type="uint8"):
    """Writes a model that returns its input."""
    net = Net()
    copy = net.add("CONCATENATION", net.input(type, shape), shape=shape)
    with open("copy.tflite", "wb") as file:
        file.write(file_of(net.returning(copy)))
    return "copy.tflite"


def test_no_samples_give_an_empty_result(command, digits):
    np.save("none.npy", digits[0][:0])
    command("run", DIGITS, "none.npy", "-o", "y.npy")
    assert np.load("y.npy").shape == (0, 10)


def test_a_type_that_numpy_lacks_is_saved_wider(command, tmp_path):
    net = Net()
    half = net.add("CAST", net.input("float32", ()), type="bfloat16")
    (tmp_path / "m").write_bytes(file_of(net.returning(half)))
    np.save("x.npy", np.float32(1.5))
    command("run", "m", "x.npy", "-o", "y.npy")
    assert_equal(np.load("y.npy"), np.float32(1.5))


@pytest.mark.filterwarnings("default:Taking")
def test_an_archive_s_names_are_not_dropped_silently(command, two_by_two):
    np.savez("in.npz", left=np.float32([1, 2]), right=np.float32([5, 5]))
    assert "Taking 'left', 'right' in that order" in command("run", two_by_two, "in.npz")
    np.savez("in.npz", a=np.float32([1, 2]), b=np.float32([5, 5]))
    assert "second time" in command("run", two_by_two, "in.npz", "in.npz", status=2)


def test_what_the_terminal_cannot_show_is_spelled_out(digits, tmp_path, monkeypatch):
    (tmp_path / "labels.txt").write_text("猫\n" * 10, "utf-8")
    monkeypatch.setattr(sys, "stdout", terminal := io.TextIOWrapper(io.BytesIO(), "ascii"))
    assert cli.main(["run", str(DIGITS), "x.npy", "--labels", "labels.txt"]) == 0
    assert rb"\u732b" in terminal.buffer.getvalue()


def test_a_closed_pipe_ends_the_command_quietly(capsys, monkeypatch):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as pipe:  # Closing it raises if anything is left to flush.
        monkeypatch.setattr(sys, "stdout", pipe)
        assert cli.main(["inspect", str(DIGITS)]) == 141
    assert not capsys.readouterr().err


def test_only_a_few_pictures_are_in_memory_at_a_time(command, monkeypatch):
    read, extend, held = pictures.PictureReader.read, arrays.Spool.extend, [0]

    def counted_read(reader, path):
        held.append(held[-1] + 1)
        return read(reader, path)

    def counted_extend(spool, part):
        held.append(held[-1] - len(part))
        extend(spool, part)

    monkeypatch.setattr(pictures.PictureReader, "read", counted_read)
    monkeypatch.setattr(arrays.Spool, "extend", counted_extend)
    for level in range(4):
        Image.new("RGB", (4, 4), (level, 0, 0)).save(f"{level}.png")
    model, names = copier((1, 256, 256, 3), "float32"), [f"{i % 4}.png" for i in range(160)]
    command("run", model, *names, "--mean=0", "-oy.npz", "--options=number-of-threads=1")
    with np.load("y.npz") as archive:
        (copies,) = archive.values()
    assert copies[:, -1, -1, 0].tolist() == [0, 1, 2, 3] * 40
    assert max(held) <= len(names) / 2


def test_a_picture_keeps_its_own_size_where_the_input_s_is_free(command, tmp_path):
    net = Net()
    sizes = net.add("SHAPE", net.input("uint8", (1, None, None, 1)), type="int32", shape=(4,))
    (tmp_path / "m").write_bytes(file_of(net.returning(sizes)))
    Image.new("L", (3, 2)).save("a.png")
    Image.new("L", (5, 7)).save("b.png")
    command("run", "m", "a.png", "b.png", "a.png", "-o", "y.npy")
    assert np.load("y.npy")[:, 1:3].tolist() == [[2, 3], [7, 5], [2, 3]]
    ragged = command("run", copier((1, None, None, 1)), "a.png", "b.png", status=2)
    assert "sample 1 has the shape [7, 5, 1]" in ragged


@needs_shared
def test_a_dilated_convolution_of_free_size_is_exported(command, tmp_path):
    command("export", path := CORPUS / "ops" / "support_dilated_conv.tflite", "-o", "dilated.jax")
    exported = jax.export.deserialize(bytearray((tmp_path / "dilated.jax").read_bytes()))
    for shape in ((2, 13, 18, 3), (1, 1, 7, 3)):
        x = np.random.default_rng(0).random(shape, np.float32)
        assert_agree(exported.call(x), [tfl2jax.load(path).predict(x)])
