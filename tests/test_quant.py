"""The rounding conventions, against their definitions in unbounded integers."""

from fractions import Fraction

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tfl2jax.quant import Encoding, fixed_point, rounding

words = st.one_of(st.integers(-(2**31), 2**31 - 1), st.sampled_from([-(2**31), 2**31 - 1, 0, -1]))
scales = st.one_of(st.floats(2.0**-34, 8.0), st.integers(-32, 2).map(lambda power: 2.0**power))


def on_host_and_jitted(function, *arrays):
    host, jitted = function(*arrays), jax.jit(function)(*arrays)
    assert host.dtype == jitted.dtype == np.int32
    assert host.tolist() == jitted.tolist()
    return host.tolist()


def away(fraction):
    return int(abs(fraction) + Fraction(1, 2)) * (-1 if fraction < 0 else 1)


def twice_by_definition(x, scale):
    mantissa, exponent = map(int, fixed_point.split_multiplier(scale))
    first = ((x << max(exponent, 0)) * mantissa + 2**30) >> 31
    return away(Fraction(first, 2 ** max(-exponent, 0)))


@given(words, words.filter(lambda b: b > -(2**31)))
def test_multiply_sends_ties_up(a, b):
    assert on_host_and_jitted(fixed_point.multiply, np.int32([a]), np.int32([b])) == [
        (a * b + 2**30) >> 31
    ]


@given(words, st.integers(0, 31))
def test_shift_right_sends_ties_away_from_zero(x, bits):
    values = [x, (x >> bits << bits) + (1 << bits >> 1)]
    shifted = on_host_and_jitted(fixed_point.shift_right, np.int32(values), np.int32([bits] * 2))
    assert shifted == [away(Fraction(value, 2**bits)) for value in values]


@given(scales, st.sampled_from([2**8, 2**24, 2**27]), st.booleans())
def test_a_promise_changes_no_result_that_is_kept(scale, limit, rectified):
    ties = np.round((np.arange(-20, 20)[:, None] + 0.5) / scale) + np.arange(-2, 3)
    anywhere = np.random.default_rng(0).integers(-limit, limit, 100)
    x = np.int32(np.clip([*ties.ravel(), *anywhere, limit, -limit], -limit, limit))
    floor = 0 if rectified else -(2**31)
    expected = [max(twice_by_definition(value, scale), floor) for value in x.tolist()]
    for promise in (rounding.NO_PROMISE, rounding.Promise(limit, rectified)):
        assert np.maximum(rounding.twice(x, scale, promise=promise), floor).tolist() == expected


@given(scales, st.lists(words.filter(lambda x: x > -(2**31)), min_size=1))
def test_wide_sums_that_fit_a_word_round_as_any_others(scale, values):
    ties = np.round((np.arange(-20, 20)[:, None] + 0.5) / scale) + np.arange(-2, 3)
    x = np.int64(np.clip([*ties.ravel(), *values], 1 - 2**31, 2**31 - 1))
    promised = rounding.by_15_bits(x, scale, promise=rounding.Promise(2**31 - 1))
    assert promised.tolist() == rounding.by_15_bits(x, scale).tolist()


def test_float64_rounding_differs_from_double_rounding_on_ties():
    x = np.int32([-3, -1, 1, 3, 5])
    assert on_host_and_jitted(lambda x: rounding.in_float64(x, 0.5), x) == [-2, -1, 1, 2, 3]
    assert on_host_and_jitted(lambda x: rounding.twice(x, 0.5), x) == [-1, 0, 1, 2, 3]


@pytest.mark.parametrize("scale", [0.1, 0.0173, 3.3])
def test_quantizing_divides_exactly_under_jit_and_vmap(scale):
    encoding = Encoding(np.dtype(np.int16), float(np.float32(scale)))
    ties = np.float32((np.arange(-30000, 30000) + 0.5) * encoding.scale)
    x = np.concatenate([ties, np.nextafter(ties, 0)])
    quotients = (x / np.float32(scale)).astype(np.float64)
    expected = np.trunc(quotients + np.copysign(0.5, quotients))
    quantize = jax.jit(jax.vmap(lambda x: encoding.quantize(x, saturate=True)))
    np.testing.assert_array_equal(quantize(x.reshape(4, -1)).ravel(), expected)
