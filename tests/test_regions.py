"""Which nodes, and which ways of calling, get generated code."""

import contextlib
from unittest import mock

import jax
import pytest
from generators import Draw, seeds
from generators.networks import KINDS, LAYERS, Network
from guarding import needs_target, traced_programs

import tfl2jax
from tfl2jax.arrays import is_traced
from tfl2jax.codegen import regions
from tfl2jax.evaluate import Evaluator
from tfl2jax.profiles import PROFILES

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
