"""How calls reach a GPU. `CpuRef` takes the same way, so it stands in for one."""

from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from building import Net, file_of
from checking import DIGITS, assert_equal
from test_state import running_total

import tfl2jax
from tfl2jax.runtime import chunks, programs, sizing
from tfl2jax.testing import samples

BACKENDS = "GpuAcc,CpuRef"


@pytest.fixture
def without_the_host(monkeypatch):
    """The CPU's arrays are the host's, which no transfer guard tells apart."""
    for name in ("map_batch", "scan"):
        monkeypatch.delattr(chunks, name)
    with jax.transfer_guard_device_to_host("disallow"):
        yield


@pytest.fixture(scope="module")
def digits():
    model = tfl2jax.load(DIGITS, backends="CpuAcc")
    x = samples.seeded(model.inputs, 700)[0][:, 0]
    return x, model.predict(x)


def test_a_batch_stays_on_the_device(digits, without_the_host):
    x, expected = digits
    model = tfl2jax.load(DIGITS, backends=BACKENDS)
    for count in (3, len(x)):
        assert_equal(jax.device_get(model(jnp.asarray(x[:count]))), expected[:count])


def test_steps_stay_on_the_device(without_the_host):
    model = tfl2jax.load(running_total(), backends=BACKENDS)
    totals, state = model.scan(model.init_state(), jnp.ones((3, 1)))
    last, _ = model.step(state, jnp.ones(1))
    assert_equal(
        jax.device_get((totals, last)), (np.float32([[101], [102], [103]]), np.float32([104]))
    )


def test_a_check_on_the_device_names_its_sample(without_the_host):
    net = Net()
    a, b = net.input("int32", (1, 2)), net.input("int32", (1, 2))
    model = tfl2jax.load(file_of(net.returning(net.add("DIV", a, b))), backends=BACKENDS)
    ones = jnp.ones((5, 2), np.int32)
    with pytest.raises(tfl2jax.InputError, match=r"sample 3, .*division by zero"):
        model(ones, ones.at[3, 1].set(0))


def test_a_chunk_is_one_tile_that_follows_the_memory():
    jaxpr = jax.make_jaxpr(lambda x: jnp.tile(x, 2**10))(edges := np.zeros(2**10, np.float32)).jaxpr

    def sizes(limit):
        gpu = SimpleNamespace(platform="gpu", memory_stats=lambda: {"bytes_limit": limit})
        return sizing.for_samples(jaxpr, edges, gpu)

    assert all(size.tile == size.capacity for size in sizes(2**33))
    assert sizes(2**33)[0].tile == 4 * sizes(2**31)[0].tile


def test_running_out_of_memory_halves_the_batch(digits, monkeypatch):
    run, tiles = programs.Loop._run, []

    def with_little_memory(loop, *arguments):
        tiles.append(loop.tile)
        if loop.tile > tiles[0] // 4:
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")
        return run(loop, *arguments)

    monkeypatch.setattr(programs.Loop, "_run", with_little_memory)
    x, expected = digits
    assert_equal(tfl2jax.load(DIGITS, backends=BACKENDS).predict(x), expected)
    assert min(tiles) == tiles[0] // 4
