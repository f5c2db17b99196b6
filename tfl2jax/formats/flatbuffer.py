"""Flatbuffers to plain dictionaries and back, as a schema describes them.

A vector of numbers is a NumPy view of the file, a union is a `(table name, fields)` pair, and
an absent field that is not a number is `None`.
"""

import struct
from collections.abc import Container
from typing import Any, NamedTuple

import flatbuffers
import numpy as np

from tfl2jax import limits
from tfl2jax.errors import FormatError
from tfl2jax.formats.schema import SCALARS, Field, Schema

Table = dict[str, Any]
Bytes = bytes | bytearray | memoryview

UNKNOWN_SLOTS = "unknown_fields"
"""The key under which a decoded table lists the stored slots that its schema does not have."""

_OFFSET = struct.Struct("<I")
_SIGNED_OFFSET = struct.Struct("<i")
_STRUCTS = {
    SCALARS[name]: struct.Struct("<" + code)
    for name, code in zip(SCALARS, "?fbhiqBHIQ", strict=True)
}


def decode(data: Bytes, schema: Schema, listed: Container[str] | None = None) -> Table:
    """Given the kinds of table whose lists are wanted, other lists stay vectors of offsets."""
    decoder = Decoder(data, schema, schema.tables if listed is None else listed)
    return decoder.table(schema.root, decoder.follow(0))


def encode(root: Table, schema: Schema) -> bytes:
    return Encoder(schema).finished(root)


class Kept(NamedTuple):
    """Stands for a table, vector or string in bytes that will follow the encoded ones."""

    position: int


def position_in(data: Bytes, view: np.ndarray[Any, Any]) -> int:
    """Where a decoded vector's items begin."""
    return int(view.ctypes.data - np.frombuffer(data, np.uint8).ctypes.data)


def span(data: Bytes, start: int, size: int) -> memoryview:
    """Part of a file. Every read goes through here, so that none can leave the file."""
    if min(start, size) < 0 or start + size > len(data):
        raise FormatError(
            f"it is truncated or corrupt: it points at bytes {start} to {start + size}, "
            f"but has {len(data)}. Download or export it again."
        )
    return memoryview(data)[start : start + size]


class Decoder:
    """The `flatbuffers` package checks no offsets when it reads, so this reads for itself."""

    def __init__(self, data: Bytes, schema: Schema, listed: Container[str]):
        self.data = data
        self.listed = listed
        self.schema = schema
        # Offsets may alias, so a small file could describe an exponentially large tree.
        self.budget = 4 * len(data) + 4096

    def spend(self, amount: int) -> None:
        self.budget -= amount
        if self.budget < 0:
            raise FormatError("it is corrupt: it describes far more than its size can hold.")

    def number(self, layout: struct.Struct, position: int) -> Any:
        return layout.unpack(span(self.data, position, layout.size))[0]

    def follow(self, position: int) -> int:
        return position + int(self.number(_OFFSET, position))

    def slots(self, position: int) -> tuple[int, ...]:
        """Where each field of a table lies, relative to the table; 0 if it is absent."""
        vtable = position - self.number(_SIGNED_OFFSET, position)
        count = max(self.number(_STRUCTS[SCALARS["u16"]], vtable) // 2 - 2, 0)
        self.spend(4 + count)
        return struct.unpack(f"<{count}H", span(self.data, vtable + 4, 2 * count))

    def table(self, name: str, position: int) -> Table:
        stored = {slot: position + at for slot, at in enumerate(self.slots(position)) if at}
        table = self.schema.defaults(name)
        end = 0
        for field in self.schema.tables[name]:
            end = field.slot + 1 + (field.type in self.schema.unions)
            if field.slot not in stored:
                continue
            if field.type in self.schema.unions:
                table[field.name] = self.union(field, stored[field.slot], stored.get(end - 1))
            else:
                table[field.name] = self.value(field, stored[field.slot])
        if unknown := tuple(slot for slot in stored if slot >= end):
            table[UNKNOWN_SLOTS] = unknown
        return table

    def union(self, field: Field, tag_at: int, table_at: int | None) -> tuple[Any, Table] | None:
        tag = self.number(_STRUCTS[SCALARS["u8"]], tag_at)
        if tag == 0 or table_at is None:
            return None
        name = self.schema.unions[field.type].get(tag)
        return (name, self.table(name, self.follow(table_at))) if name else (tag, {})

    def value(self, field: Field, position: int) -> Any:
        if field.is_vector:
            return self.vector(field, self.follow(position))
        if field.scalar is not None:
            return self.schema.scalar_value(field, self.number(_STRUCTS[field.scalar], position))
        if field.type == "str":
            text = self.items(self.follow(position), SCALARS["u8"])
            self.spend(text.size // 16)
            return text.tobytes().decode(errors="replace")
        return self.table(field.type, self.follow(position))

    def items(self, position: int, dtype: np.dtype[Any]) -> np.ndarray[Any, Any]:
        size = self.number(_OFFSET, position) * dtype.itemsize
        return np.frombuffer(span(self.data, position + 4, size), dtype)

    def vector(self, field: Field, position: int) -> Any:
        if field.scalar is not None:
            numbers = self.items(position, field.scalar)
            self.spend(0 if field.type == "u8" else numbers.size)  # Bytes stay views.
            return numbers
        offsets = self.items(position, SCALARS["u32"])
        limits.check(offsets.size, limits.TENSORS, f"it lists {{}} {field.name}")
        if field.type not in self.listed:
            return offsets
        starts = (position + 4 + 4 * i + at for i, at in enumerate(offsets.tolist()))
        return [self.table(field.type, start) for start in starts]


class Encoder:
    def __init__(self, schema: Schema):
        self.schema = schema
        self.builder = flatbuffers.Builder()

    def finished(self, root: Table) -> bytes:
        self.builder.Finish(self.table(self.schema.root, root), self.schema.identifier or None)
        return bytes(self.builder.Output())

    def table(self, name: str, table: Table | Kept) -> int:
        if isinstance(table, Kept):
            return -table.position  # The builder counts back from its own end.
        fields = {field.name: field for field in self.schema.tables[name]}
        present = [(fields[key], value) for key, value in table.items() if value is not None]
        # A flatbuffer is built inside out: whatever a table points at comes first.
        children = {
            field.name: self.child(field, value)
            for field, value in present
            if field.is_vector or field.scalar is None
        }
        self.builder.StartObject(max((field.slot + 2 for field in fields.values()), default=0))
        for field, value in present:
            if field.name not in children:
                self.scalar(field, value)
                continue
            is_union = field.type in self.schema.unions
            if is_union:
                self.builder.PrependUint8Slot(field.slot, self.number(field, value[0]), 0)
            self.builder.PrependUOffsetTRelativeSlot(field.slot + is_union, children[field.name], 0)
        return int(self.builder.EndObject())

    def number(self, field: Field, value: Any) -> Any:
        return self.schema.number(field.type, value) if isinstance(value, str) else value

    def scalar(self, field: Field, value: Any) -> None:
        flags = getattr(flatbuffers.number_types, f"{str(field.scalar).capitalize()}Flags")
        self.builder.PrependSlot(flags, field.slot, self.number(field, value), field.default)

    def child(self, field: Field, value: Any) -> Any:
        if isinstance(value, Kept):
            return self.table(field.type, value)
        if field.is_vector:
            return self.vector(field, value)
        if field.type == "str":
            return self.builder.CreateString(value)
        if field.type in self.schema.unions:
            return self.table(*value)
        return self.table(field.type, value)

    def vector(self, field: Field, values: Any) -> Any:
        if field.scalar is not None:
            items = np.asarray(values, field.scalar)
            # Runtimes use weights in place, and expect them on a 16-byte boundary.
            self.builder.Prep(16 if field.type == "u8" else 4, items.nbytes)
            return self.builder.CreateNumpyVector(items)
        offsets = [self.table(field.type, table) for table in values]
        self.builder.StartVector(4, len(offsets), 4)
        for offset in reversed(offsets):
            self.builder.PrependUOffsetTRelative(offset)
        return self.builder.EndVector()
