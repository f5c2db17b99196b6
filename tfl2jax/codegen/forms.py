"""A step without its data. A kernel is emitted from nothing else, so equal forms share one."""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tfl2jax.codegen.expressions import Bounds, Expr, Product
from tfl2jax.codegen.schedule import Reduction, Step
from tfl2jax.codegen.views import Access, Buffer


@dataclass(eq=False)
class Slot(Buffer):
    """Whatever one of a kernel's pointers points at. The first is to its small constants."""

    pointer: int = 0


@functools.cache
def slot(role: Any, dtype: np.dtype[Any], pointer: int) -> Slot:
    return Slot(role, dtype, size=0, pointer=pointer)


class Bundled(NamedTuple):
    """Stands for a scalar or a table among the small constants."""

    start: int
    """In bytes."""
    size: int
    dtype: np.dtype[Any]
    pointer: int = 0
    """A large table has one of its own."""


class Term(NamedTuple):
    """The fields of an `Expr`, with its operands as the places of earlier terms."""

    op: str
    dtype: np.dtype[Any]
    bounds: Bounds
    operands: tuple[int, ...]
    access: Access | None
    value: Any
    product: Product | None


class Form(NamedTuple):
    terms: tuple[Term, ...]
    destination: Access
    reduction: Reduction | None

    def step(self) -> Step:
        built: list[Expr] = []
        for op, dtype, bounds, places, *rest in self.terms:
            operands = tuple(built[place] for place in places)
            built.append(Expr(op, dtype, bounds, operands, *rest))  # type: ignore[arg-type]
        return Step(built[-1], self.destination, self.reduction)
