"""Generators that open loops, yield once inside them, and close them."""

from collections.abc import Iterator, Sequence

from tfl2jax import threads
from tfl2jax.codegen.assembly import Function, Value, literal
from tfl2jax.limits import ceil_div

Index = Value | int


WHOLE = 2**20
"""A kernel's share of its step starts and ends at some parts of this."""


def counts_of(shape: Sequence[int], extents: Sequence[int]) -> list[int]:
    return list(map(ceil_div, shape, extents))


def best_to_share(counts: Sequence[int]) -> int:
    """Which of some nested loops threads should split: the outermost that is long enough.

    That tends to be the same from step to step, so that rows stay in one core's cache.
    """
    enough = 3 * threads.core_count()
    return max(range(len(counts)), key=lambda axis: min(counts[axis], enough))


def share(code: Function, count: int) -> Iterator[Index]:
    """This call's part of a loop. Each of a kernel's stores lies in exactly one such loop."""
    scaled = (code.binary("mul nuw nsw", end, count) for end in code.parameters[1:])
    first, stop = (code.binary("lshr", end, WHOLE.bit_length() - 1) for end in scaled)
    has_any = code.binary("icmp ult", first, stop)
    with code.provided(has_any), code.loop(1 if count == 1 else stop, first=first) as index:
        yield index


def _all(code: Function, count: int) -> Iterator[Index]:
    with code.loop(count) as index:
        yield index


def origins(
    code: Function, shape: Sequence[int], extents: Sequence[int], shared_axis: int = -1
) -> Iterator[list[Index]]:
    """Of tiles. The last along an axis overlaps its neighbour, so no code handles remainders."""
    if not shape:
        yield []
        return
    size, extent = shape[0], extents[0]
    for index in (share if shared_axis == 0 else _all)(code, ceil_div(size, extent)):
        start = times(code, index, extent)
        if size % extent and isinstance(start, Value):
            start = code.intrinsic("umin", start, literal(size - extent))
        for inner in origins(code, shape[1:], extents[1:], shared_axis - 1):
            yield [start, *inner]


def shared_origins(
    code: Function, shape: Sequence[int], extents: Sequence[int]
) -> Iterator[list[Index]]:
    return origins(code, shape, extents, best_to_share(counts_of(shape, extents)))


def carrying(code: Function, counts: Sequence[int], carried: list[Value]) -> Iterator[list[Index]]:
    """Indices, of loops that hand some values on."""
    if not counts:
        yield []
        return
    with code.loop(counts[0], carried) as index:
        for inner in carrying(code, counts[1:], carried):
            yield [index, *inner]


def advanced(
    code: Function, start: Value, strides: Sequence[int], indices: Sequence[Index], scalar: str
) -> Value:
    for index, stride in zip(indices, strides, strict=True):
        if isinstance(index, int):
            start = code.at(start, index * stride, scalar)
        elif stride:
            start = code.at(start, code.binary("mul nsw", index, stride), scalar)
    return start


def times(code: Function, index: Index, factor: int) -> Index:
    return index * factor if isinstance(index, int) else code.binary("mul nuw nsw", index, factor)


def plus(code: Function, a: Index, b: Index) -> Index:
    if isinstance(a, Value):
        return code.binary("add nuw nsw", a, b) if b else a
    return plus(code, b, a) if isinstance(b, Value) else a + b
