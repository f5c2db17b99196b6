"""The vector instructions for each operation of an expression."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tfl2jax.codegen import memory
from tfl2jax.codegen.assembly import Function, Value, literal, overload, scalar_type
from tfl2jax.codegen.expressions import BOOL, INT32, Expr, bounds_of
from tfl2jax.codegen.forms import Bundled
from tfl2jax.codegen.targets import ARM, Target

_ON_INTEGERS = {
    **{op: op for op in ("add", "sub", "mul", "and", "or", "xor", "shl")},
    **{op: f"icmp s{op}" for op in ("lt", "le", "gt", "ge")},
    "eq": "icmp eq",
    "ne": "icmp ne",
    "shr": "ashr",
}
# XLA too may fuse a product with a sum. Where that would change a code, the rules prevent it.
_ON_FLOATS = {
    **{op: f"f{op} contract" for op in ("add", "sub", "mul")},
    **{op: f"fcmp o{op}" for op in ("lt", "le", "gt", "ge", "eq")},
    "ne": "fcmp une",
    "div": "fdiv",
}
_ROW_BYTES = 16
_DOWN = literal(9, "i32")
"""Toward minus infinity, and without exceptions."""


def emit(code: Function, target: Target, x: Expr, operands: Sequence[Value]) -> Value:
    is_float = x.operands[-1].dtype.kind == "f"
    if instruction := (_ON_FLOATS if is_float else _ON_INTEGERS).get(x.op):
        return code.binary(instruction, *operands)
    match x.op:
        case "select":
            return code.select(*operands)
        case "convert":
            return _convert(code, x, *operands)
        case "half":
            return code.cast("fpext", code.cast("fptrunc", operands[0], "half"), "float")
        case "bitcast":
            return code.cast("bitcast", operands[0], scalar_type(x.dtype))
        case "min" | "max":
            may_be_nan = not math.isfinite(x.operands[1].bounds[1])
            return extremum(code, x.op, operands[0], operands[1], may_be_nan=may_be_nan)
        case "mulhi":
            return _high_word(code, target, x, operands)
        case "dot_pairs":
            return dot_pairs(code, target, *operands)
        case "fma_down":
            return _of_target(code, target.directed_fma, [*operands, _DOWN], "float", target.lanes)
        case "floor_to_integer":
            unmasked = literal(0, "i32", target.lanes), literal(-1, f"i{target.lanes}")
            arguments = [*operands, *unmasked, _DOWN]
            return _of_target(code, target.directed_to_integer, arguments, "i32", target.lanes)
        case "abs" if is_float:
            return code.intrinsic("fabs", *operands)
        case "abs" | "clz":
            return code.intrinsic("abs" if x.op == "abs" else "ctlz", operands[0], literal(0, "i1"))
    return code.intrinsic(x.op, *operands)


def _high_word(code: Function, target: Target, x: Expr, operands: Sequence[Value]) -> Value:
    may_saturate = all(factor.bounds[0] == bounds_of(INT32)[0] for factor in x.operands)
    if target.doubled_high_word and not may_saturate:
        doubled = _of_target(code, target.doubled_high_word, operands, "i32", target.lanes)
        return code.binary("ashr", doubled, 1)
    a, b = (code.cast("sext", operand, "i64") for operand in operands)
    return code.cast("trunc", code.binary("lshr", code.binary("mul", a, b), 32), "i32")


def _convert(code: Function, x: Expr, operand: Value) -> Value:
    old, new, scalar = x.operands[0].dtype, x.dtype, scalar_type(x.dtype)
    if old == BOOL:
        return code.cast("uitofp" if new.kind == "f" else "zext", operand, scalar)
    if old.kind != new.kind:
        return (
            code.cast("sitofp", operand, scalar)
            if new.kind == "f"
            else _frozen(code, code.cast("fptosi", operand, scalar))
        )
    narrowing, widening = ("fptrunc", "fpext") if new.kind == "f" else ("trunc", "sext")
    return code.cast(widening if new.itemsize > old.itemsize else narrowing, operand, scalar)


def _frozen(code: Function, x: Value) -> Value:
    """Some value, even in a lane where LLVM would be free to assume anything."""
    return code.pure(f"freeze {x}", x.scalar, x.lanes)


def nearest_integer(code: Function, x: Value) -> Value:
    name = f"llvm.lrint.{overload('i32', x.lanes)}.{overload(x.scalar, x.lanes)}"
    return code.call(name, [x], "i32", x.lanes)


def extremum(code: Function, op: str, a: Value, b: Value, *, may_be_nan: bool = True) -> Value:
    """A NaN wins. The caller may know that `b` is none."""
    if a.scalar.startswith("i"):
        return code.intrinsic(f"s{op}", a, b)
    best = code.select(code.binary("fcmp ogt" if op == "max" else "fcmp olt", b, a), b, a)
    return code.select(code.binary("fcmp uno", b, b), b, best) if may_be_nan else best


def combine(code: Function, op: str, a: Value, b: Value) -> Value:
    if op != "add":
        return extremum(code, op, a, b)
    return code.binary((_ON_INTEGERS if a.scalar.startswith("i") else _ON_FLOATS)[op], a, b)


def _of_target(
    code: Function, name: str | None, operands: Sequence[Value], scalar: str, lanes: int
) -> Value:
    assert name
    return code.call(f"llvm.{name}", operands, scalar, lanes)


def dot_bytes(code: Function, target: Target, sums: Value, x: Value, weights: Value) -> Value:
    """Adds the products of int8 weights with `x - target.dot_offset`, for uint8 `x`."""
    if target.dot_offset:
        x = code.binary("xor", code.cast("bitcast", x, "i8", 4 * target.lanes), -target.dot_offset)
    # For x86, older LLVM takes words, and newer LLVM upgrades such a call.
    form = ("i8", 4 * target.lanes) if target.architecture == ARM else ("i32", target.lanes)
    factors = (code.cast("bitcast", side, *form) for side in (x, weights))
    return _of_target(code, target.dot_bytes, [sums, *factors], "i32", target.lanes)


def dot_pairs(code: Function, target: Target, sums: Value, a: Value, b: Value) -> Value:
    if target.dot_pairs:
        return _of_target(code, target.dot_pairs, [sums, a, b], "i32", target.lanes)
    halves = [code.cast("bitcast", side, "i16", 2 * target.lanes) for side in (a, b)]
    if target.multiply_pairs:
        pairs = _of_target(code, target.multiply_pairs, halves, "i32", target.lanes)
    else:
        each = code.binary("mul", *(code.cast("sext", side, "i32") for side in halves))
        even, odd = (code.shuffle(each, None, range(n, each.lanes, 2)) for n in range(2))
        pairs = code.binary("add", even, odd)
    return code.binary("add", sums, pairs)


def _saturated(code: Function, x: Value, dtype: np.dtype[Any]) -> Value:
    """LLVM knows this pattern, one halving at a time."""
    low, high = (literal(bound, x.scalar, x.lanes) for bound in bounds_of(dtype))
    clamped = code.intrinsic("smin", code.intrinsic("smax", x, low), high)
    return code.cast("trunc", clamped, scalar_type(dtype))


def _narrow_portably(code: Function, vectors: Sequence[Value]) -> Value:
    for dtype in map(np.dtype, ("int16", "uint8")):
        parts = [_saturated(code, x, dtype) for x in vectors]
        vectors = [memory.concatenated(code, parts[n : n + 2]) for n in range(0, len(parts), 2)]
    return vectors[0]


def pinned(code: Function, target: Target, x: Value) -> Value:
    """LLVM then computes it here. It would rather do so late, and spill all that it needs."""
    register = "w" if target.architecture == ARM else "v"
    return code.do(f'call {x.type} asm sideeffect "", "={register},0"({x})', x.scalar, x.lanes)


def pair_sums(code: Function, target: Target, x: Value) -> Value:
    """Of int16, as int32."""
    return dot_pairs(code, target, literal(0, "i32", target.lanes), x, literal(1, "i16", x.lanes))


def narrow(code: Function, target: Target, group: Sequence[Value]) -> Value:
    """Up to four vectors of int32 as one of uint8, saturating."""
    a, b, c, d = [*group, *[group[-1]] * 3][:4] if len(group) > 2 else [group[0], group[-1]] * 2
    if not target.narrow_words:
        return _narrow_portably(code, [a, b, c, d])
    lanes = target.lanes
    halves = [
        _of_target(code, target.narrow_words, pair, "i16", 2 * lanes) for pair in ((a, b), (c, d))
    ]
    words = code.cast(
        "bitcast", _of_target(code, target.narrow_halves, halves, "i8", 4 * lanes), "i32", lanes
    )
    in_order = [4 * turn + vector for vector in range(4) for turn in range(lanes // 4)]
    return code.cast("bitcast", code.shuffle(words, None, in_order), "i8", 4 * lanes)


def byte_table(target: Target, entries: NDArray[Any]) -> NDArray[Any]:
    """256 bytes, in the form that `permute` reads."""
    if target.permute_bytes:
        return entries
    rows = entries.reshape(2, -1, _ROW_BYTES)
    return np.concatenate([rows[:, :1], rows[:, 1:] ^ rows[:, :-1]], axis=1).ravel()


def _permute_by_rows(code: Function, target: Target, table: Value, index: Value) -> Value:
    """In its half of the table, each row up to the index's own changes the result so far."""
    lanes, place, changes = index.lanes, index, []
    for start in range(0, 256, _ROW_BYTES):
        if start % 128:
            place = code.intrinsic("ssub.sat", place, literal(_ROW_BYTES, "i8", lanes))
        else:
            place = code.binary("xor", index, -start)
        row = code.load(code.at(table, start), "i8", _ROW_BYTES)
        rows = code.shuffle(row, None, [lane % _ROW_BYTES for lane in range(lanes)])
        changes.append(_of_target(code, target.shuffle_bytes, [rows, place], "i8", lanes))
    return functools.reduce(functools.partial(code.binary, "xor"), changes)


def _permute_by_quarters(code: Function, target: Target, table: Value, index: Value) -> Value:
    """Arm's lookup takes four vectors, and keeps the lanes whose index lies beyond them."""
    lanes, found = index.lanes, index
    for start in range(0, 256, 4 * lanes):
        rows = [code.load(code.at(table, start + n * lanes), "i8", lanes) for n in range(4)]
        place = code.binary("sub", index, start)
        found = _of_target(code, target.permute_bytes, [found, *rows, place], "i8", lanes)
    return found


def permute(code: Function, target: Target, table: Value, index: Value) -> Value:
    """Looks bytes up in a `byte_table`."""
    if not target.permute_bytes:
        return _permute_by_rows(code, target, table, index)
    if target.architecture == ARM:
        return _permute_by_quarters(code, target, table, index)
    a, b, c, d = (code.load(code.at(table, n * index.lanes), "i8", index.lanes) for n in range(4))
    lower, upper = (
        _of_target(code, target.permute_bytes, [first, index, second], "i8", index.lanes)
        for first, second in ((a, b), (c, d))
    )
    return code.select(code.binary("icmp slt", index, 0), upper, lower)


def look_up(code: Function, table: Value, entries: Bundled, index: Value) -> Value:
    """Lanes that are left over hold any index."""
    last = literal(entries.size - 1, "i32", index.lanes)
    inside = code.intrinsic("umin", _frozen(code, index), last)
    return memory.gather(code, table, inside, scalar_type(entries.dtype))


def multiply_add(
    code: Function, target: Target, word: int, sums: Value, x: Value, w: Value
) -> Value:
    """Each lane of both factors holds so many terms. Bytes count as in `dot_bytes`."""
    if word == 1:
        return code.intrinsic("fma", x, w, sums)
    if sums.scalar == "i16":
        factors = [code.cast("bitcast", side, "i8", 2 * sums.lanes) for side in (x, w)]
        pairs = _of_target(code, target.multiply_byte_pairs, factors, "i16", sums.lanes)
        return code.binary("add", sums, pairs)
    return (dot_bytes if word == 4 else dot_pairs)(code, target, sums, x, w)
