"""Integer arithmetic on quantized values. Knows no graph."""

from tfl2jax.quant.encoding import Activation, Blocks, Encoding, Quantized
from tfl2jax.quant.output import Conventions, Output
from tfl2jax.quant.rounding import Rounding

__all__ = [
    "Activation",
    "Blocks",
    "Conventions",
    "Encoding",
    "Output",
    "Quantized",
    "Rounding",
]
