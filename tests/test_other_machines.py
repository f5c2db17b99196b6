"""The command that checks a machine without LiteRT."""

import subprocess
import sys

import pytest
from checking import DIGITS, ROOT

pytestmark = pytest.mark.exhaustive

PLANTED = """
from tfl2jax.kernels import Kernels
dot = Kernels.dot
Kernels.dot = lambda self, x, w: dot(self, x, w) + 64
"""


def command(*arguments):
    words = [
        sys.executable,
        "-m",
        "benchmarks.portable",
        *arguments,
        DIGITS,
        "--ops=^CONV_2D-qint8",
    ]
    return subprocess.run(words, cwd=ROOT, text=True, capture_output=True, check=False)


@pytest.fixture(scope="module")
def answers(tmp_path_factory):
    pytest.importorskip("ai_edge_litert", reason="LiteRT is not installed")
    folder = tmp_path_factory.mktemp("answers")
    assert command("record", folder, "--seeds=1").returncode == 0
    return folder


def test_it_passes_and_then_fails_on_a_planted_fault(answers, tmp_path, monkeypatch):
    (tmp_path / "ai_edge_litert.py").write_text("raise ImportError")
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path}:{ROOT}")
    passed = command("check", answers, "--backend=CpuRef")
    assert passed.returncode == 0, passed.stderr
    assert "| Models | xnnpack | 1 of 1 |" in passed.stdout and "| digits_int8 | " in passed.stdout

    (tmp_path / "sitecustomize.py").write_text(PLANTED)
    failed = command("check", answers, "--backend=CpuRef", "--untimed")
    assert failed.returncode == 1
    assert "| Models | reference | 0 of 1 |" in failed.stdout and "is off by" in failed.stderr
