"""Intel's matrix unit, AMX: eight registers of up to 16 rows of 64 bytes.

Four hold sums, two hold pixels' terms, and two hold weights. LLVM does not allocate them here.
"""

import contextlib
import ctypes
import functools
import itertools
import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tfl2jax.codegen.assembly import Function, Value, literal, literals
from tfl2jax.codegen.expressions import WORD_BYTES

MOST_ROWS, SIDE = 16, 2
"""A tile of a product has up to `SIDE` registers of pixels, and as many blocks of outputs."""
_ROW_BYTES = 64
_TERMS, _WEIGHTS = SIDE * SIDE, SIDE * SIDE + SIDE
"""The first register of each kind, after those of the sums."""
_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA = 158, 0x1023, 18


@functools.cache
def is_permitted() -> bool:
    """Linux lets a process use these registers once it has asked."""
    return not ctypes.CDLL(None).syscall(_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA)


@dataclass(frozen=True)
class Unit:
    _code: Function
    _rows: int
    _spilled: Value

    def clear(self, groups: int, blocks: int) -> None:
        for group, block in itertools.product(range(groups), range(blocks)):
            self._code.inline(f"tilezero %tmm{group * SIDE + block}")

    def multiply(self, terms: Sequence[Value], stride: int, weights: Sequence[Value]) -> None:
        """From the first row of each group of pixels, and of each block of weights."""
        for group, first in enumerate(terms):
            self._load(_TERMS + group, first, stride)
            for block, address in enumerate(weights):
                if group == 0:
                    self._load(_WEIGHTS + block, address, _ROW_BYTES)
                registers = _WEIGHTS + block, _TERMS + group, group * SIDE + block
                self._code.inline("tdpbusd %tmm{}, %tmm{}, %tmm{}".format(*registers))

    def _load(self, register: int, address: Value, stride: int) -> None:
        self._code.inline(f"tileloadd ($0,$1), %tmm{register}", address, literal(stride))

    def spill(self, groups: int, blocks: int) -> Value:
        """Where the sums then lie, as `[pixel, output]`."""
        code, stride = self._code, blocks * _ROW_BYTES
        for group, block in itertools.product(range(groups), range(blocks)):
            address = code.at(self._spilled, group * self._rows * stride + block * _ROW_BYTES)
            code.inline(f"tilestored %tmm{group * SIDE + block}, ($0,$1)", address, literal(stride))
        return self._spilled


@contextlib.contextmanager
def configured(code: Function, rows: int, words: int) -> Iterator[Unit]:
    """For so many pixels in a register, and so many words of terms at a time."""
    sums, terms, weights = (rows, _ROW_BYTES), (rows, words * WORD_BYTES), (words, _ROW_BYTES)
    heights, widths = zip(*[sums] * SIDE**2, *[terms] * SIDE, *[weights] * SIDE, strict=True)
    settings = struct.pack("<B15x8H16x8B8x", 1, *widths, *heights)
    memory = code.do(f"alloca [{SIDE**2 * MOST_ROWS * _ROW_BYTES} x i8], align 64", "ptr")
    code.store(literals(struct.unpack("<16i", settings)), memory)
    code.inline("ldtilecfg ($0)", memory)
    yield Unit(code, rows, memory)
    code.inline("tilerelease")
