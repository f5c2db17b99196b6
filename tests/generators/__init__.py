"""Random one-op models, by op family."""

from generators import convolution, elementwise, reductions, shapes  # noqa: F401
from generators.drawing import GENERATORS, Draw

__all__ = ["GENERATORS", "Draw"]
