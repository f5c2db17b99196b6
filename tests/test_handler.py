"""Generated code inside XLA: how long it lives, how threads share it, and how it fails."""

import gc
import warnings
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from building import file_of, quantized_net
from checking import assert_equal, output_of, start_python
from guarding import TARGETS, generated, needs_target, traced_programs

import tfl2jax
from tfl2jax.codegen import assembly, loader, selftest
from tfl2jax.testing import samples

pytestmark = needs_target

FILE = file_of(quantized_net())


@pytest.fixture(scope="module")
def batch():
    """Inputs for `vmap`, and what the portable rules make of them."""
    model = tfl2jax.load(FILE, backends="CpuRef")
    (x,) = samples.seeded(model.inputs, 1000)
    return x, np.asarray(jax.vmap(model)(x))


def on_the_cpu(function, threads=1):
    """Of one array, as generated code."""
    call = generated(lambda _, x: [function(x)], TARGETS[0], threads)
    return lambda x: call(jax.device_put(x, jax.local_devices(backend="cpu")[0]))[0]


def live_programs():
    return [program for program, _ in loader.start().programs if not program.is_released]


def test_a_failed_self_test_gives_the_portable_rules_and_one_warning(batch, monkeypatch, request):
    def refuse(*_):
        raise OSError("memory may not be executed")

    x, expected = batch
    loader.start()
    monkeypatch.setattr(assembly, "linked", refuse)
    selftest._works.cache_clear()
    request.addfinalizer(selftest._works.cache_clear)
    with warnings.catch_warnings(record=True, action="always") as caught:
        for _ in range(2):
            model = tfl2jax.load(FILE, backends="CpuAcc")
            assert_equal(model(x[0]), expected[0])
            assert_equal(jax.jit(jax.vmap(model))(x[:3]), expected[:3])
    (warning,) = caught
    assert "self-test" in str(warning.message) and "may not be executed" in str(warning.message)


def test_code_outlives_its_model_and_goes_with_its_executable(batch):
    x, expected = batch
    model = tfl2jax.load(FILE, backends="CpuAcc")
    executable = jax.jit(jax.vmap(model)).lower(x[:37]).compile()
    del model
    jax.clear_caches()
    gc.collect()
    on_the_cpu(jnp.negative)(np.ones(50, np.float32))  # Loading frees what has been released.
    assert_equal(executable(x[:37]), expected[:37])
    assert any(program.samples == 37 for program in live_programs())
    del executable
    gc.collect()
    assert not any(program.samples == 37 for program in live_programs())


def test_the_code_of_dropped_models_is_freed(batch):
    x, _ = batch

    def loaded_after(models):
        for seed in models:
            model = tfl2jax.load(file_of(quantized_net(seed)), backends="CpuAcc")
            np.asarray(jax.jit(model)(x[0]))
            del model
            gc.collect()
        return len(loader.start().programs)

    assert loaded_after(range(2)) >= loaded_after(range(2, 10))


def test_code_comes_back_from_the_persistent_cache(batch, tmp_path):
    code = """
        import sys, jax, numpy as np, tfl2jax
        events = []
        jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
        assembly, object_code = tfl2jax.codegen.assembly, tfl2jax.codegen.assembly.object_code
        assembly.object_code = lambda *xs: events.append("llvm") or object_code(*xs)
        model, x, y = tfl2jax.load(sys.argv[1]), *np.load(sys.argv[2]).values()
        assert np.array_equal(model(x[0]), y[0])
        assert np.array_equal(jax.jit(jax.vmap(model))(x), y)
        assert tfl2jax.codegen.usable_target()
        print(*events)
    """
    (model := tmp_path / "model.tflite").write_bytes(FILE)
    np.savez(data := tmp_path / "data.npz", *batch)
    environment = {
        "JAX_PLATFORMS": "cpu",
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path / "cache"),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    first, second = (output_of(start_python(code, model, data, **environment)) for _ in range(2))
    assert first.count("cache_misses") >= 2
    assert second.count("cache_hits") >= 2 and "cache_misses" not in second
    assert "llvm" in first and "llvm" not in second
    for path in (tmp_path / "cache").glob("tfl2jax-*"):
        path.write_bytes(path.read_bytes()[:-9])
    assert "llvm" in output_of(start_python(code, model, data, **environment))


@pytest.mark.parametrize("axes", [(0,), (0, 3), (3, 0)])
def test_an_empty_batch(axes):
    mapped = tfl2jax.load(FILE, backends="CpuAcc")
    for _ in axes:
        mapped = jax.vmap(mapped)
    with traced_programs() as traced:
        y = jax.jit(mapped)(np.zeros((*axes, 1, 6, 6, 3), np.int8))
    assert traced
    assert_equal(y, np.zeros((*axes, 1, 5), np.int8))


@pytest.mark.parametrize("threads", [1, 4])
def test_an_arena_that_no_machine_has_is_an_error(threads):
    def through_a_petabyte(x):
        return jnp.pad(x, (0, 2**48))[:: 2**44]

    with pytest.raises(jax.errors.JaxRuntimeError, match=r"RESOURCE_EXHAUSTED.*scratch memory"):
        np.asarray(jax.vmap(on_the_cpu(through_a_petabyte, threads))(np.ones((8, 20), np.float32)))
    assert_equal(on_the_cpu(jnp.abs, threads)(np.float32([-1] * 20)), np.ones(20, np.float32))


def test_threads_compile_and_call_at_once(batch):
    x, expected = batch
    mapped = jax.jit(jax.vmap(tfl2jax.load(FILE, backends="CpuAcc")))

    def check(turn):
        chosen = np.roll(np.arange(len(x)), turn)[: (1, 333, 1000)[turn % 3]]
        assert_equal(mapped(x[chosen]), expected[chosen])

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(check, range(600)))


@pytest.mark.parametrize("callers", [1, 3])
def test_a_team_finishes_each_step_before_the_next(callers):
    def stirred(x):
        for _ in range(6):
            x = x[::-1] + x.max(axis=0) - 3 * x.min(axis=1, keepdims=True)
        return x

    call = on_the_cpu(stirred, threads=8)
    inputs = np.random.default_rng(0).integers(-9, 9, (5, 501, 303), np.int32)

    def check(turn):
        with jax.numpy_rank_promotion("allow"):
            assert_equal(call(inputs[turn % 5]), expected[turn % 5])

    expected = list(map(stirred, inputs))
    with ThreadPoolExecutor(callers) as pool:
        list(pool.map(check, range(150)))
    assert max(program.team for program in live_programs()) > 2


def test_denormals_are_flushed_on_every_thread():
    x = np.full((64, 2**14), 1e-30, np.float32)
    shrink = jax.jit(jax.vmap(on_the_cpu(lambda x: x * np.float32(1e-10), threads=4)))
    assert not any(np.any(np.asarray(shrink(x)).view(np.int32)) for _ in range(10))


def test_a_fork_harms_neither_process(batch, tmp_path):
    code = """
        import os, sys, jax, numpy as np, tfl2jax
        model, x, y = tfl2jax.load(sys.argv[1]), *np.load(sys.argv[2]).values()
        mapped = jax.jit(jax.vmap(model))
        assert np.array_equal(mapped(x), y)
        if os.fork() == 0:
            try:
                model(x[0])
            except tfl2jax.BackendError:
                os._exit(0)
            os._exit(1)
        assert os.wait()[1] == 0 and np.array_equal(mapped(x), y)
        mapped(x)  # Python exits while it runs.
    """
    (model := tmp_path / "model.tflite").write_bytes(FILE)
    np.savez(data := tmp_path / "data.npz", *batch)
    output_of(start_python(code, model, data, JAX_PLATFORMS="cpu"))
