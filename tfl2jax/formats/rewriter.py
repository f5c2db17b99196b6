"""The file that was read, with other constants and quantization, and all else as it was."""

import hashlib
from collections import defaultdict
from collections.abc import Iterator, Mapping, Set
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tfl2jax import ir
from tfl2jax.formats import archives, buffers, circle, compression, writer
from tfl2jax.formats.dialects import DIALECTS
from tfl2jax.formats.flatbuffer import Table, position_in
from tfl2jax.formats.model_file import Extent, ModelFile
from tfl2jax.formats.patching import Located, Patch

Raw = NDArray[np.uint8]


def rewrite(file: ModelFile, module: ir.Module) -> bytes:
    """`module` is the file's own, but for its tensors' data, quantization and sparsity."""
    patch = Patch(file.data, DIALECTS[module.dialect].schema)
    before, after = (_as_stored(form, patch.root) for form in (file.module, module))
    contents = {}
    for at, tensor in after.tensors():
        old, table = before[at], _tensor_table(patch, at)
        if tensor.quantization is not old.quantization:
            _set_quantization(patch, table, tensor)
        if tensor.sparsity and tensor.sparsity is not old.sparsity:
            patch.set(table, "sparsity", writer.sparsity_table(tensor.sparsity))
        if tensor.data is not None and old.data is not None:
            raw = buffers.to_bytes(tensor.data, tensor)
            is_same = np.array_equal(raw, buffers.to_bytes(old.data, old))
            if not is_same or file.extents[at].external:
                contents[at] = raw
    if not file.compressed.isdisjoint(contents):
        contents |= _expanded(patch, after, file.compressed)
    data = _assembled(patch, _place(patch, file.extents, contents))
    if data == file.data:
        return file.whole
    return file.bundle.with_model(file.member, data) if file.bundle else data


def _expanded(patch: Patch, module: ir.Module, tensors: Set[ir.TensorId]) -> dict[ir.TensorId, Raw]:
    """Edited values need not fit their tables, so the file loses all its compression."""
    entries = patch.root["metadata"] or ()
    patch.set(patch.root, "metadata", [x for x in entries if x["name"] != compression.ENTRY])
    for graph, table in zip(module.graphs, patch.root["subgraphs"], strict=True):
        patch.set(table, "operators", [table["operators"][node.index] for node in graph.nodes])
    return {at: buffers.to_bytes(np.asarray(module[at].data), module[at]) for at in tensors}


def _as_stored(module: ir.Module, root: Table) -> ir.Module:
    """Undoes what the reader does to Circle's weights."""

    def stored(graph: ir.Graph) -> ir.Graph:
        operators = root["subgraphs"][graph.index]["operators"] or ()
        options: list[Table] = [
            (operator["builtin_options"] or (None, {}))[1] for operator in operators
        ]
        return circle.with_ggml_blocks(circle.reshuffled(graph, options))

    return module.mapped(stored) if module.dialect == "circle" else module


def _tensor_table(patch: Patch, at: ir.TensorId) -> Table:
    table: Table = patch.root["subgraphs"][at.graph]["tensors"][at.tensor]
    return table


def _set_quantization(patch: Patch, table: Table, tensor: ir.Tensor) -> None:
    if table["quantization"] is None:
        patch.set(table, "quantization", {})
    for name, value in (writer.quantization_table(tensor) or {}).items():
        if value is not None:
            patch.set(table["quantization"], name, value)


def _place(
    patch: Patch, extents: Mapping[ir.TensorId, Extent], contents: Mapping[ir.TensorId, Raw]
) -> list[Table]:
    """Overwrites a buffer where no user needs its old bytes. Returns the buffers that it adds."""
    in_use = set(_metadata_starts(patch))
    by_extent = defaultdict(list)
    for graph, table in enumerate(patch.root["subgraphs"]):
        for at in (ir.TensorId(graph, index) for index in range(len(table["tensors"] or ()))):
            if at in contents:
                by_extent[extents[at]].append(at)
            elif at in extents:
                in_use.add(extents[at].start)

    listed = patch.root["buffers"] = list(patch.root["buffers"] or [{}])
    count = len(listed)
    for extent, users in by_extent.items():
        alike = defaultdict(list)
        for at in users:
            alike[hashlib.sha256(contents[at].data).digest() if users[1:] else b""].append(at)
        for sharers in alike.values():
            raw = contents[sharers[0]]
            if not extent.external and extent.start not in in_use and raw.size == extent.size:
                patch.body[extent.start : extent.start + extent.size] = raw.data
                in_use.add(extent.start)
                continue
            for at in sharers:
                patch.set(_tensor_table(patch, at), "buffer", len(listed))
                if extent.external:
                    patch.set(_tensor_table(patch, at), "external_buffer", 0)
            listed.append({"data": raw})
    if any(extent.external for extent in extents.values()):
        patch.set(patch.root, "external_buffers", None)
        patch.set(patch.root, "external_buffer_groups", None)
    return listed[count:]


def _metadata_starts(patch: Patch) -> Iterator[int]:
    root = patch.root
    unnamed = () if root["metadata_buffer"] is None else root["metadata_buffer"].tolist()
    for index in (*unnamed, *(entry["buffer"] for entry in root["metadata"] or ())):
        if 0 < index < len(root["buffers"] or ()):
            table = root["buffers"][index]
            is_inline = table["data"] is not None and table["data"].size
            yield position_in(patch.body, table["data"]) if is_inline else table["offset"]


def _assembled(patch: Patch, added: list[Table]) -> bytes:
    behind = []
    if len(patch.body) + sum(len(table["data"]) for table in added) > writer.MOST_INLINE_BYTES:
        behind = [table.pop("data") for table in added]
        for table, raw in zip(added, behind, strict=True):
            table.update(offset=1, size=len(raw))  # Its own offset will take no more room.
    if not (head := patch.head()):
        return bytes(patch.body)

    # What counts from the start of the file has to move: appended buffers, and a zip archive.
    for table, name in _absolute_offsets(patch):
        patch.write_scalar(table, name, table[name] + len(head))
    original, end = bytes(patch.body), archives.appended_start(patch.body)
    if end <= max(patch.references):
        end = len(original)  # That archive is a buffer's content.
    parts: list[Any] = [original[:end]]
    position = len(head) + end
    for table, raw in zip(added, behind, strict=False):
        parts += [padding := bytes(-position % 16), raw.data]
        table["offset"] = position + len(padding)
        position = table["offset"] + len(raw)
    data = b"".join([patch.head() if behind else head, *parts])
    return data if end == len(original) else archives.repacked(original, data, {})


def _absolute_offsets(patch: Patch) -> Iterator[tuple[Located, str]]:
    tables = [(table, "offset") for table in patch.root["buffers"]]
    for graph in patch.root["subgraphs"]:
        tables += [(table, "large_custom_options_offset") for table in graph["operators"] or ()]
    return ((t, name) for t, name in tables if isinstance(t, Located) and t[name] > 1)
