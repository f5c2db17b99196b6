"""How a hybrid op quantizes its float operand, anew for each call.

The default follows LiteRT's vector routines, which its reference kernels use too on x86.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from tfl2jax.arrays import Array, traced_once
from tfl2jax.quant.encoding import true_divide, unfused, without_gradient
from tfl2jax.quant.fixed_point import in_vectors, round_away
from tfl2jax.quant.floats import narrowed, quotient


class Group(NamedTuple):
    """Values that share one scale and zero point."""

    codes: Array
    scale: Array
    zero_point: Any


def quantize_group(x: Array, *, asymmetric: bool) -> Group:
    x = without_gradient(x)
    return _asymmetric(x) if asymmetric else Group(*_symmetric(x), zero_point=0)


@traced_once
def _symmetric(x: Array) -> tuple[Array, Array]:
    reach = abs(x).max()
    reach = jnp.where(reach == 0, np.float32(127), reach)
    codes = _rounded(x * true_divide(np.float32(127), reach)).clip(-127, 127)
    return codes.astype(np.int8), true_divide(reach, 127)


@traced_once
def _asymmetric(x: Array) -> Group:
    low, high = jnp.minimum(x.min(), 0), jnp.maximum(x.max(), 0)
    with jax.enable_x64(True):
        # A range that is symmetric about zero puts the zero point on a tie.
        span = jnp.where(low == high, np.float32(255), high - low).astype(np.float64)
        step = quotient(span, np.float64(255))
        below, above = (quotient(end.astype(np.float64), step) for end in (low, high))
        nudged = jnp.where(128 - below < 127 + above, -128 - below, 127 - above)
        zero_point = round_away(nudged.clip(-128, 127)).astype(np.int32)
        scale = narrowed(step, x.dtype)
    codes = _rounded(x * true_divide(np.float32(1), scale)) + zero_point
    return Group(codes.clip(-128, 127).astype(np.int8), scale, zero_point)


def _rounded(x: Array) -> Array:
    """Whole vectors of eight add a half and truncate, which takes 0.49999997 to 1."""
    x = unfused(x)
    nudged = x + jnp.where(x < 0, np.float32(-0.5), np.float32(0.5))
    return in_vectors(8, nudged, round_away(x)).astype(np.int32)


def quantize_group_to_even(x: Array, *, asymmetric: bool) -> Group:
    """XNNPACK's way, which is all in float32, and asymmetric whatever the op asks for."""
    return _to_even(without_gradient(x))


@traced_once
def _to_even(x: Array) -> Group:
    low, high = jnp.minimum(x.min(), 0), jnp.maximum(x.max(), 0)
    gain = true_divide(np.float32(255), jnp.where(low == high, np.float32(255), high - low))
    below, above = unfused(low * gain), unfused(high * gain)
    nudged = jnp.where((below - 128) + (above + 127) > 0, -128 - below, 127 - above)
    zero_point = jnp.rint(nudged.clip(-128, 127)).astype(np.int32)
    codes = (jnp.rint(x * gain).astype(np.int32) + zero_point).clip(-128, 127)
    return Group(codes.astype(np.int8), true_divide(np.float32(1), gain), zero_point)
