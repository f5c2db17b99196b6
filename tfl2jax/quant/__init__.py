"""Integer arithmetic on quantized values. Knows no graph."""

from tfl2jax.quant.encoding import Activation, Blocks, Encoding, Quantized
from tfl2jax.quant.output import Output
from tfl2jax.quant.profiles import PROFILES, Profile
from tfl2jax.quant.rounding import Rounding

__all__ = [
    "PROFILES",
    "Activation",
    "Blocks",
    "Encoding",
    "Output",
    "Profile",
    "Quantized",
    "Rounding",
]
