"""Float operations as C++ has them, where those of JAX or XLA give something else."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tfl2jax.arrays import Array, is_traced, namespace, traced_once


def is_float(x: Array) -> bool:
    return bool(jnp.issubdtype(x.dtype, jnp.floating))


@traced_once
def larger(a: Array, b: Array) -> Array:
    """`a`, unless `b` is above it. So a NaN is kept on the left, and passed over on the right."""
    return namespace(a, b).where(a < b, b, a)


@traced_once
def smaller(a: Array, b: Array) -> Array:
    """`a`, unless `b` is below it."""
    return namespace(a, b).where(b < a, b, a)


def without_nan(x: Array, substitute: Any) -> Array:
    return namespace(x).where(x == x, x, x.dtype.type(substitute)) if is_float(x) else x


def finite_extremes(dtype: np.dtype[Any]) -> tuple[Any, Any]:
    info = jnp.finfo(dtype) if jnp.issubdtype(dtype, jnp.floating) else jnp.iinfo(dtype)
    return dtype.type(info.min), dtype.type(info.max)


def narrowed(wide: Array, dtype: np.dtype[Any]) -> Array:
    """A float64 result in a narrower type.

    For a GPU, a bare cast would be dropped if another widened it again, and would let LLVM do the
    last step in float32, which is approximate there.
    """
    if namespace(wide) is not np and dtype != np.float64:
        wide = lax.reduce_precision(wide, exponent_bits=11, mantissa_bits=23)
    return wide.astype(dtype)


def quotient(a: Array, b: Array) -> Array:
    """A correctly rounded `a / b`, for floats of one type.

    XLA multiplies by the reciprocal of a constant or broadcast divisor, which rounds twice: it
    makes 41 / 41 less than 1. On a GPU it approximates every float32 division.
    """
    return (_traced_quotient if is_traced(a, b) else _quotient)(a, b)


def _quotient(a: Array, b: Array) -> Array:
    with jax.enable_x64(True):
        if a.dtype == np.float64:
            # Where the sum is NaN so is the quotient, but now the divisor depends on both.
            return a / namespace(a, b).where((total := a + b) == total, b, total)
        # In float64 the error is too small to move the result across a rounding boundary.
        return narrowed(a.astype(np.float64) / b.astype(np.float64), a.dtype)


_traced_quotient = jax.custom_jvp(_quotient)


@_traced_quotient.defjvp
def _quotient_tangent(operands: tuple[Array, Array], tangents: tuple[Array, Array]) -> Any:
    """Derivatives stay in the operands' type, so that they need no 64-bit mode."""
    (a, b), (da, db) = operands, tangents
    with jax.numpy_rank_promotion("allow"):
        result = _traced_quotient(a, b)
        return result, (da - result * db) / b


def root(x: Array) -> Array:
    """A correctly rounded square root, where XLA:GPU approximates."""
    return (_traced_root if is_traced(x) else _root)(x)


def _root(x: Array) -> Array:
    with jax.enable_x64(True):
        return narrowed(namespace(x).sqrt(x.astype(np.float64)), x.dtype)


_traced_root = jax.custom_jvp(_root)
_traced_root.defjvps(lambda tangent, result, _: tangent / (2 * result))
