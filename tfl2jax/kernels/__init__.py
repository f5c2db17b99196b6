"""How products and convolutions are computed on each platform.

A strategy never changes an integer result.
"""

from tfl2jax.kernels.cpu import CpuKernels
from tfl2jax.kernels.portable import Factor, Finish, Kernels, per_channel, unchanged
from tfl2jax.kernels.windows import Window

PORTABLE = Kernels()
TUNED_CPU = CpuKernels()

__all__ = [
    "PORTABLE",
    "TUNED_CPU",
    "Factor",
    "Finish",
    "Kernels",
    "Window",
    "per_channel",
    "unchanged",
]
