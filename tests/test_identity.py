"""Models are alike only if they differ in nothing but their weights' values."""

import dataclasses
import functools

import jax
import numpy as np
import pytest
from building import Net, dense_net, file_of, quantized_net
from checking import CORPUS, needs_shared
from test_saving import bundle_of, with_rare_fields

import tfl2jax
from tfl2jax import ir

NET = dense_net([[1, 2]], [3])


def structure(file, **arguments):
    return jax.tree.structure(tfl2jax.load(file, **arguments))


@pytest.mark.parametrize(
    "difference",
    [
        {"dialect": "circle"},
        {"description": "another"},
        {"metadata": {"classes": b"yes\nno"}},
        {"associated_files": {"labels.txt": b"yes\nno"}},
        {"signatures": (ir.Signature("serve", 0, {"in": 0}, {"out": 3}),)},
    ],
    ids=lambda difference: next(iter(difference)),
)
def test_a_jitted_function_returns_each_model_as_its_own_file(difference, tmp_path):
    usual = {"metadata": {"classes": b"cat\ndog"}, "associated_files": {"labels.txt": b"cat\ndog"}}
    through = jax.jit(lambda model: model)
    for file in (file_of(NET, **usual), file_of(NET, **usual | difference)):
        through(tfl2jax.load(file)).save(tmp_path / "m")
        assert (tmp_path / "m").read_bytes() == file


def test_a_bundles_other_members_count():
    files = file_of(NET), bundle_of(file_of(NET), "cat"), bundle_of(file_of(NET), "dog")
    assert len(set(map(structure, files))) == 3


@pytest.mark.parametrize("arithmetic", ["reference", "float"])
def test_other_weights_do_not_count_and_are_saved(arithmetic, tmp_path):
    files, through = [file_of(quantized_net(seed)) for seed in (0, 1)], jax.jit(lambda model: model)
    assert len({structure(file, arithmetic=arithmetic) for file in files}) == 1
    for file in files:
        through(tfl2jax.load(file, arithmetic=arithmetic)).save(tmp_path / "m")
        assert (tmp_path / "m").read_bytes() == file


def test_fields_that_nothing_computes_with_count():
    assert structure(with_rare_fields()) != structure(file_of(quantized_net()))


def test_an_absent_option_table_counts_where_it_changes_the_options():
    net = Net()
    net.returning(net.add("ADD", *[net.input("int16", (1,), (0.5, 0))] * 2, q=(0.5, 0)))
    with_table = file_of(net)
    net.nodes[0] = dataclasses.replace(net.nodes[0], lacks_option_table=True)
    assert structure(with_table) != structure(file_of(net))


def test_weights_that_are_stored_once_by_chance_do_not_count():
    assert structure(file_of(dense_net([[0]], [0]))) == structure(file_of(dense_net([[1]], [2])))


@needs_shared
def test_two_loads_of_a_file_with_annotations_are_alike():
    path = CORPUS / "models" / "mediapipe_face_detection_short_range_fp16.tflite"
    assert structure(path) == structure(path.read_bytes())


def test_forced_quantization_counts():
    model = tfl2jax.load(file_of(quantized_net()))
    forced = (model.with_quantization({"scores": (scale, 0)}) for scale in (0.5, 0.5, 0.25))
    assert len(set(map(jax.tree.structure, [model, *forced]))) == 3


def custom_file(*names):
    net = Net()
    x = net.input("float32", (1,))
    results = [net.add(f"CUSTOM:{name}", x, shape=(1,), name=name) for name in names]
    return file_of(net.returning(*results))


def scaled(x, table):
    return x * table.sum()


@dataclasses.dataclass
class Scaler:
    """All of these are equal, print alike, and cannot be hashed."""

    table: np.ndarray = dataclasses.field(compare=False, repr=False)

    def __call__(self, x):
        return scaled(x, self.table)


@pytest.mark.parametrize(
    "make",
    [
        lambda table: functools.partial(scaled, table=table),
        lambda table: lambda x: scaled(x, table),
        Scaler,
        lambda table: Scaler(table).__call__,
    ],
    ids=["partial", "closure", "object", "method"],
)
def test_custom_ops_count_by_the_callable(make):
    run, tables = jax.jit(lambda model, x: model(x)), np.ones((2, 2000), np.float32)
    tables[1, 1000] = 1001
    for table, expected in zip(tables, (2000, 3000), strict=True):
        model = tfl2jax.load(custom_file("a"), custom_ops={"a": make(table)})
        assert run(model, np.float32([1])).item() == expected


def test_the_same_custom_op_gives_the_same_structure():
    scaler = Scaler(np.float32([2]))
    assert len({structure(custom_file("a"), custom_ops={"a": scaler.__call__}) for _ in "12"}) == 1
