"""LiteRT's reference kernels, which the rules follow, and ONE's interpreter for Circle."""

from collections.abc import Sequence
from typing import Any

from tfl2jax.profiles.profile import Profile
from tfl2jax.quant.rounding import in_float64


def has_plain_weights(inputs: Sequence[Any], *_: object) -> bool:
    """Sparse and int16 weights have dense kernels of their own, with an integer multiplier."""
    return not inputs[1].sparsity and inputs[1].type != "int16"


REFERENCE = Profile("reference", is_complete=True)
REFERENCE.add("FULLY_CONNECTED", "q", has_plain_weights, narrow=in_float64, wide=in_float64)

# ONE rounds twice everywhere, and has no dense layer on int16.
CIRCLE_REFERENCE = Profile("reference", is_complete=True)
CIRCLE_REFERENCE.add("FULLY_CONNECTED", "q", has_plain_weights, wide=in_float64)
