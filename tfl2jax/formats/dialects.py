"""TFLite and Circle: their schemas, and the facts about them that a schema cannot state."""

import functools
from dataclasses import dataclass

from tfl2jax.formats.schema import Schema, load_schema

ONE_BYTE_PLACEHOLDER = 127
"""Stands in the old one-byte field for an operator code that does not fit it."""

OPTIONS_FIELDS = {"BuiltinOptions": "builtin_options", "BuiltinOptions2": "builtin_options_2"}
"""The two unions of option tables, and the operator's field for each."""

_SHARED_TABLES = {
    "Pool2DOptions": ("AVERAGE_POOL_2D", "MAX_POOL_2D", "L2_POOL_2D"),
    "ReducerOptions": ("MEAN", "SUM", *(f"REDUCE_{x}" for x in "PROD MAX MIN ANY ALL".split())),
    "MaximumMinimumOptions": ("MAXIMUM", "MINIMUM"),
    "RandomOptions": ("RANDOM_STANDARD_NORMAL", "RANDOM_UNIFORM", "MULTINOMIAL"),
    "L2NormOptions": ("L2_NORMALIZATION",),
    "SequenceRNNOptions": ("UNIDIRECTIONAL_SEQUENCE_RNN",),
    "Conv3DOptions": ("CONV_3D_TRANSPOSE",),
}


@dataclass(frozen=True, eq=False)
class Dialect:
    name: str
    schema: Schema
    version: int

    def operator_number(self, byte: int, word: int) -> int:
        """Old files fill only the one-byte field. Circle's own codes are negative."""
        if self.name == "circle":
            return word if byte in (0, ONE_BYTE_PLACEHOLDER) else byte
        return max(byte, word)

    @functools.cached_property
    def option_tables(self) -> dict[str, tuple[str, str]]:
        """For each op, the operator's field that holds its options, and their table."""
        places = {
            table.lower(): (field, table)
            for union, field in OPTIONS_FIELDS.items()
            for table in self.schema.unions[union].values()
        }
        shared = {op: table for table, ops in _SHARED_TABLES.items() for op in ops}
        spellings = {
            op: shared.get(op, f"{op.replace('_', '')}Options").lower()
            for op in self.schema.enums["BuiltinOperator"].values()
        }
        return {op: places[spelling] for op, spelling in spellings.items() if spelling in places}


TFLITE = Dialect("tflite", load_schema("tflite.schema", root="Model", identifier=b"TFL3"), 3)
CIRCLE = Dialect(
    "circle", load_schema("tflite.schema", "circle.schema", root="Model", identifier=b"CIR0"), 0
)
DIALECTS = {dialect.name: dialect for dialect in (TFLITE, CIRCLE)}


def dialect_of(head: bytes | bytearray | memoryview) -> Dialect | None:
    return next((d for d in DIALECTS.values() if d.schema.identifier == head[4:8]), None)
