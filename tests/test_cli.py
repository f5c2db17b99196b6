"""The tfl2jax command."""

import json

import numpy as np
import pytest
from building import Net, file_of
from checking import CORPUS, DIGITS, assert_equal, needs_shared, output_of, start_python
from PIL import Image
from test_state import running_total

import tfl2jax
from tfl2jax import cli, ir
from tfl2jax.testing import samples


@pytest.fixture
def command(capsys, tmp_path, monkeypatch):
    """Runs in an empty folder, checks the exit status, and gives what was printed."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments, status=0):
        actual, printed = cli.main(list(map(str, arguments))), "".join(capsys.readouterr())
        assert actual == status, printed
        return printed

    return run


@pytest.fixture
def digits(command):
    model = tfl2jax.load(DIGITS)
    np.save("x.npy", x := samples.seeded(model.inputs, 5)[0][:, 0])
    return x, model.predict(x)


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
    (tmp_path / "labels.txt").write_text(
        "\r\n".join("zero one two three four five six seven eight nine".split()), "utf-8-sig"
    )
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
        (["run", DIGITS, "x.npy", "-o", "y.csv"], "must end in .npz"),
        (["run", DIGITS, "x.npy", "--options", "number-of-thread=1"], "Did you mean"),
    ],
)
def test_errors_have_no_traceback(arguments, message, command, digits):
    printed = command(*arguments, status=2)
    assert printed.startswith("error: ")
    assert message in printed
