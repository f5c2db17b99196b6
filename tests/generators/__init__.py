"""Random one-op models, by op family."""

from generators import (  # noqa: F401
    convolution,
    custom,
    elementwise,
    indexing,
    poses,
    recurrent,
    reductions,
    shapes,
    signals,
    subgraphs,
    text,
)
from generators.drawing import GENERATORS, ORACLES, Draw, is_exact, is_modelled, seeds

__all__ = ["GENERATORS", "ORACLES", "Draw", "is_exact", "is_modelled", "seeds"]
