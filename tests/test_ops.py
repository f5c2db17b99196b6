"""Every op against the oracle, on random shapes, options, scales, ties and saturation."""

import functools

import jax
import numpy as np
import pytest
from checking import assert_agree
from generators import GENERATORS, Draw
from hypothesis import given, settings
from hypothesis import strategies as st

import tfl2jax
from tfl2jax.kernels import PORTABLE, CpuKernels
from tfl2jax.model.static import Static
from tfl2jax.testing.parity import as_tuple

EXAMPLES = max(settings().max_examples // 10, 1)
MORE_EXAMPLES = ("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED")


def directly(model, inputs):
    return model(*inputs)


def in_64_bit_mode(model, inputs):
    with jax.enable_x64(True):
        return as_tuple(model(*inputs))


def through_predict(model, inputs):
    results = as_tuple(model.predict(*(np.stack([x, x, x]) for x in inputs)))
    return tuple(x[2] for x in results)


def with_traced_weights_under_vmap(model, inputs):
    is_static = model._plan.is_static

    def call(model, mapped):
        return model(
            *(x if fixed else y for x, y, fixed in zip(inputs, mapped, is_static, strict=True))
        )

    stacked = [np.stack([x, x]) for x in inputs]
    return tuple(x[1] for x in as_tuple(jax.jit(jax.vmap(call, (None, 0)))(model, stacked)))


def with_kernels(kernels, model, inputs):
    plan = model._plan
    inputs = [Static(x) if fixed else x for x, fixed in zip(inputs, plan.is_static, strict=True)]
    with jax.enable_x64(True):
        run = jax.jit(lambda inputs: plan.evaluate(model._leaves, kernels, {}, inputs))
        return as_tuple(tuple(run(inputs)[0]))


WAYS = [
    directly,
    functools.partial(with_kernels, PORTABLE),
    with_traced_weights_under_vmap,
    functools.partial(with_kernels, CpuKernels(lanes=8)),
    in_64_bit_mode,
    functools.partial(with_kernels, CpuKernels(lanes=16)),
    through_predict,
]


@pytest.mark.parametrize("key", GENERATORS, ids="-".join)
def test_op_equals_the_oracle(key, oracle):
    op, kind, _ = key

    @settings(max_examples=EXAMPLES * (4 if op in MORE_EXAMPLES else 1))
    @given(seed=st.integers(0, 2**32 - 1))
    def check(seed):
        case = GENERATORS[key](Draw(seed, op, kind))
        file, way = case.file(op), WAYS[seed % len(WAYS)]
        (expected,) = oracle.run(file, [case.inputs])
        actual = as_tuple(way(tfl2jax.load(file), case.inputs))
        if way is through_predict:  # It drops a leading axis of size 1.
            actual = tuple(
                x[None] if x.ndim < y.ndim else x for x, y in zip(actual, expected, strict=True)
            )
        assert_agree(actual, expected, exact=kind.startswith("q"))

    check()
