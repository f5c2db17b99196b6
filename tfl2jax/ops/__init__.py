"""What each op means. Importing a family registers its rules."""

from tfl2jax.ops import (  # noqa: F401
    activations,
    comparisons,
    control_flow,
    conversions,
    convolution,
    elementwise,
    pooling,
    reductions,
    shapes,
    variables,
)
from tfl2jax.ops.registry import RULES, Rule, find_rule

__all__ = ["RULES", "Rule", "find_rule"]
