"""Generated kernels against the portable rules, on random layers and networks."""

import jax
import numpy as np
import pytest
from checking import assert_agree
from generators import Draw, seeds
from generators.networks import KINDS, LAYERS, Network
from guarding import TARGETS, assert_stays_in_bounds, limited_to, needs_target, traced_programs

import tfl2jax
from tfl2jax.codegen import regions
from tfl2jax.profiles import PROFILES
from tfl2jax.testing.parity import as_tuple

pytestmark = needs_target


@pytest.fixture(autouse=True)
def _generate_even_the_smallest(monkeypatch):
    monkeypatch.setattr(regions, "FEWEST_VALUES", 0)


def load(file, arithmetic, backend):
    try:
        return tfl2jax.load(file, arithmetic=arithmetic, backends=[backend])
    except tfl2jax.UnsupportedError:
        assert arithmetic != "reference"
        return load(file, "reference", backend)


def directly(model, batches):
    calls = [as_tuple(model(*inputs)) for inputs in zip(*batches, strict=True)]
    return tuple(map(np.stack, zip(*calls, strict=True)))


def mapped(model, batches):
    return as_tuple(jax.jit(jax.vmap(model))(*batches))


def with_traced_weights(model, batches):
    def call(model, *batches):
        return jax.vmap(model)(*batches)

    return as_tuple(jax.jit(call)(model, *batches))


def assert_equals_the_portable_rules(network, seed):
    """On a target, in an arithmetic and by a way of calling that are drawn too."""
    d, file = network.d, network.file()
    arithmetic, target = d.choice(*PROFILES), TARGETS[seed % len(TARGETS)]
    way, samples = d.choice(directly, mapped, mapped, with_traced_weights), d.choice(1, 2, 5, 19)
    print(arithmetic, target.name, way.__name__, samples)  # Shown if the test fails.
    batches = [np.stack([np.roll(x, n) for n in range(samples)]) for x in network.inputs]
    with limited_to(target), traced_programs() as traced:
        actual = way(load(file, arithmetic, "CpuAcc"), batches)
    expected = directly(load(file, arithmetic, "CpuRef"), batches)
    assert_agree(actual, expected, exact=d.kind != "float32")
    for program, constants in traced:
        assert_stays_in_bounds(program, constants, seed)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", LAYERS)
def test_a_layer(name, kind):
    for seed in seeds((name, kind), weight=0.5):
        network = Network(Draw(seed, "", kind))
        network.grow(name)
        assert_equals_the_portable_rules(network, seed)


@pytest.mark.parametrize("kind", KINDS)
def test_a_network(kind):
    for seed in seeds(kind, weight=1.5):
        network = Network(d := Draw(seed, "", kind))
        for _ in range(d.integer(2, 6)):
            network.grow(d.choice(*LAYERS))
        assert_equals_the_portable_rules(network, seed)
