"""Tells files apart by all that they say, wherever in them it lies.

The layout cannot count, since a converter stores weights once if they happen to be equal.
"""

import dataclasses
import hashlib
import json
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np

from tfl2jax.formats import flatbuffer
from tfl2jax.formats.dialects import DIALECTS
from tfl2jax.formats.flatbuffer import Table
from tfl2jax.formats.model_file import ModelFile
from tfl2jax.ir import Graph, TensorId

_NOT_IN_THE_IR = frozenset(
    """custom_options_format data_format debug_metadata_index max min mutating_variable_inputs
    variant_tensors""".split()
)
"""Fields that nothing computes with, but that `save` writes."""


def digest(file: ModelFile, leaving_out: Collection[TensorId]) -> bytes:
    """Covers everything but the values of some constants."""
    module = file.module
    root = flatbuffer.decode(file.data, DIALECTS[module.dialect].schema)
    tables = list(_tables(root))
    is_opaque = any(flatbuffer.UNKNOWN_SLOTS in table for _, table in tables)
    is_opaque |= any(tensor.unknown_feature for _, tensor in module.tensors())
    contents = [
        _fields(module) | {"graphs": None, "annotations": list(module.annotations.items())},
        list(map(_without_tensors, module.graphs)),
        [
            (at, _fields(t) | {"data": None} if at in leaving_out else t)
            for at, t in module.tensors()
        ],
        [
            (path, name, value)
            for path, table in tables
            for name, value in table.items()
            if name in _NOT_IN_THE_IR and value is not None and np.size(value)
        ],
        root["version"],
        [(entry["name"], _buffer(file, root, entry["buffer"])) for entry in root["metadata"] or ()],
        [_buffer(file, root, index) for index in _listed(root["metadata_buffer"])],
        list(file.bundle.surroundings(file.member)) if file.bundle else None,
        file.data if is_opaque else None,
    ]
    return hashlib.sha256(json.dumps(contents, default=_plain).encode()).digest()


def _without_tensors(graph: Graph) -> dict[str, Any]:
    """An absent option table is a table of zeros, so it counts only where a default is not zero."""
    nodes = []
    for node in graph.nodes:
        differs = any(x for x in node.options.values() if isinstance(x, int | float))
        nodes.append(_fields(node) | {"lacks_option_table": node.lacks_option_table and differs})
    return _fields(graph) | {"tensors": None, "nodes": nodes}


def _tables(value: Any, path: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], Table]]:
    if isinstance(value, dict):
        yield path, value
    for key, child in value.items() if isinstance(value, dict) else enumerate(value):
        if isinstance(child, dict | list | tuple):
            yield from _tables(child, (*path, key))


def _listed(vector: Any) -> list[int]:
    return [] if vector is None else list(vector.tolist())


def _buffer(file: ModelFile, root: Table, index: int) -> Any:
    if not 0 < index < len(root["buffers"] or ()):
        return index
    table = root["buffers"][index]
    return bytes(table["data"] if table["data"] is not None else b"") or bytes(
        file.data[table["offset"] : table["offset"] + table["size"]]
    )


def _fields(value: Any) -> dict[str, Any]:
    return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}


def _plain(value: Any) -> Any:
    """What JSON has no form for."""
    if dataclasses.is_dataclass(value):
        return _fields(value)
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, np.ndarray) and value.dtype == object:
        return value.shape, value.tolist()
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.name, value.shape, value.tobytes()
    return hashlib.sha256(value).hexdigest()
