"""What users have stored keeps opening, and what they store now names no internal class."""

import copy
import io
import pickle
import pkgutil

import jax
import numpy as np
import optax
import pytest
from building import dense_net, file_of, quantized_net
from checking import DIGITS, SHARED, assert_agree, assert_equal, needs_shared

import tfl2jax
from tfl2jax import pickles
from tfl2jax.formats import released

STORED = SHARED / "stored"


def arrays(name):
    with np.load(STORED / name) as archive:
        return dict(archive)


def assert_same_params(model, expected):
    assert list(model.params) == list(expected)
    assert_equal(tuple(map(np.asarray, model.params.values())), tuple(expected.values()))


def names_in(data):
    names = set()

    class Watching(pickle.Unpickler):
        def find_class(self, module, name):
            names.add(f"{module}.{name}")
            return super().find_class(module, name)

    Watching(io.BytesIO(data)).load()
    return {name for name in names if not name.startswith("numpy")}


@needs_shared
@pytest.mark.parametrize("name", ["integer", "trained"])
def test_pickles_of_the_first_release_run_save_and_pickle_again(name, tmp_path):
    data, answers = (STORED / f"{name}.pickle").read_bytes(), arrays("answers.npz")
    model = pickle.loads(data)
    assert {n for n in names_in(data) if n.startswith("tfl2jax")} <= released.NAMES.keys()
    assert_agree(model.predict(answers["x"]), [answers[name]], exact=name == "integer")
    assert "serving_default_image" in repr(model)
    assert_same_params(pickle.loads(pickle.dumps(model)), model.params)
    model.save(tmp_path / "m")
    saved, original = tfl2jax.load(tmp_path / "m"), tfl2jax.load(DIGITS)
    assert (saved.signatures, saved.metadata) == (original.signatures, original.metadata)
    if name == "integer":
        assert_same_params(saved, original.params)
    else:
        for key, value in tfl2jax.load(tmp_path / "m", arithmetic="float").params.items():
            step = np.max(saved.tensors[key].quantization.scale)
            np.testing.assert_allclose(value, model.params[key], rtol=0, atol=0.51 * step)


@needs_shared
def test_a_pickle_of_the_first_release_maps_with_a_fresh_load():
    old = pickle.loads((STORED / "trained.pickle").read_bytes())
    fresh = tfl2jax.load(DIGITS, arithmetic="float", backends="cpu")
    assert_same_params(jax.tree.map(lambda _, leaf: leaf, fresh, old), old.params)


@needs_shared
def test_leaves_of_the_first_release_fit_by_key():
    leaves, answers = arrays("trained_leaves.npz"), arrays("answers.npz")
    model = tfl2jax.load(DIGITS, arithmetic="float").replace(params=leaves)
    assert_same_params(model, leaves)
    assert_agree(model.predict(answers["x"]), [answers["trained"]])


def test_the_names_in_pickles_of_the_first_release_exist():
    assert all(callable(pkgutil.resolve_name(name)) for name in released.NAMES)


@pytest.mark.parametrize("dialect", ["tflite", "circle"])
@pytest.mark.parametrize(
    "arguments",
    [
        {"float_io": True, "strict_shapes": False, "outputs": "features"},
        {"arithmetic": "float", "backends": "CpuRef"},
        {"arithmetic": "fake_quant", "options": {"number-of-threads": 1}},
    ],
)
def test_a_pickle_keeps_arguments_and_edits_and_names_no_class(arguments, dialect):
    model = tfl2jax.load(file_of(quantized_net(), dialect=dialect), **arguments)
    model = model.with_quantization({"scores": (0.5, 1)})
    model = model.replace(params={"conv/bias": 2 * model.params["conv/bias"]})
    data = pickle.dumps(model)
    assert names_in(data) == {
        f"tfl2jax.pickles.restore_{part}" for part in ("file", "entry_point", "model")
    }
    for twin in (pickle.loads(data), copy.copy(model), copy.deepcopy(model)):
        assert jax.tree.structure(twin) == jax.tree.structure(model)
        assert_same_params(twin, model.params)


def test_the_first_stable_form_keeps_its_meaning():
    record = {
        "name": "'m.tflite'",
        "data": file_of(dense_net([[1, 2]], [3])),
        "external_buffers": {},
        "arithmetic": "reference",
        "custom_ops": {},
        "copies": {},
    }
    arguments = {
        "signature": None,
        "outputs": None,
        "float_io": False,
        "strict_shapes": True,
        "backends": ["CpuAcc"],
        "options": {},
    }
    entry_point = pickles.restore_entry_point(pickles.restore_file(1, record), arguments)
    assert pickles.restore_model(entry_point, {"b": np.float32([10])})([[1, 1]]).item() == 13
    with pytest.raises(tfl2jax.FormatError, match="Update it"):
        pickles.restore_file(pickles.VERSION + 1, record)


def test_an_optimizers_state_shares_the_models_file():
    file = file_of(quantized_net())
    model = tfl2jax.load(file, arithmetic="float")
    data = pickle.dumps(both := (model, optax.adam(0.1).init(model)))
    assert data.count(file) == 1
    restored = pickle.loads(data)
    assert jax.tree.structure(restored) == jax.tree.structure(both)
    assert_equal(*(tuple(map(np.asarray, jax.tree.leaves(x))) for x in (restored, both)))
