"""Declarative flatbuffer schemas, which drive both reading and writing.

A `.schema` file has one declaration a line, continued on indented lines:

    table NAME field:type field:type=default _      # in slot order; `_` skips a slot
    enum NAME storage MEMBER MEMBER                 # numbered from 0
    union NAME Table Table                          # numbered from 1; takes two slots
    extend NAME MEMBER=7 MEMBER                     # more members; a number restarts the count

A type is a scalar (`i32`), `str`, a declared name, or one of those in brackets for a vector.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from importlib import resources
from typing import Any

import numpy as np

SCALARS: Mapping[str, np.dtype[Any]] = {
    "bool": np.dtype(bool),
    "f32": np.dtype("<f4"),
    **{f"{sign}{8 * n}": np.dtype(f"<{sign}{n}") for sign in "iu" for n in (1, 2, 4, 8)},
}


@dataclass(frozen=True)
class Field:
    name: str
    slot: int
    """For a union, the slot of its tag; the table follows in the next."""
    type: str
    is_vector: bool
    scalar: np.dtype[Any] | None
    """How a number or an enum is stored."""
    default: int


@dataclass(frozen=True)
class Schema:
    root: str
    identifier: bytes
    tables: Mapping[str, tuple[Field, ...]]
    enums: Mapping[str, Mapping[int, str]]
    unions: Mapping[str, Mapping[int, str]]

    def number(self, kind: str, member: str) -> int:
        """The stored value of a member of an enum or a union."""
        members = self.enums.get(kind) or self.unions[kind]
        return {name: number for number, name in members.items()}[member]

    def scalar_value(self, field: Field, stored: Any) -> Any:
        """A stored number as callers see it. An enum member that is not known stays a number."""
        if field.type in self.enums:
            return self.enums[field.type].get(stored, stored)
        return bool(stored) if field.type == "bool" else stored

    def defaults(self, table: str) -> dict[str, Any]:
        """What a table holds when none of its fields is stored."""
        return {
            field.name: None
            if field.scalar is None or field.is_vector
            else self.scalar_value(field, field.default)
            for field in self.tables[table]
        }


def load_schema(*filenames: str, root: str, identifier: bytes) -> Schema:
    """A later file replaces or extends the declarations of the earlier ones."""
    declared: dict[str, dict[str, list[str]]] = {"table": {}, "enum": {}, "union": {}}
    for filename in filenames:
        text = re.sub("#.*", "", (resources.files(__package__) / filename).read_text("utf-8"))
        for declaration in re.split(r"\n(?=\S)", text.strip()):
            kind, name, *words = declaration.split()
            if kind == "extend":
                declared["enum" if name in declared["enum"] else "union"][name] += words
            else:
                declared[kind][name] = words

    scalars = {**SCALARS, **{name: SCALARS[w[0]] for name, w in declared["enum"].items()}}
    unions = {name: _numbered(words, 1) for name, words in declared["union"].items()}

    def fields(words: list[str]) -> tuple[Field, ...]:
        found, slot = [], 0
        for word in words:
            if match := re.fullmatch(r"(\w+):(\[?)(\w+)\]?(?:=(.+))?", word):
                name, bracket, kind, default = match.groups()
                found.append(
                    Field(name, slot, kind, bool(bracket), scalars.get(kind), int(default or 0))
                )
                slot += kind in unions
            slot += 1
        return tuple(found)

    tables = {member: () for members in unions.values() for member in members.values()}
    return Schema(
        root,
        identifier,
        tables={**tables, **{name: fields(words) for name, words in declared["table"].items()}},
        enums={name: _numbered(words[1:], 0) for name, words in declared["enum"].items()},
        unions=unions,
    )


def _numbered(words: list[str], number: int) -> dict[int, str]:
    members = {}
    for word in words:
        name, _, given = word.partition("=")
        number = int(given or number)
        members[number] = name
        number += 1
    return members
