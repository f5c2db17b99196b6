"""What a step's kernel is given. Scales are operands too, so layers of one shape share code."""

from collections.abc import Hashable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tfl2jax.codegen import expressions
from tfl2jax.codegen.expressions import Expr
from tfl2jax.codegen.schedule import Step
from tfl2jax.codegen.views import Buffer

ALIGNMENT = 64
_LARGEST_BUNDLED = 2**18
"""A larger constant stays an array of its own, which programs for other shapes can share."""


def key_of(x: Expr) -> Hashable:
    """Of a scalar or a table."""
    return x.value.dtype, x.value.tobytes()


class Operands:
    """The first pointer is to the step's small constants, and the others are into its buffers."""

    def __init__(self, step: Step):
        self.constants = bytearray()
        self.offsets: dict[Hashable, int] = {}
        """In bytes, by `Buffer` or by `key_of`."""
        self.starts: dict[Buffer, int] = {}
        """The element that each buffer's pointer points at."""
        for buffer, view, shifts in (step.destination, *step.sources):
            low, high = view.reach
            for table in shifts:
                low, high = low + table.buffer.extremes[0], high + table.buffer.extremes[1]
            assert 0 <= low <= high < buffer.size, "generated code checks no bounds"
            if buffer.data is not None and buffer.nbytes <= _LARGEST_BUNDLED:
                self._bundle(buffer, buffer.data, ALIGNMENT)
            else:
                self.starts.setdefault(buffer, view.offset)
        for x in expressions.in_order(step.value):
            if x.value is not None:
                self._bundle(key_of(x), np.asarray(x.value), 8 if x.op == "scalar" else ALIGNMENT)
        self.constants += bytes(-len(self.constants) % ALIGNMENT)
        self.size = len(self.constants)

    def _bundle(self, key: Hashable, values: NDArray[Any], alignment: int) -> None:
        if key not in self.offsets:
            self.constants += bytes(-len(self.constants) % alignment)
            self.offsets[key] = len(self.constants)
            self.constants += values.tobytes()
