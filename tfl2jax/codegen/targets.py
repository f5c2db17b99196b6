"""What differs from one kind of CPU to the next."""

import ctypes
import functools
import sys
from collections.abc import Set
from dataclasses import dataclass, replace

import llvmlite.binding as llvm

from tfl2jax.codegen import assembly, matrices

X86, ARM = "x86_64", "aarch64"
_HWCAP, _HWCAP2 = 16, 26
_ARM_FEATURES = {"neon": (_HWCAP, 1), "dotprod": (_HWCAP, 20), "i8mm": (_HWCAP2, 13)}
"""Each one's entry and bit in Linux's auxiliary vector. LLVM does not report them all."""


@dataclass(frozen=True)
class Target:
    """Instructions go by the names of LLVM's intrinsics."""

    name: str
    architecture: str
    features: frozenset[str]
    lanes: int
    """How many 32-bit values a vector holds."""
    registers: int
    narrow_words: str | None = None
    """Two vectors of int32 to one of int16, saturating, in turns of 128 bits."""
    narrow_halves: str | None = None
    """The same from int16 to uint8."""
    multiply_pairs: str | None = None
    """Sums of two int16 products."""
    dot_pairs: str | None = None
    """The same, added to a third vector."""
    dot_bytes: str | None = None
    """Adds sums of four uint8 by int8 products. Without it, 8-bit factors are widened to int16."""
    multiply_byte_pairs: str | None = None
    """Sums of two uint8 by int8 products, in int16. Without `dot_bytes`, low-bit weights use it."""
    dot_offset: int = 0
    """What `dot_bytes` first takes from each uint8: 128 if it needs int8. Biases make up for it."""
    shuffle_bytes: str | None = None
    """Looks bytes up among 16, in each 128 bits, and gives zero for a negative one."""
    permute_bytes: str | None = None
    """Looks bytes up in a table of several vectors. A target needs this or the one before."""
    doubled_high_word: str | None = None
    """The upper half of twice a product, saturating."""
    directed_fma: str | None = None
    """A multiply-add that names its own direction of rounding."""
    directed_to_integer: str | None = None
    """A conversion that does."""
    has_masks: bool = True
    """For loads and stores. Without them, part of a vector moves in pieces."""
    has_matrix_unit: bool = False
    tuning: str | None = None
    """The CPU that LLVM orders instructions for, in place of the host's."""


AVX2 = Target(
    "avx2",
    X86,
    frozenset(["avx2", "fma", "f16c", "bmi2"]),
    lanes=8,
    registers=16,
    narrow_words="x86.avx2.packssdw",
    narrow_halves="x86.avx2.packuswb",
    multiply_pairs="x86.avx2.pmadd.wd",
    shuffle_bytes="x86.avx2.pshuf.b",
    multiply_byte_pairs="x86.avx2.pmadd.ub.sw",
)
AVX_VNNI = replace(
    AVX2,
    name="avx-vnni",
    features=AVX2.features | {"avxvnni"},
    dot_pairs="x86.avx512.vpdpwssd.256",
    dot_bytes="x86.avx512.vpdpbusd.256",
)
AVX512 = Target(
    "avx512",
    X86,
    AVX2.features | {"avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"},
    lanes=16,
    registers=32,
    narrow_words="x86.avx512.packssdw.512",
    narrow_halves="x86.avx512.packuswb.512",
    multiply_pairs="x86.avx512.pmaddw.d.512",
    shuffle_bytes="x86.avx512.pshuf.b.512",
    multiply_byte_pairs="x86.avx512.pmaddubs.w.512",
    directed_fma="x86.avx512.vfmadd.ps.512",
    directed_to_integer="x86.avx512.mask.cvtps2dq.512",
)
AVX512_VNNI = replace(
    AVX512,
    name="avx512-vnni",
    features=AVX512.features | {"avx512vnni"},
    dot_pairs="x86.avx512.vpdpwssd.512",
    dot_bytes="x86.avx512.vpdpbusd.512",
)
AVX512_VBMI = replace(
    AVX512_VNNI,
    name="avx512-vbmi",
    features=AVX512_VNNI.features | {"avx512vbmi"},
    permute_bytes="x86.avx512.vpermi2var.qi.512",
)
AMX = replace(
    AVX512_VBMI,
    name="amx",
    features=AVX512_VBMI.features | {"amx-tile", "amx-int8"},
    has_matrix_unit=True,
)
DOTPROD = Target(
    "neon-dotprod",
    ARM,
    frozenset(["neon", "dotprod"]),
    lanes=4,
    registers=32,
    dot_bytes="aarch64.neon.sdot.v4i32.v16i8",
    dot_offset=128,
    permute_bytes="aarch64.neon.tbx4.v16i8",
    doubled_high_word="aarch64.neon.sqdmulh.v4i32",
    has_masks=False,
    # LLVM takes an Arm core that it does not know to run in order, and then spills the tile.
    tuning="neoverse-v2",
)
I8MM = replace(
    DOTPROD,
    name="neon-i8mm",
    features=DOTPROD.features | {"i8mm"},
    dot_bytes="aarch64.neon.usdot.v4i32.v16i8",
    dot_offset=0,
)
TARGETS = AMX, AVX512_VBMI, AVX512_VNNI, AVX512, AVX_VNNI, AVX2, I8MM, DOTPROD
"""The best comes first."""


def _arm_features() -> Set[str]:
    read = ctypes.CFUNCTYPE(ctypes.c_ulong, ctypes.c_ulong)(("getauxval", ctypes.CDLL(None)))
    return {name for name, (entry, bit) in _ARM_FEATURES.items() if read(entry) >> bit & 1}


@functools.cache
def host_features() -> Set[str]:
    if sys.platform == "linux" and assembly.host_architecture() == ARM:
        return _arm_features()
    found = {name for name, is_present in llvm.get_host_cpu_features().items() if is_present}
    is_usable = "amx-tile" in found and sys.platform == "linux" and matrices.is_permitted()
    return found if is_usable else found - {"amx-tile"}


def best() -> Target | None:
    """The runtime is only written, and tested, for Linux."""
    usable = (target for target in TARGETS if target.features <= host_features())
    return next(usable, None) if sys.platform == "linux" else None
