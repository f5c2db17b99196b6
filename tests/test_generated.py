"""Generated kernels against the portable rules, on random layers and networks."""

import contextlib
import functools
from dataclasses import replace
from unittest import mock

import jax
import numpy as np
import pytest
from building import Net, file_of
from checking import assert_agree, assert_equal
from generators import Draw, seeds
from generators.convolution import layer
from generators.elementwise import fixed_output
from generators.networks import KINDS, LAYERS, Network, convolution
from guarding import (
    TARGETS,
    assert_stays_in_bounds,
    generated,
    limited_to,
    needs_target,
    skip_unless_it_compiles,
    traced_programs,
)

import tfl2jax
from tfl2jax import limits
from tfl2jax.codegen import calls, operands, regions, targets, teams, tiling, winograd
from tfl2jax.kernels import PORTABLE, Factor, Window, unchanged
from tfl2jax.profiles import PROFILES
from tfl2jax.testing.parity import as_tuple

pytestmark = needs_target


@pytest.fixture(autouse=True)
def _generate_even_the_smallest(monkeypatch):
    monkeypatch.setattr(regions, "FEWEST_VALUES", 0)


@contextlib.contextmanager
def as_if_large():
    """Small layers then take the paths of large ones."""
    with (
        mock.patch.object(operands, "_LARGEST_BUNDLED", 0),
        mock.patch.object(tiling, "CACHE_BYTES", 2**10),
        mock.patch.object(calls, "_WORTH_A_THREAD", 1),
        mock.patch.multiple(teams, _SEAT_CYCLES=1, _WORTH_A_PART=8),
    ):
        yield


def load(file, arithmetic, backend):
    try:
        return tfl2jax.load(file, arithmetic=arithmetic, backends=[backend])
    except tfl2jax.UnsupportedError:
        assert arithmetic != "reference"
        return load(file, "reference", backend)


def directly(model, batches):
    results = [as_tuple(model(*inputs)) for inputs in zip(*batches, strict=True)]
    return tuple(map(np.stack, zip(*results, strict=True)))


def mapped(model, batches):
    return as_tuple(jax.jit(jax.vmap(model))(*batches))


def with_traced_weights(model, batches):
    def call(model, *batches):
        return jax.vmap(model)(*batches)

    return as_tuple(jax.jit(call)(model, *batches))


def assert_equals_the_portable_rules(network, seed, among=TARGETS):
    """On a target, in an arithmetic and by a way of calling that are drawn too."""
    d, file = network.d, network.file()
    arithmetic, target = d.choice(*PROFILES), among[seed % len(among)]
    way, samples = d.choice(directly, mapped, mapped, with_traced_weights), d.choice(1, 2, 5, 19)
    size = d.choice(contextlib.nullcontext, contextlib.nullcontext, as_if_large)
    print(arithmetic, target.name, way.__name__, samples, size.__name__)  # Shown if the test fails.
    batches = [np.stack([np.roll(x, n) for n in range(samples)]) for x in network.inputs]
    expected = directly(load(file, arithmetic, "CpuRef"), batches)
    with limited_to(target), size(), traced_programs() as traced:
        actual = way(load(file, arithmetic, "CpuAcc"), batches)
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


def square_layer(seed, kind):
    """A 3x3 convolution that is large enough for Winograd's method."""
    d = Draw(seed, "", kind)
    depth, outputs = (d.choice(32, 35, 48) for _ in range(2))
    network = Network(d, (d.choice(1, 2), d.integer(10, 15), d.integer(10, 15), depth))
    window = {"size": (3, 3), "strides": [1], "dilates": False}
    network.computed.append(convolution(network, d, network.computed[0], outputs, **window))
    return network


@pytest.mark.parametrize("kind", KINDS)
def test_winograds_method(kind):
    for seed in seeds(kind):
        assert_equals_the_portable_rules(square_layer(seed, kind), seed)


def test_winograds_method_is_exact_at_the_extremes_and_keeps_a_nan_in_its_windows():
    without_byte_dot = replace(TARGETS[-1], dot_bytes=None, dot_offset=0)

    def convolved(x, w):
        def function(kernels, x):
            return [kernels.convolve(Factor(x), w, None, Window((3, 3), (1, 1), (1, 1)), unchanged)]

        spy = mock.patch.object(winograd, "of_filters", wraps=winograd.of_filters)
        with spy as transformed, jax.numpy_rank_promotion("allow"):
            (result,) = generated(function, without_byte_dot)(x)
        transformed.assert_called()
        return np.asarray(result)

    depth = winograd._MOST_INTEGER_TERMS // 9
    lowest = Factor(np.zeros((16, 3, 3, depth), np.uint8), 255)
    sums = convolved(np.full((1, 14, 14, depth), 255, np.uint8), lowest)
    assert (sums == -9 * depth * 255**2).all()

    x = np.ones((1, 10, 10, 16), np.float32)
    x[0, 4, 5, 7] = np.nan
    is_nan = np.isnan(convolved(x, Factor(np.ones((16, 3, 3, 16), np.float32))))
    assert is_nan[0, 2:5, 3:6].all() and is_nan.sum() == 9 * 16


@pytest.mark.parametrize("target", targets.TARGETS, ids=lambda target: target.name)
def test_each_target_compiles_on_any_cpu(target):
    skip_unless_it_compiles(target)
    network = square_layer(0, "qint8")
    y, table = network.computed[-1], fixed_output("qint8", 1, 0)
    network.computed.append(network.add("LOGISTIC", [y], table, ()))
    model = tfl2jax.load(network.file(), backends="CpuAcc")
    regions_of = functools.partial(regions.Region, target, 1)
    evaluate = functools.partial(
        model._plan.evaluate, model._leaves, PORTABLE, new_region=regions_of
    )
    assert "tfl2jax_generated" in jax.jit(evaluate).lower(None, network.inputs).as_text()


def test_a_long_table_of_offsets_keeps_its_64_bits():
    net, size = Net(), 40_000
    x = net.input("float32", (1, 1, 5, 1))
    net.returning(net.add("RESIZE_NEAREST_NEIGHBOR", x, net.constant([1, size], "int32")))
    model, x = tfl2jax.load(file_of(net)), np.arange(5, dtype=np.float32).reshape(1, 1, 5, 1)
    for run in (model, jax.jit(model)):
        assert_equal(run(x), x.repeat(size // 5, axis=2))


@pytest.mark.parametrize(
    ("op", "size", "options"),
    [
        ("CONV_2D", (1, 1), {"dilation_h_factor": 2**31 - 1, "dilation_w_factor": 2**31 - 1}),
        ("CONV_2D", (3, 3), {"dilation_h_factor": 1000, "dilation_w_factor": 1000}),
        ("CONV_2D", (3, 3), {"stride_h": limits.STRIDES}),
        ("DEPTHWISE_CONV_2D", (1, 2), {"dilation_w_factor": 800_000}),
        ("AVERAGE_POOL_2D", None, {"filter_height": 2000, "filter_width": 2000}),
        ("MAX_POOL_2D", None, {"filter_height": 1, "filter_width": 800_000}),
    ],
)
def test_a_window_at_the_limits(op, size, options):
    network = Network(d := Draw(0, "", "qint8"), (1, 5, 5, 4))
    (x,) = given = network.computed.copy()
    if size:
        axis, filters = (0, 4) if op == "CONV_2D" else (3, 1)
        given += layer(d, x, (filters, *size, 4), axis)[0]
    options = {"stride_h": 1, "stride_w": 1} | options
    network.computed.append(network.add(op, given, x, (), **options))
    assert_equals_the_portable_rules(network, 0)


@pytest.mark.parametrize("shape", [(0, 40, 30), (20, 0, 30), (20, 40, 0)])
def test_an_empty_product(shape):
    rows, terms, columns = shape
    net = Net()
    a, b = net.input("float32", (rows, terms)), net.input("float32", (terms, columns))
    model = tfl2jax.load(file_of(net.returning(net.add("BATCH_MATMUL", a, b))))
    result = model(np.ones((rows, terms), np.float32), np.ones((terms, columns), np.float32))
    assert_equal(result, np.zeros((rows, columns), np.float32))
