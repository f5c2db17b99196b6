"""Loads and stores vectors whose lanes lie at fixed offsets. Nothing outside those is written."""

import functools
from collections.abc import Iterator, Sequence

from tfl2jax.codegen.assembly import Function, Value, literal, literals, overload
from tfl2jax.codegen.targets import Target

Offsets = tuple[int | None, ...]
"""In elements, for each lane. `None` is a lane that does not matter."""

_LINE_BYTES = 64
_MOST_RUNS = 4
_MOST_SPANNED = 4
"""Values that lie within so many vectors are picked from those, and others are gathered."""
_LARGEST_PIECE, _REGISTER_BITS = 64, 128
_FLOAT_BITS = {"half": 16, "float": 32, "double": 64}


class Code(Function):
    target: Target


@functools.lru_cache(4096)
def _runs(offsets: Offsets) -> list[range]:
    """The stretches of memory without gaps."""
    runs: list[range] = []
    for offset in sorted({offset for offset in offsets if offset is not None}):
        start = runs.pop().start if runs and runs[-1].stop == offset else offset
        runs.append(range(start, offset + 1))
    return runs


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def _mask(count: int, lanes: int) -> Value:
    return literals(tuple(lane < count for lane in range(lanes)), "i1")


def _bits(scalar: str) -> int:
    return _FLOAT_BITS.get(scalar) or int(scalar[1:])


def _moves_in_pieces(code: Code, scalar: str, count: int) -> bool:
    """For Arm, LLVM would take a masked or a very short vector apart, lane by lane."""
    is_whole = count == _power_of_two(count) and count * _bits(scalar) >= _LARGEST_PIECE
    return not (code.target.has_masks or is_whole)


def _pieces(bits: int) -> Iterator[tuple[int, int]]:
    """The first bit and the size of each. The largest come first, so each is a lane of its type."""
    start = 0
    while start < bits:
        size = min(_power_of_two(bits - start + 1) // 2, _LARGEST_PIECE)
        yield start, size
        start += size


def _load_pieces(code: Code, address: Value, scalar: str, count: int, lanes: int) -> Value:
    bits = max(lanes * _bits(scalar), _REGISTER_BITS)
    x = Value("i8", bits // 8, "poison")
    for start, size in _pieces(count * _bits(scalar)):
        x = code.cast("bitcast", x, f"i{size}", bits // size)
        piece = code.load(code.at(address, start // 8), x.scalar)
        x = code.pure(f"insertelement {x}, {piece}, i32 {start // size}", x.scalar, x.lanes)
    return code.shuffle(code.cast("bitcast", x, scalar, bits // _bits(scalar)), None, range(lanes))


def _store_pieces(code: Code, x: Value, address: Value, lanes: Sequence[int]) -> None:
    each = _bits(x.scalar)
    bits = max(_power_of_two(len(lanes)) * each, _REGISTER_BITS)
    x = code.shuffle(x, None, [*lanes, *[None] * (bits // each - len(lanes))])
    for start, size in _pieces(len(lanes) * each):
        whole = code.cast("bitcast", x, f"i{size}", bits // size)
        piece = code.pure(f"extractelement {whole}, i32 {start // size}", whole.scalar)
        code.store(piece, code.at(address, start // 8))


def _load_run(code: Code, address: Value, scalar: str, count: int, lanes: int) -> Value:
    if count < lanes and _moves_in_pieces(code, scalar, count):
        return _load_pieces(code, address, scalar, count, lanes)
    if count == lanes:
        return code.load(address, scalar, lanes)
    if count == _power_of_two(count):
        return code.shuffle(
            code.load(address, scalar, count), None, [*range(count), *[None] * (lanes - count)]
        )
    arguments = address, literal(1, "i32"), _mask(count, lanes), literal(0, scalar, lanes)
    return code.call(f"llvm.masked.load.{overload(scalar, lanes)}.p0", arguments, scalar, lanes)


def concatenated(code: Function, parts: Sequence[Value]) -> Value:
    """Vectors of one type, filled up to a power of two of them."""
    while len(parts) > 1:
        seconds: list[Value | None] = [*parts[1::2], None]
        parts = [
            code.shuffle(a, b, range(2 * a.lanes))
            for a, b in zip(parts[::2], seconds, strict=False)
        ]
    return parts[0]


def interleaved(code: Function, a: Value, b: Value, distance: int) -> list[Value]:
    """The first of each two runs of so many lanes, in turns from both, and then the second."""
    picks = [a.lanes * bool(lane & distance) + (lane & ~distance) for lane in range(a.lanes)]
    return [code.shuffle(a, b, [pick + half for pick in picks]) for half in (0, distance)]


def transposed(code: Function, vectors: Sequence[Value]) -> list[Value]:
    """Of a square."""
    rows = list(vectors)
    for distance in (2**power for power in range(len(rows).bit_length() - 1)):
        for n in (n for n in range(len(rows)) if not n & distance):
            rows[n], rows[n + distance] = interleaved(code, rows[n], rows[n + distance], distance)
    return rows


def prefetch(code: Function, start: Value, size: int) -> None:
    """So many bytes, into the second level of cache. They may lie anywhere."""
    for line in range(0, size, _LINE_BYTES):
        code.call(
            "llvm.prefetch.p0", [code.at(start, line), *(literal(n, "i32") for n in (0, 2, 1))]
        )


def gather(code: Function, base: Value, indices: Value, scalar: str) -> Value:
    lanes = indices.lanes
    arguments = (
        code.at(base, indices, scalar),
        literal(1, "i32"),
        literal(1, "i1", lanes),
        literal(0, scalar, lanes),
    )
    return code.call(
        f"llvm.masked.gather.{overload(scalar, lanes)}.v{lanes}p0", arguments, scalar, lanes
    )


@functools.lru_cache(4096)
def _plan(offsets: Offsets) -> tuple[list[range], int, Offsets | None] | None:
    """Which runs to load, into vectors of what length, and how to pick the lanes from those."""
    runs = _runs(offsets)
    span = range(runs[0].start, runs[-1].stop)
    if len(runs) > _MOST_RUNS or 2 * len(span) <= len(offsets):
        if len(span) > _MOST_SPANNED * len(offsets):
            return None
        runs = [span]
    is_in_place = len(runs) == 1 and all(
        at in (None, span.start + n) for n, at in enumerate(offsets)
    )
    if is_in_place:
        return runs, len(offsets), None
    width = _power_of_two(max(map(len, runs)))
    places = {at: n * width + at - run.start for n, run in enumerate(runs) for at in run}
    return runs, width, tuple(None if at is None else places[at] for at in offsets)


def load(code: Code, base: Value, start: int, offsets: Offsets, scalar: str) -> Value:
    """It may also read between the offsets, which count from `start`."""
    if (plan := _plan(offsets)) is None:
        first, last = _runs(offsets)[0].start, _runs(offsets)[-1].stop
        index_type = "i32" if max(-first, last) < 2**31 else "i64"
        indices = literals(tuple(first if at is None else at for at in offsets), index_type)
        return gather(code, code.at(base, start, scalar), indices, scalar)
    runs, width, picks = plan
    addresses = [code.at(base, start + run.start, scalar) for run in runs]
    if len(runs) == len(runs[0]) == 1:
        return code.splat(code.load(addresses[0], scalar), len(offsets))
    parts = [
        _load_run(code, at, scalar, len(run), width)
        for at, run in zip(addresses, runs, strict=True)
    ]
    return code.shuffle(concatenated(code, parts), None, picks) if picks else parts[0]


def store(code: Code, x: Value, base: Value, start: int, offsets: Offsets) -> None:
    lanes = {at: lane for lane, at in enumerate(offsets) if at is not None}
    for run in _runs(offsets):
        count, width = len(run), _power_of_two(len(run))
        picks = [*map(lanes.__getitem__, run), *[None] * (width - count)]
        address = code.at(base, start + run.start, x.scalar)
        if _moves_in_pieces(code, x.scalar, count):
            _store_pieces(code, x, address, [lanes[at] for at in run])
            continue
        part = x if picks == list(range(x.lanes)) else code.shuffle(x, None, picks)
        if count == width:
            code.store(part, address)
        else:
            name = f"llvm.masked.store.{overload(x.scalar, width)}.p0"
            code.call(name, [part, address, literal(1, "i32"), _mask(count, width)])
