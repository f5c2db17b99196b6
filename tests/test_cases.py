"""Published test cases, with the values and tolerances that their authors give."""

import io
import json
import zipfile

import numpy as np
import pytest
from checking import SHARED, needs_shared

import tfl2jax
from tfl2jax.ops import RULES
from tfl2jax.testing.parity import as_tuple

pytestmark = [needs_shared, pytest.mark.exhaustive]


def cases(archive):
    if not SHARED.is_dir():
        return [pytest.param(archive, None, None, id=archive)]
    with zipfile.ZipFile(SHARED / "cases" / f"{archive}.zip") as opened:
        manifest = json.loads(opened.read("manifest.json"))
    return [
        pytest.param(archive, name, entry, id=f"{archive}-{name}")
        for name, entry in manifest.items()
        if is_in_scope(entry)
    ]


def is_in_scope(entry):
    ops = set(entry.get("ops", ()))
    partial = {"CAST", "EQUAL", "NOT_EQUAL", "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL"}
    return ops <= RULES.keys() - partial and "16" not in entry.get("dtype", "")


@pytest.fixture(scope="module")
def archives():
    opened = {path.stem: zipfile.ZipFile(path) for path in (SHARED / "cases").glob("*.zip")}
    yield opened
    for archive in opened.values():
        archive.close()


@pytest.mark.parametrize(("archive", "name", "entry"), [*cases("armnn"), *cases("nnapi")])
def test_case(archive, name, entry, archives):
    model = tfl2jax.load(archives[archive].read(entry["file"]))
    arrays = dict(np.load(io.BytesIO(archives[archive].read(f"{name}.npz"))))
    inputs = [arrays[f"input_{i}"] for i in range(sum(k.startswith("input") for k in arrays))]
    outputs = as_tuple(model.step(model.init_state(), *inputs)[0])
    assert len(outputs) == len(arrays) - len(inputs)
    for place, actual in enumerate(outputs):
        expected = arrays[f"output_{place}"]
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
        if expected.dtype.kind == "f":
            np.testing.assert_allclose(actual, expected, rtol=entry["rtol"], atol=entry["atol"])
        else:
            np.testing.assert_allclose(actual.astype(int), expected, rtol=0, atol=entry["steps"])
