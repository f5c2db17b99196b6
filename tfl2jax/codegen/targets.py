"""What differs from one kind of CPU to the next."""

import functools
import sys
from collections.abc import Set
from dataclasses import dataclass, replace

import llvmlite.binding as llvm

from tfl2jax.codegen import matrices


@dataclass(frozen=True)
class Target:
    """Instructions go by the names of LLVM's intrinsics."""

    name: str
    features: frozenset[str]
    lanes: int
    """How many 32-bit values a vector holds."""
    registers: int
    narrow_words: str
    """Two vectors of int32 to one of int16, saturating, in turns of 128 bits."""
    narrow_halves: str
    """The same from int16 to uint8."""
    multiply_pairs: str
    """Sums of two int16 products."""
    shuffle_bytes: str
    """Looks bytes up among 16, in each 128 bits, and gives zero for a negative one."""
    dot_pairs: str | None = None
    """The same, added to a third vector."""
    dot_bytes: str | None = None
    """Adds sums of four uint8 by int8 products. Without it, 8-bit factors are widened to int16."""
    multiply_byte_pairs: str | None = None
    """Sums of two uint8 by int8 products, in int16. Without `dot_bytes`, low-bit weights use it."""
    permute_bytes: str | None = None
    """Looks bytes up in a table of two vectors."""
    directed_fma: str | None = None
    """A multiply-add that names its own direction of rounding."""
    directed_to_integer: str | None = None
    """A conversion that does."""
    has_matrix_unit: bool = False


AVX2 = Target(
    "avx2",
    frozenset(["avx2", "fma", "f16c", "bmi2"]),
    lanes=8,
    registers=16,
    narrow_words="x86.avx2.packssdw",
    narrow_halves="x86.avx2.packuswb",
    multiply_pairs="x86.avx2.pmadd.wd",
    shuffle_bytes="x86.avx2.pshuf.b",
    multiply_byte_pairs="x86.avx2.pmadd.ub.sw",
)
AVX512 = Target(
    "avx512",
    AVX2.features | {"avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl", "avx512vnni"},
    lanes=16,
    registers=32,
    narrow_words="x86.avx512.packssdw.512",
    narrow_halves="x86.avx512.packuswb.512",
    multiply_pairs="x86.avx512.pmaddw.d.512",
    shuffle_bytes="x86.avx512.pshuf.b.512",
    dot_pairs="x86.avx512.vpdpwssd.512",
    dot_bytes="x86.avx512.vpdpbusd.512",
    directed_fma="x86.avx512.vfmadd.ps.512",
    directed_to_integer="x86.avx512.mask.cvtps2dq.512",
)
AVX512_VBMI = replace(
    AVX512,
    name="avx512-vbmi",
    features=AVX512.features | {"avx512vbmi"},
    permute_bytes="x86.avx512.vpermi2var.qi.512",
)
AMX = replace(
    AVX512_VBMI,
    name="amx",
    features=AVX512_VBMI.features | {"amx-tile", "amx-int8"},
    has_matrix_unit=True,
)
TARGETS = AMX, AVX512_VBMI, AVX512, AVX2
"""The best comes first."""


@functools.cache
def host_features() -> Set[str]:
    found = {name for name, is_present in llvm.get_host_cpu_features().items() if is_present}
    is_usable = "amx-tile" in found and sys.platform == "linux" and matrices.is_permitted()
    return found if is_usable else found - {"amx-tile"}


def best() -> Target | None:
    """The runtime is only written, and tested, for Linux."""
    usable = (target for target in TARGETS if target.features <= host_features())
    return next(usable, None) if sys.platform == "linux" else None
