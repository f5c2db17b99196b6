"""Which nodes, and which ways of calling, get generated code."""

import contextlib
from unittest import mock

import jax
import numpy as np
import pytest
from building import Net, file_of, quantized_net
from checking import DIGITS, assert_equal, output_of, start_python
from generators import Draw, seeds
from generators.networks import KINDS, LAYERS, Network
from guarding import needs_target, traced_programs

import tfl2jax
from tfl2jax.arrays import is_traced
from tfl2jax.codegen import loader, regions
from tfl2jax.evaluate import Evaluator
from tfl2jax.interpreter import Interpreter, OpResolverType
from tfl2jax.profiles import PROFILES
from tfl2jax.testing import samples

pytestmark = needs_target


@contextlib.contextmanager
def ops_left_to_xla():
    left, evaluate = [], Evaluator._evaluate

    def record(evaluator, rule, *arguments):
        results = evaluate(evaluator, rule, *arguments)
        left.extend([rule.op] * is_traced(*results))
        return results

    with mock.patch.object(Evaluator, "_evaluate", record):
        yield left


@pytest.mark.parametrize("arithmetic", PROFILES)
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_joins_the_region_before_it(name, kind, arithmetic, monkeypatch):
    monkeypatch.setattr(regions, "FEWEST_VALUES", 0)
    for seed in seeds((name, kind, arithmetic), weight=0.5):
        network = Network(Draw(seed, "", kind))
        network.grow("pool")
        network.grow(name, network.computed[-1])
        try:
            model = tfl2jax.load(network.file(), arithmetic=arithmetic, backends="CpuAcc")
        except tfl2jax.UnsupportedError:
            continue
        with ops_left_to_xla() as left, traced_programs() as traced:
            jax.eval_shape(model, *network.inputs)
        assert not left and len(traced) == 1


def calls_in(function, *inputs):
    return jax.jit(function).lower(*inputs).as_text().count(f"@{loader.TARGET}(")


@pytest.fixture
def small():
    """A model, a batch for `vmap`, and what the portable rules make of it."""
    file = file_of(quantized_net())
    model, portable = (tfl2jax.load(file, backends=name) for name in ("CpuAcc", "CpuRef"))
    (x,) = samples.seeded(model.inputs, 4)
    assert not calls_in(portable, x[0])
    return model, x, np.asarray(jax.vmap(portable)(x))


def by_interpreter(x):
    interpreter = Interpreter(
        model_content=file_of(quantized_net()),
        experimental_op_resolver_type=OpResolverType.BUILTIN_REF,
    )
    interpreter.allocate_tensors()
    (given,), (result,) = interpreter.get_input_details(), interpreter.get_output_details()
    interpreter.set_tensor(given["index"], x)
    interpreter.invoke()
    return interpreter.get_tensor(result["index"])


WAYS = {
    "call": lambda model, x: np.stack(list(map(model, x))),
    "batch": lambda model, x: model(x[:, 0])[:, None],
    "predict": lambda model, x: model.predict(x[:, 0])[:, None],
    "scan": lambda model, x: model.scan(model.init_state(), x)[0],
    "interpreter": lambda _, x: np.stack(list(map(by_interpreter, x))),
    "jit": lambda model, x: np.stack(list(map(jax.jit(model), x))),
    "vmap": lambda model, x: jax.vmap(model)(x),
    "vmap of jit": lambda model, x: jax.vmap(jax.jit(model))(x),
    "lax.map": lambda model, x: jax.lax.map(model, x, batch_size=2),
    "traced weights": lambda model, x: jax.jit(lambda model: jax.vmap(model)(x))(model),
}


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="JAX would lower for another device")
@pytest.mark.parametrize("way", WAYS)
def test_each_way_of_calling_runs_generated_code(way, small):
    model, x, expected = small
    jax.clear_caches()
    with mock.patch.object(loader, "attribute", wraps=loader.attribute) as lowered:
        assert_equal(WAYS[way](model, x), expected)
    assert lowered.called


def test_shard_map_runs_generated_code_and_a_partitioned_program_does_not():
    code = """
        import sys, jax, numpy as np, tfl2jax
        from jax.sharding import AxisType, NamedSharding, PartitionSpec as P
        from tfl2jax.codegen.loader import TARGET
        from tfl2jax.testing import samples
        model = tfl2jax.load(sys.argv[1])
        x = samples.seeded(model.inputs, 8)[0]
        expected = jax.vmap(tfl2jax.load(sys.argv[1], backends="CpuRef"))(x)
        for kind in (AxisType.Auto, AxisType.Explicit):
            mesh = jax.make_mesh((2,), ("samples",), axis_types=(kind,))
            sharded = jax.device_put(x, NamedSharding(mesh, P("samples")))
            spread = jax.shard_map(mesh=mesh, in_specs=P("samples"), out_specs=P("samples"))
            ways = {spread(jax.vmap(model)): True}
            if kind == AxisType.Auto:
                ways[jax.vmap(model)] = False
            for run, is_generated in ways.items():
                assert (TARGET in jax.jit(run).lower(sharded).as_text()) == is_generated
                assert np.array_equal(jax.jit(run)(sharded), expected)
    """
    output_of(start_python(code, DIGITS, JAX_NUM_CPU_DEVICES="2", JAX_PLATFORMS="cpu"))


def branch(op):
    net = Net()
    count, x = net.input("int32", [1]), net.input("float32", [40])
    fewer = net.add("SUB", count, net.constant([1], "int32"), shape=[1])
    return net.returning(fewer, net.add(op, x, x, shape=[40]))


@pytest.mark.parametrize(("op", "calls", "expected"), [("IF", 2, 6), ("WHILE", 1, 48)])
def test_subgraphs_run_generated_code(op, calls, expected):
    main, test = Net(), Net()
    for net in (main, test):
        operands = net.input("int32", [1]), net.input("float32", [40])
        goes_on = net.add("GREATER", operands[0], net.constant(0, "int32"), type="bool", shape=[1])
    test.returning(goes_on)
    results = main.tensor("int32", [1]), main.tensor("float32", [40])
    if op == "IF":
        options = {"then_subgraph_index": 2, "else_subgraph_index": 3}
        main.node(op, (goes_on, *operands), results, options=options)
    else:
        options = {"cond_subgraph_index": 1, "body_subgraph_index": 2}
        main.node(op, operands, results, options=options)
    file = file_of(main.returning(results[1]), test, branch("ADD"), branch("MUL"))
    model, inputs = tfl2jax.load(file, backends="CpuAcc"), (np.int32([4]), np.full(40, 3, "f4"))
    assert calls_in(model, *inputs) == calls
    for run in (model, jax.jit(model)):
        assert_equal(run(*inputs), np.full(40, expected, np.float32))


def test_an_export_holds_no_generated_code(small):
    model, x, expected = small
    mapped = jax.jit(jax.vmap(model))
    assert calls_in(mapped, x) == 1
    free = jax.ShapeDtypeStruct((*jax.export.symbolic_shape("n"), *x.shape[1:]), x.dtype)
    for spec in (x, free):
        exported = jax.export.export(mapped)(spec)
        assert loader.TARGET not in exported.mlir_module()
        assert_equal(exported.call(x), expected)
    assert calls_in(mapped, x) == 1
