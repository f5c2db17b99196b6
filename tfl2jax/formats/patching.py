"""Changes some fields of a flatbuffer, and leaves every other byte as it is, understood or not.

A value that fits is overwritten. For any other, its table and the tables above it are written
anew in a head, which goes in front of the old bytes since offsets only point forward.
"""

from collections import Counter
from typing import Any

import numpy as np

from tfl2jax.errors import UnsupportedError
from tfl2jax.formats.flatbuffer import Bytes, Decoder, Encoder, Kept, Table, position_in
from tfl2jax.formats.schema import Field, Schema

_HEAD_ALIGNMENT = 64
"""The old bytes keep their alignment behind a head that is a multiple of this."""


class Located(dict[str, Any]):
    """A decoded table that knows where it and its slots lie."""

    def __init__(self, fields: Table, kind: str, position: int, slots: dict[int, int]):
        super().__init__(fields)
        self.kind, self.position, self.slots = kind, position, slots
        self.replaced: set[str] = set()


class Patch(Decoder):
    """A copy of a flatbuffer, whose decoded vectors are writable views of `body`."""

    def __init__(self, data: Bytes, schema: Schema):
        self.body = bytearray(data)
        super().__init__(self.body, schema, schema.tables)
        self.references: Counter[int] = Counter()
        """How many offsets lead to each position."""
        self.root = self.table(schema.root, self.follow(0))

    def follow(self, position: int) -> int:
        self.references[target := super().follow(position)] += 1
        return target

    def table(self, name: str, position: int) -> Located:
        slots = {slot: position + at for slot, at in enumerate(self.slots(position)) if at}
        self.budget += 4 + max(slots, default=0)  # Looking twice is no sign of damage.
        return Located(super().table(name, position), name, position, slots)

    def set(self, table: Table, name: str, value: Any) -> None:
        old: Any = table.get(name)
        if old is value or (not isinstance(value, dict | list) and np.array_equal(old, value)):
            return
        if isinstance(table, Located) and not self._overwrite(table, name, value):
            table.replaced.add(name)
        table[name] = value

    def write_scalar(self, table: Located, name: str, value: int) -> None:
        field = self._field(table, name)
        stored = np.asarray(value, field.scalar).tobytes()
        position = table.slots[field.slot]
        self.body[position : position + len(stored)] = stored

    def _field(self, table: Located, name: str) -> Field:
        return next(field for field in self.schema.tables[table.kind] if field.name == name)

    def _overwrite(self, table: Located, name: str, value: Any) -> bool:
        """Only what nothing else refers to, and only with a value of the same size."""
        field, old = self._field(table, name), table[name]
        is_stored = field.scalar is not None and field.slot in table.slots
        if not is_stored or self.references[table.position] > 1:
            return False
        if not field.is_vector:
            self.write_scalar(table, name, value)
            return True
        if len(old) != len(value) or self.references[position_in(self.body, old) - 4] > 1:
            return False
        old[:] = value
        return True

    def head(self) -> bytes:
        """What has to go in front of `body`; nothing if every change was made in place."""
        root = self._renewed(self.root)
        if isinstance(root, Kept):
            return b""
        encoder = Encoder(self.schema)
        encoder.builder.Prep(_HEAD_ALIGNMENT, 0)
        return encoder.finished(root)

    def _renewed(self, table: Table) -> Table | Kept:
        if not isinstance(table, Located):
            return table
        new = {name: table[name] for name in table.replaced}
        for name, value in table.items():
            if isinstance(value, Located):
                if not isinstance(child := self._renewed(value), Kept):
                    new[name] = child
            elif isinstance(value, list):
                children = list(map(self._renewed, value))
                if name in new or not all(isinstance(child, Kept) for child in children):
                    new[name] = children
        return self._carried_over(table) | new if new else Kept(table.position)

    def _carried_over(self, table: Located) -> Table:
        """The table's fields, with whatever they point at left where it is."""
        fields, unread = {}, set(table.slots)
        for field in self.schema.tables[table.kind]:
            is_union = field.type in self.schema.unions
            slot, value = field.slot + is_union, table[field.name]
            unread -= {field.slot, slot}
            if field.scalar is not None and not field.is_vector:
                fields[field.name] = value
            elif value is not None and slot in table.slots:
                kept = Kept(Decoder.follow(self, table.slots[slot]))
                fields[field.name] = (value[0], kept) if is_union else kept
        if unread:
            raise UnsupportedError(
                f"This edit needs room in the file's {table.kind} table, whose field {min(unread)} "
                "is newer than this version's schema, and would be lost. Update tfl2jax."
            )
        return fields
