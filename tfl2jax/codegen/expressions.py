"""What a kernel computes for each element: a graph of operations on loads and constants.

Integers of up to 32 bits are all held as int32. Each expression knows bounds on its values, which
is what lets a cast or a clamp disappear.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tfl2jax.codegen.views import Access, Shape, View, constant_access, values_at
from tfl2jax.limits import ceil_div

BOOL, INT32, INT64, FLOAT16, FLOAT32, FLOAT64 = map(np.dtype, "? i4 i8 f2 f4 f8".split())
Bounds = tuple[Any, Any]
"""The lowest and the highest value. A float with an infinite bound may also be NaN."""

ANYTHING: Bounds = -math.inf, math.inf
BYTE: Bounds = 0, 255
WORD_BYTES, WORD_BITS = 4, 32


def lane_type(dtype: np.dtype[Any]) -> np.dtype[Any]:
    if dtype.kind == "b" or dtype.itemsize >= WORD_BYTES:
        return dtype
    return FLOAT32 if dtype.kind == "f" else INT32


def bounds_of(dtype: np.dtype[Any]) -> Bounds:
    if dtype.kind in "fb":
        return ANYTHING if dtype.kind == "f" else (0, 1)
    lowest = -(1 << 8 * dtype.itemsize - 1) if dtype.kind == "i" else 0
    return lowest, lowest + (1 << 8 * dtype.itemsize) - 1


@dataclass(frozen=True)
class Product:
    """Sums of products, for each position and output. Both views have the shape of the sums."""

    x: Access
    """Where the terms of each sum start."""
    taps: View
    """From there, the terms. Along the last axis they lie side by side."""
    weights: Access
    """As `[block of outputs, word of terms, output, term]`. They may be narrower than `x`."""
    bits: int = 0
    """Of each weight, if several share a byte. Then a run of integers can be summed in int16."""
    scales: Access | None = None
    """As `[block of outputs, run, output]`, in float32 or as the bits of float16."""
    zero_points: Access | None = None
    """Of integer weights that floats are multiplied by. One for each output, in float32."""

    @property
    def shape(self) -> Shape:
        return self.x.view.shape

    @property
    def accesses(self) -> list[Access]:
        return [self.x, self.weights, *filter(None, [self.scales, self.zero_points])]

    def with_accesses(self, change: Callable[[Access], Access]) -> "Product":
        others = (each and change(each) for each in (self.scales, self.zero_points))
        return Product(change(self.x), self.taps, change(self.weights), self.bits, *others)

    @property
    def grouping_axes(self) -> int:
        """After so many axes, all positions have the same weights."""
        strides = self.weights.view.strides[:-1]
        return max((axis + 1 for axis, stride in enumerate(strides) if stride), default=0)

    @property
    def word(self) -> int:
        """How many terms one lane multiplies at a time."""
        return WORD_BYTES // self.x.buffer.dtype.itemsize

    @property
    def words_in_a_run(self) -> int:
        return ceil_div(self.taps.shape[-1], self.word)

    @property
    def takes_whole_runs(self) -> bool:
        return bool(self.bits or self.scales)

    @property
    def sums_runs_apart(self) -> bool:
        return self.takes_whole_runs and self.word > 1

    @property
    def has_zero_point_word(self) -> bool:
        """Whether each run ends in four copies of its zero point, which scales leave no other way
        to subtract exactly."""
        return bool(self.bits and self.scales)

    @property
    def weighted_words(self) -> int:
        """Of a run."""
        return self.words_in_a_run - self.has_zero_point_word


@dataclass(eq=False, slots=True)
class Expr:
    op: str
    dtype: np.dtype[Any]
    bounds: Bounds
    operands: tuple["Expr", ...] = ()
    access: Access | None = None
    """What a "load" reads."""
    value: Any = None
    """A "scalar", or the table of a lookup."""
    product: Product | None = None
    """The one whose "sums" it is or uses. They are computed by the kernel that stores it."""
    depth: int = field(default=0, init=False)

    def __post_init__(self) -> None:
        for operand in self.operands:
            self.product = self.product or operand.product
            self.depth = max(self.depth, operand.depth + 1)

    @property
    def is_constant(self) -> bool:
        access = self.access
        if access is None:
            return self.op == "scalar"
        return access.buffer.role == "constant" and not access.shifts

    @property
    def values(self) -> NDArray[Any]:
        """Of a constant."""
        return np.asarray(values_at(self.access) if self.access else self.value, self.dtype)

    def with_operands(self, operands: Iterable["Expr"]) -> "Expr":
        return Expr(self.op, self.dtype, self.bounds, tuple(operands), value=self.value)

    def lies_in(self, bounds: Bounds) -> bool:
        return bool(bounds[0] <= self.bounds[0] and self.bounds[1] <= bounds[1])


def scalar(value: Any, dtype: np.dtype[Any]) -> Expr:
    number = dtype.type(value)
    is_bounded = math.isfinite(number)
    return Expr("scalar", dtype, (number.item(),) * 2 if is_bounded else ANYTHING, value=number)


def constant(array: NDArray[Any], shape: Shape) -> Expr:
    """The array, broadcast to a shape."""
    dtype = lane_type(array.dtype)
    if array.size == 1:
        return scalar(array.reshape(())[()], dtype)
    low, high = array.min().item(), array.max().item()
    if low == high and (low or dtype.kind != "f"):  # Zeros may differ in their signs.
        return scalar(low, dtype)
    bounds = (low, high) if math.isfinite(low + high) else ANYTHING
    return load(constant_access(array, shape), bounds)


def load(access: Access, bounds: Bounds | None = None) -> Expr:
    stored = access.buffer.dtype
    return Expr("load", lane_type(stored), bounds or bounds_of(stored), access=access)


def shape_of(operands: Iterable[Expr]) -> Shape:
    """Of some constants. Scalars fit any."""
    return next((x.access.view.shape for x in operands if x.access), ())


def in_order(*roots: Expr) -> list[Expr]:
    """Each expression that these depend on, once, after its operands."""
    found: dict[Expr, None] = {}

    def visit(x: Expr) -> None:
        if x not in found:
            for operand in x.operands:
                visit(operand)
            found[x] = None

    for root in roots:
        visit(root)
    return list(found)


def accesses(*roots: Expr) -> list[Access]:
    return [x.access for x in in_order(*roots) if x.access]


def with_accesses(
    root: Expr, change: Callable[[Access], Access], *, with_factors: bool = False
) -> Expr:
    new: dict[Expr, Expr] = {}
    for x in in_order(root):
        if x.access:
            new[x] = Expr(x.op, x.dtype, x.bounds, access=change(x.access))
        elif with_factors and x.product and x.op == "sums":
            new[x] = Expr(x.op, x.dtype, x.bounds, product=x.product.with_accesses(change))
        else:
            new[x] = x.with_operands(map(new.__getitem__, x.operands)) if x.depth else x
    return new[root]


def moved(root: Expr, move: Callable[[View], View]) -> Expr:
    return with_accesses(root, lambda access: access.moved(move))


def union(bounds: Sequence[Bounds]) -> Bounds:
    return min(low for low, _ in bounds), max(high for _, high in bounds)
