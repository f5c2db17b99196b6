"""How products and convolutions are computed on each platform.

A strategy never changes an integer result.
"""

import jax
import numpy as np

from tfl2jax.kernels.cpu import CpuKernels
from tfl2jax.kernels.portable import Factor, Finish, Kernels, per_channel, unchanged
from tfl2jax.kernels.windows import Window


def _has_avx512() -> bool:
    found = np.show_config(mode="dicts")["SIMD Extensions"].get("found", ())
    return any(name.startswith(("AVX512", "X86_V4")) for name in found)


PORTABLE = Kernels()
TUNED_CPU = CpuKernels(lanes=16 if _has_avx512() else 8, joins_rows=jax.__version_info__ >= (0, 12))

__all__ = [
    "PORTABLE",
    "TUNED_CPU",
    "CpuKernels",
    "Factor",
    "Finish",
    "Kernels",
    "Window",
    "per_channel",
    "unchanged",
]
