"""Random one-op models, by op family."""

from generators import (  # noqa: F401
    convolution,
    custom,
    elementwise,
    indexing,
    recurrent,
    reductions,
    shapes,
    subgraphs,
)
from generators.drawing import GENERATORS, Draw, is_exact, seeds

__all__ = ["GENERATORS", "Draw", "is_exact", "seeds"]
