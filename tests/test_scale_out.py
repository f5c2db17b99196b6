"""Several devices, processes and threads, and data sets that do not fit in memory."""

import multiprocessing
import socket
import tracemalloc
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import pytest
from building import Net, file_of
from checking import DIGITS, ROOT, assert_equal, output_of, start_python

import tfl2jax
from tfl2jax import threads
from tfl2jax.testing import samples


@pytest.fixture(scope="module")
def digits():
    model = tfl2jax.load(DIGITS)
    x = samples.seeded(model.inputs, 1009)[0][:, 0]
    return model, x, model.predict(x)


def test_four_devices(digits, tmp_path):
    code = """
        import sys, jax, numpy as np, tfl2jax
        from jax.sharding import AxisType, NamedSharding, PartitionSpec as P
        sys.path.append("tests")
        from test_state import doubling_loop, running_total
        model, x, y = tfl2jax.load(sys.argv[1]), *np.load(sys.argv[2]).values()
        assert len(model._runner.direct.devices) == 4 and np.array_equal(model.predict(x), y)
        assert tfl2jax.load(sys.argv[1], backends="cpu:2")(x[:1]).devices() == {jax.devices()[2]}

        mesh = jax.make_mesh((4,), ("samples",), axis_types=(AxisType.Auto,))
        sharded = jax.device_put(x[:12], NamedSharding(mesh, P("samples")))
        spread = jax.shard_map(mesh=mesh, in_specs=P("samples"), out_specs=P("samples"))
        for run in (model, jax.jit(model), spread(model)):
            assert np.array_equal(result := run(sharded), y[:12])
            assert result.sharding.shard_shape(result.shape)[0] == 3

        loop, total = map(tfl2jax.load, (doubling_loop(3), running_total()))
        ones = np.ones(8, np.float32)
        assert spread(loop)(ones).tolist() == [8] * 8
        scan = lambda x: total.scan(total.init_state(), x[:, None])[0][:, 0]
        assert spread(scan)(ones).tolist() == [101, 102] * 4
    """
    np.savez(tmp_path / "data.npz", *digits[1:])
    output_of(
        start_python(
            code, DIGITS, tmp_path / "data.npz", JAX_NUM_CPU_DEVICES="4", JAX_PLATFORMS="cpu"
        )
    )


def test_the_recipe_for_several_processes(digits, tmp_path):
    _, x, expected = digits
    np.save(tmp_path / "x.npy", x)
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}"
    recipe, files = (
        (ROOT / "docs" / "distributed.py").read_text(),
        [DIGITS, tmp_path / "x.npy", tmp_path / "y.npy"],
    )
    for process in [
        start_python(recipe, *files, address, 2, rank, JAX_PLATFORMS="cpu") for rank in range(2)
    ]:
        output_of(process)
    assert_equal(np.load(tmp_path / "y.npy"), expected)


def test_a_pickled_model_in_a_worker(digits):
    model, x, expected = digits
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as worker:
        assert_equal(worker.submit(model.predict, x).result(), expected)


def test_calls_from_several_threads(digits):
    _, x, expected = digits
    model = tfl2jax.load(DIGITS)

    def share(start):
        run = model.predict if start % 3 else model
        return run(x[start : start + 1 + start % 4]), expected[start : start + 1 + start % 4]

    with ThreadPoolExecutor(8) as pool:
        for actual, wanted in pool.map(share, range(200)):
            assert_equal(actual, wanted)


@pytest.fixture(scope="module")
def largest():
    net = Net()
    x = net.input("uint8", (1, 2**16))
    file = file_of(net.returning(net.add("REDUCE_MAX", x, net.constant([1], "int32"))))
    return tfl2jax.load(file, options="number-of-threads=1")


@pytest.mark.parametrize("form", ["memory map", "generator"])
def test_memory_does_not_grow_with_the_data(form, largest, tmp_path):
    def peak(count):
        data = np.memmap(tmp_path / str(count), np.uint8, "w+", shape=(count, 2**16))
        batches = (data[start : start + 64] for start in range(0, count, 64))
        threads._pool.cache_clear()  # A worker keeps its staging memory, which should count.
        tracemalloc.start()
        result = largest.predict(batches if form == "generator" else data, progress=False)
        allocated = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert len(result) == count
        return allocated - 2 * result.nbytes

    peak(1000)
    assert peak(2**16 + 1) <= 1.2 * peak(2**16 // 10)


def test_an_interrupt_stops_predict():
    code = """
        import os, signal, sys, threading, numpy as np, tfl2jax
        model = tfl2jax.load(sys.argv[1])
        hours_of_work = np.broadcast_to(np.int8(0), (10**9, *model.inputs[0].shape))
        model.predict(hours_of_work[:1])
        signal.signal(signal.SIGINT, signal.default_int_handler)
        threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT)).start()
        try:
            for _ in model.predict_iter(hours_of_work):
                pass
        except KeyboardInterrupt:
            print("stopped")
    """
    assert "stopped" in output_of(start_python(code, DIGITS))
