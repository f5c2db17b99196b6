"""The notation in which a rule states the operands that it takes.

    T, T@0, bias int32? -> T        T, static index -> T        T... -> T

Each slot is a type variable, a group from `GROUPS`, or kinds joined by `|`. A kind is a tensor
type, with `q` in front if quantized, or `b` if in blocks. `?` makes a slot optional, `...`
repeats it, and `@0` allows one scale for each entry of axis 0 (`@*`: of any axis). A role may come
first:

    static   the rule needs the value while tracing, as a NumPy array
    data     the same, but it is data: a program is not compiled for each value
    bias     in the units of the product of the other operands, whatever scale it declares
    shape    only its shape is read
    state    a variable tensor, whose new value the rule returns after its outputs
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tfl2jax.ir import DTYPES, Tensor

GROUPS = {
    "index": "int32 int64",
    "q8": "qint8 quint8",
    "q": "qint8 quint8 qint16",
    "float": "float32 float16 bfloat16 float64",
    "signed": "int8 int16 int32 int64",
    "integer": "int8 int16 int32 int64 uint8 uint16 uint32 uint64",
    "any": " ".join(DTYPES),
}

_SLOT = re.compile(r"(?:(\w+) )?([\w|]+)(?:@(\d|\*))?(\?)?(\.\.\.)?")


@dataclass(frozen=True)
class Slot:
    kinds: frozenset[str]
    variable: str | None
    role: str | None
    channel_axis: str | None
    is_optional: bool
    repeats: bool

    def takes_as_quantized(self, tensor: Tensor) -> bool:
        return tensor.is_quantized and kind_of(tensor) in self.kinds

    def kind_for(self, tensor: Tensor, raw: bool) -> str | None:
        """The kind as which this slot takes a tensor, if it does."""
        if tensor.block_quantization:
            return kind_of(tensor) if kind_of(tensor) in self.kinds else None
        if self.takes_as_quantized(tensor):
            axis = tensor.quantization and tensor.quantization.axis
            fits = axis is None or self.channel_axis in ("*", str(axis))
            return kind_of(tensor) if fits else None
        # LiteRT reads a wide integer as it is, also where a converter has given it a scale.
        is_plain = raw or not tensor.is_quantized or tensor.type in ("int32", "int64")
        return tensor.type if is_plain and tensor.type in self.kinds else None


def kind_of(tensor: Tensor) -> str:
    if tensor.block_quantization:
        return f"b{tensor.type}"
    return f"q{tensor.type}" if tensor.is_quantized else tensor.type


def expanded(words: str) -> frozenset[str]:
    return frozenset(kind for word in words.split() for kind in GROUPS.get(word, word).split())


def parse(text: str, variables: Mapping[str, str]) -> tuple[Slot, ...]:
    slots = []
    for part in filter(None, map(str.strip, text.split(","))):
        if not (match := _SLOT.fullmatch(part)):
            raise ValueError(f"Not a slot: {part!r}")
        role, name, axis, optional, repeats = match.groups()
        kinds = expanded(variables.get(name, name.replace("|", " ")))
        variable = name if name in variables else None
        slots.append(Slot(kinds, variable, role, axis, bool(optional), bool(repeats)))
    return tuple(slots)


def spread(slots: Sequence[Slot], count: int) -> Sequence[Slot]:
    """The slots for `count` tensors: a repeated slot takes those that the others leave."""
    repeats = max(count - len(slots) + 1, 0)
    return [slot for slot in slots for _ in range(repeats if slot.repeats else 1)]


def fits_count(slots: Sequence[Slot], tensors: Sequence[int | None]) -> bool:
    slots = spread(slots, len(tensors))
    padded = [*tensors, *[None] * (len(slots) - len(tensors))]
    return len(padded) == len(slots) and all(
        tensor is not None or slot.is_optional for slot, tensor in zip(slots, padded, strict=True)
    )


def fits_kinds(pairs: Sequence[tuple[Slot, Tensor]], raw: bool) -> bool:
    bound: dict[str, str] = {}
    for slot, tensor in pairs:
        kind = slot.kind_for(tensor, raw)
        if kind is None or (slot.variable and bound.setdefault(slot.variable, kind) != kind):
            return False
    return True
