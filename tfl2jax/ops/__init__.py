"""What each op means. Importing a family registers its rules."""

from tfl2jax.ops import (  # noqa: F401
    activations,
    binary,
    circle,
    comparisons,
    control_flow,
    conversions,
    convolution,
    custom,
    data_dependent,
    detection,
    images,
    indexing,
    integer_lstm,
    layout,
    lstm,
    mediapipe,
    normalization,
    padding,
    pooling,
    products,
    random,
    ranking,
    recurrent,
    reductions,
    shapes,
    signals,
    slicing,
    unary,
    variables,
    windowed,
)
from tfl2jax.ops.registry import RULES, Rule, find_rule, rules_for

__all__ = ["RULES", "Rule", "find_rule", "rules_for"]
