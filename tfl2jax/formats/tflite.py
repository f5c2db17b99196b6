"""The TFLite schema, and the facts about it that a schema cannot state."""

import functools

from tfl2jax.formats.schema import load_schema

SCHEMA = load_schema("tflite.schema", root="Model", identifier=b"TFL3")
VERSION = 3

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


@functools.lru_cache(maxsize=512)
def options_table(op: str) -> tuple[str, str] | None:
    """The operator's field that holds this op's options, and their table. Most go by name."""
    spelling = op.replace("_", "").lower() + "options"
    for union, field in OPTIONS_FIELDS.items():
        for table in SCHEMA.unions[union].values():
            if table.lower() == spelling or op in _SHARED_TABLES.get(table, ()):
                return field, table
    return None
