"""The expressions that kernels are emitted from: simplifications, bounds and accuracy."""

import math

import jax
import numpy as np
import pytest
from generators import Draw, seeds
from generators.formulas import SIZE, Formula
from guarding import TARGETS, generated
from jax import lax

from tfl2jax.codegen import algebra, elementwise, equations, expressions, schedule
from tfl2jax.codegen.equations import Value


def evaluated(x, known):
    """In NumPy. `known` starts with the arrays of the buffers."""
    for node in expressions.in_order(x):
        if node in known:
            continue
        operands = [known[operand] for operand in node.operands]
        if node.is_constant:
            values = node.values
        elif node.access:
            values = known[node.access.buffer]
        else:
            others = {"select": np.where, "convert": np.asarray}
            values = (others.get(node.op) or algebra.OPERATIONS[node.op].fold)(*operands)
        known[node] = values = np.broadcast_to(np.asarray(values).astype(node.dtype), SIZE)
        low, high = node.bounds
        assert (low, high) == expressions.ANYTHING or all(
            low <= value <= high for value in values.tolist()
        ), f"{node.op} leaves its bounds"
    return known[x]


def as_expressions(formula):
    """One for each step, and the arrays of the buffers that they load."""
    inputs = [Value(x.shape, x.dtype) for x in formula.inputs.values()]
    with jax.enable_x64(True):
        traced = jax.make_jaxpr(formula)(*formula.inputs.values())
    results = equations.flatten(traced, inputs, listed := [])
    made, known = {}, {}
    for value, x in zip(inputs, formula.inputs.values(), strict=True):
        access = schedule.scratch(x.shape, x.dtype)
        made[value] = schedule.loaded(access, x.dtype)
        known[access.buffer] = x.astype(np.int32) + schedule.BYTE_BIAS if x.dtype == np.int8 else x

    def read(x):
        return made[x] if x.data is None else expressions.constant(x.data, x.shape)

    for equation in listed:
        assert elementwise.is_covered(equation)
        operands = list(map(read, equation.operands))
        made[equation.results[0]] = elementwise.expression(equation, operands)
    return list(map(read, results)), known


@pytest.mark.parametrize("length", [8, 30])
def test_simplified_expressions_keep_their_values_and_their_bounds(length):
    for seed in seeds(length, weight=50):
        formula = Formula(Draw(seed, "", ""), length)
        results, known = as_expressions(formula)
        for x, expected in zip(results, formula.values, strict=True):
            with np.errstate(all="ignore"):
                np.testing.assert_array_equal(evaluated(x, known), expected)


@pytest.mark.parametrize("target", TARGETS, ids=lambda target: target.name)
def test_instructions_compute_what_numpy_does(target):
    for seed in seeds(target.name, weight=3):
        d = Draw(seed, "", "")
        formula = Formula(d, 50, fuses_products=True)
        kept = [place for place, step in enumerate(formula.steps) if step and d.integer(0, 3) == 0]
        kept.append(-1)

        def some(_, *inputs, formula=formula, kept=kept):
            return list(map(formula(*inputs).__getitem__, kept))

        with jax.enable_x64(True):
            results = generated(some, target)(*formula.inputs.values())
        for actual, place in zip(results, kept, strict=True):
            np.testing.assert_array_equal(actual, formula.values[place], strict=True)


@pytest.mark.parametrize("target", TARGETS, ids=lambda target: target.name)
@pytest.mark.parametrize(
    ("function", "exact"),
    [
        (lax.exp, np.exp),
        (lax.expm1, np.expm1),
        (lax.logistic, lambda x: 1 / (1 + np.exp(-x))),
        (lax.tanh, np.tanh),
        (lax.log, lambda x: np.log(np.where(abs(x) < np.finfo(np.float32).tiny, 0, x))),
    ],
    ids=["exp", "expm1", "logistic", "tanh", "log"],
)
def test_elementary_functions_are_within_four_units_of_the_last_bit(function, exact, target):
    tiny = np.finfo(np.float32).tiny
    of_every_size = np.arange(0, 2**32, 40_009).astype(np.uint32).view(np.float32)
    edges = [0, math.inf, -math.inf, 88.72283, 88.72284, -87.33654, 0.35, -0.35]
    x = np.concatenate([of_every_size, np.linspace(-105, 90, 50_001), edges], dtype=np.float32)
    (actual,) = generated(lambda _, x: [function(x)], target)(x)
    with np.errstate(all="ignore"):
        expected = exact(x.astype(np.float64)).astype(np.float32)
    np.testing.assert_allclose(actual, expected, rtol=4 * 2.0**-23, atol=2 * tiny)


@pytest.mark.parametrize("target", TARGETS, ids=lambda target: target.name)
def test_erfc_errs_little_more_than_the_square_of_its_operand(target):
    edges = [0, 1e-20, 1e30, math.inf, -math.inf, math.nan]
    x = np.concatenate([np.linspace(-11, 11, 50_001), edges], dtype=np.float32)
    (actual,) = generated(lambda _, x: [lax.erfc(x)], target)(x)
    expected, limit = np.vectorize(math.erfc)(x.astype(np.float64)), 6 + x.clip(0, 11) ** 2 / 2
    tiny = np.finfo(np.float32).tiny
    assert np.isclose(actual, expected, np.nan_to_num(limit) * 2.0**-23, tiny, equal_nan=True).all()
