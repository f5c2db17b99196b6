"""The ops that only Circle has."""

import jax.numpy as jnp
from jax import lax

from tfl2jax.arrays import Array
from tfl2jax.ops.normalization import standardized
from tfl2jax.ops.registry import op
from tfl2jax.quant import Output


@op("INSTANCE_NORM", "T, T, T -> T", T="float32")
def instance_norm(x: Array, gamma: Array, beta: Array, *, epsilon: float, to: Output) -> Array:
    """Rank 4 is `[batch, height, width, channels]`, but rank 3 is `[batch, channels, length]`."""
    axes, shape = ((2,), (-1, 1)) if x.ndim == 3 else ((1, 2), (-1,))
    standard = standardized(x, axes, epsilon)
    return to.activation(gamma.reshape(shape) * standard + beta.reshape(shape))


@op("RMS_NORM", "T, T, T? -> T", T="float32")
def rms_norm(x: Array, gamma: Array, beta: Array | None, *, epsilon: float) -> Array:
    scaled = gamma * (x * lax.rsqrt((x * x).mean(axis=-1, keepdims=True) + epsilon))
    return scaled if beta is None else scaled + beta


@op("ROPE", "T, T, T -> T", T="float32", only={"mode": ["GPT_NEOX"]})
def rotate(x: Array, sin: Array, cos: Array) -> Array:
    """Tables of several rows broadcast over the positions; upstream applies only their first."""
    front, back = jnp.split(x, 2, axis=-1)
    return x * cos + jnp.concatenate([-back, front], axis=-1) * sin
