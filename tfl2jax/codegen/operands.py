"""Splits a step into its form, and what its kernel is given. Scales are among the latter."""

import math
import sys
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from tfl2jax.codegen import expressions, forms
from tfl2jax.codegen.expressions import BOOL, BYTE, INT32, Bounds, Expr
from tfl2jax.codegen.forms import Bundled, Form, Term
from tfl2jax.codegen.schedule import BYTE_BIAS, Step
from tfl2jax.codegen.views import Access, Buffer, View, constant_access

ALIGNMENT = 64
_LARGEST_BUNDLED = 2**18
"""A larger constant stays an array of its own, which programs for other shapes can share."""
_LARGEST_BUNDLED_TABLE = 2**12


class Operands:
    """The first pointer is to the step's small constants, and the others are into its buffers."""

    def __init__(self, step: Step, tables: dict[bytes, Buffer]):
        """`tables` collects the large ones, which all steps share."""
        self._tables = tables
        self._constants = bytearray()
        self._offsets: dict[Hashable, int] = {}
        self.starts: dict[Buffer, int] = {}
        """The element that each buffer's pointer points at."""
        destination = self._access(step.destination)
        places = {x: place for place, x in enumerate(expressions.in_order(step.value))}
        terms = tuple(self._term(x, tuple(map(places.__getitem__, x.operands))) for x in places)
        self.form = Form(terms, destination, step.reduction)
        self._constants += bytes(-len(self._constants) % ALIGNMENT)
        self.size = len(self._constants)

    def take_constants(self) -> bytearray:
        constants, self._constants = self._constants, bytearray()
        self._offsets, self._tables = {}, {}
        return constants

    def _term(self, x: Expr, operands: tuple[int, ...]) -> Term:
        access = x.access and self._access(x.access)
        value = None if x.value is None else self._value(x)
        product = x.product.with_accesses(self._access) if x.product and x.op == "sums" else None
        return Term(x.op, x.dtype, _coarse_bounds(x), operands, access, value, product)

    def _access(self, access: Access) -> Access:
        buffer, view, shifts = access
        low, high = view.reach
        for table in shifts:
            low, high = low + table.buffer.extremes[0], high + table.buffer.extremes[1]
        assert 0 <= low <= high < buffer.size, "generated code checks no bounds"
        if buffer.data is not None and buffer.nbytes <= _LARGEST_BUNDLED and not buffer.is_reused:
            pointer = 0
            start = -self._bundle(buffer, buffer.data.tobytes, ALIGNMENT) // buffer.dtype.itemsize
        else:
            start = self.starts.setdefault(buffer, view.offset)
            pointer = self._pointer_to(buffer)
        view = View(view.shape, view.strides, view.offset - start)
        slot = forms.slot(buffer.role, buffer.dtype, pointer)
        return Access(slot, view, tuple(map(self._access, shifts)))

    def _pointer_to(self, buffer: Buffer) -> int:
        return 1 + list(self.starts).index(buffer)

    def _value(self, x: Expr) -> Any:
        """Zeros and booleans are part of the code. An int32 is followed by its nearest byte."""
        data = x.value.tobytes()
        if x.op == "scalar" and (x.dtype == BOOL or not any(data)):
            return x.value.item()
        if len(data) > _LARGEST_BUNDLED_TABLE:
            if (table := self._tables.get(data)) is None:
                table = self._tables[data] = constant_access(x.value, x.value.shape).buffer
            self.starts[table] = 0
            return Bundled(0, x.value.size, x.value.dtype, self._pointer_to(table))
        if x.op == "scalar" and x.dtype == INT32:
            data += bytes([min(max(x.value.item(), BYTE[0]), BYTE[1])])
        start = self._bundle((x.op, data), lambda: data, 8 if x.op == "scalar" else ALIGNMENT)
        return Bundled(start, x.value.size, np.dtype(x.value.dtype))

    def _bundle(self, key: Hashable, data: Callable[[], bytes], alignment: int) -> int:
        if key not in self._offsets:
            self._constants += bytes(-len(self._constants) % alignment)
            self._offsets[key] = len(self._constants)
            self._constants += data()
        return self._offsets[key]


def _coarse_bounds(x: Expr) -> Bounds:
    """As much of them as kernels make use of."""
    (low, high), widest = x.bounds, expressions.bounds_of(x.dtype)
    if x.dtype.kind == "f":
        return (-sys.float_info.max, sys.float_info.max) if math.isfinite(high) else widest
    least = min(low, widest[0] + 1)
    if x.op != "scalar" or x.dtype != INT32:
        return (least, widest[1]) if x.dtype == INT32 else widest
    if low == BYTE_BIAS:
        return x.bounds
    return BYTE[1] if low >= BYTE[1] else least, BYTE[0] if high <= BYTE[0] else widest[1]
