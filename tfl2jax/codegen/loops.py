"""Generators that open loops, yield once inside them, and close them."""

from collections.abc import Iterator, Sequence

from tfl2jax.codegen.assembly import Function, Value, literal

Index = Value | int


def origins(code: Function, shape: Sequence[int], extents: Sequence[int]) -> Iterator[list[Index]]:
    """Of tiles. The last along an axis overlaps its neighbour, so no code handles remainders."""
    if not shape:
        yield []
        return
    size, extent = shape[0], extents[0]
    with code.loop(-(-size // extent)) as index:
        start = index if isinstance(index, int) else code.binary("mul nuw nsw", index, extent)
        if size % extent and isinstance(start, Value):
            start = code.intrinsic("umin", start, literal(size - extent))
        for inner in origins(code, shape[1:], extents[1:]):
            yield [start, *inner]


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


def plus(code: Function, a: Index, b: Index) -> Index:
    if isinstance(a, Value):
        return code.binary("add nuw nsw", a, b) if b else a
    return plus(code, b, a) if isinstance(b, Value) else a + b
