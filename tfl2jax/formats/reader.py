"""A model file's bytes to the IR."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from tfl2jax import ir, limits
from tfl2jax.errors import FormatError, UnsupportedError
from tfl2jax.formats import (
    archives,
    buffers,
    circle,
    compression,
    custom,
    flatbuffer,
    lookalikes,
    metadata,
)
from tfl2jax.formats.bundles import Bundle
from tfl2jax.formats.dialects import CIRCLE, Dialect, dialect_of
from tfl2jax.formats.flatbuffer import Bytes, Table
from tfl2jax.formats.model_file import Extent, ModelFile

T = TypeVar("T")

External = Path | Bytes | Mapping[int, Bytes] | None
"""Where further weights lie: in a folder, in a bundle's section, or in buffers by id."""


def read(data: bytes) -> ir.Module:
    return read_file(data).module


def bundle_in(data: bytes) -> Bundle | None:
    """`None` for a bare model. What is neither is refused."""
    lookalikes.refuse(data)
    return None if dialect_of(data) else Bundle(data)


def read_file(data: bytes, external: External = None, member: str | None = None) -> ModelFile:
    """Reads a model, or one of a bundle. Its weights become views of `data`."""
    if not (bundle := bundle_in(data)):
        if member is not None:
            raise FormatError(f"it is one model, and no bundle. Leave out member={member!r}.")
        return _read_model(data, external)
    name = bundle.find(member)
    file = _read_model(bundle.members[name], bundle.weights_of(name))
    files = {**bundle.associated_files(), **file.module.associated_files}
    module = replace(file.module, associated_files=files)
    return replace(file, module=module, bundle=bundle, member=name)


def _read_model(data: Bytes, external: External) -> ModelFile:
    dialect = dialect_of(data)
    assert dialect
    _check_counts(data, dialect)
    reader = _Reader(data, external, dialect)
    module, extents = reader.module(), reader.extents
    if dialect is CIRCLE:
        module = module.mapped(circle.with_plain_blocks).mapped(circle.unshuffled)
        for at, tensor in module.tensors():
            if (blocks := tensor.block_quantization) and blocks.is_ggml:
                extents[ir.TensorId(at.graph, blocks.scales)] = extents[at]
    module = replace(module, annotations=metadata.read_annotations(module))
    return ModelFile(module, data, extents, reader.external, frozenset(reader.compressed))


def _check_counts(data: Bytes, dialect: Dialect) -> None:
    """From the lengths of the lists alone, since reading a million entries takes a while."""
    root = flatbuffer.decode(data, dialect.schema, listed=())
    limits.check(len(_numbers(root["subgraphs"])), limits.SUBGRAPHS, "it has {} subgraphs")
    graphs = flatbuffer.decode(data, dialect.schema, listed=["SubGraph"])["subgraphs"] or ()
    for field, limit in (("operators", limits.OPS), ("tensors", limits.TENSORS)):
        count = sum(len(graph[field]) for graph in graphs if graph[field] is not None)
        limits.check(count, limit, f"it has {{}} {field}")


def _entry(entries: Sequence[T] | None, index: int, what: str) -> T:
    if entries is None or not 0 <= index < len(entries):
        raise FormatError(f"it is corrupt: it refers to {what} {index}, which it does not have.")
    return entries[index]


def _numbers(vector: NDArray[Any] | None) -> tuple[Any, ...]:
    return () if vector is None else tuple(vector.tolist())


class _Reader:
    def __init__(self, data: Bytes, external: External, dialect: Dialect):
        self.dialect = dialect
        self.data = data
        self.folder = external if isinstance(external, Path) else None
        self.section = external if isinstance(external, Bytes) else None
        self.external: dict[int, Bytes] = dict(external) if isinstance(external, Mapping) else {}
        self.extents: dict[ir.TensorId, Extent] = {}
        self.decoded: dict[Any, NDArray[Any]] = {}
        """Signatures share their weights, also those that have to be unpacked."""
        self.root = flatbuffer.decode(data, dialect.schema)
        self.metadata = {
            entry["name"] or "": self.buffer(entry["buffer"]).tobytes()
            for entry in self.root["metadata"] or ()
        }
        entry = self.metadata.pop(compression.ENTRY, None)
        self.lookups = compression.described(entry) if entry else {}
        self.expander, self.compressed = compression.Expander(), set[ir.TensorId]()

    def module(self) -> ir.Module:
        root = self.root
        if not root["subgraphs"]:
            raise FormatError("it holds no graph. Export the model again.")
        graphs = tuple(self.graph(table, index) for index, table in enumerate(root["subgraphs"]))
        return ir.Module(
            graphs,
            signatures=tuple(_signature(table, graphs) for table in root["signature_defs"] or ()),
            dialect=self.dialect.name,
            description=root["description"] or "",
            metadata=self.metadata,
            associated_files=archives.appended_files(self.data),
        )

    def graph(self, table: Table, index: int) -> ir.Graph:
        graph = ir.Graph(
            tensors=tuple(
                self.tensor(tensor, ir.TensorId(index, i))
                for i, tensor in enumerate(table["tensors"] or ())
            ),
            nodes=tuple(self.node(node, i) for i, node in enumerate(table["operators"] or ())),
            inputs=_numbers(table["inputs"]),
            outputs=_numbers(table["outputs"]),
            name=table["name"] or "",
            index=index,
        )
        used = [*graph.inputs, *graph.outputs]
        for node in graph.nodes:
            used += [*node.operands, *node.outputs, *node.intermediates]
            for subgraph in node.subgraphs:
                _entry(self.root["subgraphs"], subgraph, "subgraph")
        for blocks in filter(None, (tensor.block_quantization for tensor in graph.tensors)):
            used += [blocks.scales, blocks.zero_points or 0]
        for tensor in used:
            _entry(graph.tensors, tensor, "tensor")
        return self.with_decoded_constants(graph)

    def with_decoded_constants(self, graph: ir.Graph) -> ir.Graph:
        decoded = self.expander.decoded(graph)
        for node in set(graph.nodes).difference(decoded.nodes):
            for source, result in zip(list(node.operands)[::2], node.outputs, strict=True):
                self.compressed.add(at := ir.TensorId(graph.index, result))
                self.extents[at] = self.extents[ir.TensorId(graph.index, source)]
        return decoded

    def node(self, table: Table, index: int) -> ir.Node:
        code = _entry(self.root["operator_codes"], table["opcode_index"], "operator code")
        number = self.dialect.operator_number(code["deprecated_builtin_code"], code["builtin_code"])
        op = self.dialect.schema.enums["BuiltinOperator"].get(number, f"BUILTIN_{number}")
        custom_options = self.inline_or_appended(
            table["custom_options"],
            table["large_custom_options_offset"],
            table["large_custom_options_size"],
        ).tobytes()
        is_custom, name = op == "CUSTOM", code["custom_code"] or ""
        return ir.Node(
            op=f"CUSTOM:{name}" if is_custom else op,
            inputs=tuple(None if i == -1 else i for i in _numbers(table["inputs"])),
            outputs=_numbers(table["outputs"]),
            options=custom.decode_options(name, custom_options)
            if is_custom
            else _options(self.dialect, op, table),
            intermediates=_numbers(table["intermediates"]),
            custom_options=custom_options,
            version=code["version"],
            index=index,
            lacks_option_table=_lacks_option_table(self.dialect, op, table),
        )

    def tensor(self, table: Table, at: ir.TensorId) -> ir.Tensor:
        stored, signature = _numbers(table["shape"]), _numbers(table["shape_signature"])
        limits.check(len(stored), limits.RANK, "it has a tensor of {} axes")
        if len(signature) != len(stored):
            signature = stored
        tensor = ir.Tensor(
            name=table["name"] or "",
            type=str(table["type"]).lower(),
            shape=tuple(1 if size < 0 else size for size in stored),
            free_axes=tuple(i for i, size in enumerate(stored) if min(size, signature[i]) < 0),
            has_rank=table["has_rank"],
            sparsity=table["sparsity"] and _sparsity(table["sparsity"]),
            is_variable=table["is_variable"],
        )
        if table["quantization"]:
            tensor = _with_quantization(tensor, table["quantization"])
        if (method := table.get("compression_type", "NONE")) != "NONE":
            return replace(tensor, unknown_feature=f"{method} compression")
        if identifier := table.get("external_buffer", 0):
            if identifier not in self.external:
                self.external[identifier] = self.external_buffer(identifier)
            raw = np.frombuffer(self.external[identifier], np.uint8)
        else:
            raw = self.buffer(table["buffer"])
        if not raw.size:
            return tensor
        start = 0 if identifier else flatbuffer.position_in(self.data, raw)
        self.extents[at] = Extent(start, raw.size, identifier)
        if lookup := self.lookups.get(at):
            self.compressed.add(at)
            values = self.buffer(lookup["values"])
            return self.expander.looked_up(tensor, raw, values, lookup["index_bits"])
        key = self.extents[at], tensor.type, tensor.shape, bool(tensor.sparsity)
        if key not in self.decoded:
            self.decoded[key] = buffers.from_bytes(raw, tensor)
        return replace(tensor, data=self.decoded[key])

    def buffer(self, index: int) -> NDArray[np.uint8]:
        if index == 0:
            return np.empty(0, np.uint8)
        table = _entry(self.root["buffers"], index, "buffer")
        return self.inline_or_appended(table["data"], table["offset"], table["size"])

    def inline_or_appended(
        self, inline: NDArray[np.uint8] | None, offset: int, size: int
    ) -> NDArray[np.uint8]:
        """Files over 2 GB keep their bytes after the flatbuffer. Offset 1 is a placeholder."""
        if offset > 1 and (inline is None or not inline.size):
            return np.frombuffer(flatbuffer.span(self.data, offset, size), np.uint8)
        return np.empty(0, np.uint8) if inline is None else inline

    def external_buffer(self, identifier: int) -> Bytes:
        entries = (e for e in self.root["external_buffers"] or () if e["id"] == identifier)
        if (entry := next(entries, None)) is None:
            raise FormatError(f"it is corrupt: it does not list external buffer {identifier}.")
        name = _entry(self.root["external_buffer_groups"], entry["group"], "buffer group")["name"]
        if entry["packing"] not in (None, "", "unpacked"):
            raise UnsupportedError(f"its weights in {name!r} use the packing {entry['packing']!r}.")
        if self.section is not None:
            return flatbuffer.span(self.section, entry["offset"], entry["length"])
        if self.folder is None:
            raise FormatError(f"its weights lie in {name!r}, so load it by path, not from bytes.")
        path = Path(os.path.realpath(self.folder / (name or "").replace("\0", "")))
        if not path.is_relative_to(self.folder.resolve()) or not os.path.isfile(path):
            raise FormatError(f"it needs the weights file {name!r} inside its own folder.")
        if entry["offset"] + entry["length"] > path.stat().st_size:
            raise FormatError(f"its weights file {name!r} is truncated. Download it again.")
        with path.open("rb") as file:
            file.seek(entry["offset"])
            return file.read(entry["length"])


def _lacks_option_table(dialect: Dialect, op: str, operator: Table) -> bool:
    """LiteRT reads another op's table as no table."""
    if (place := dialect.option_tables.get(op)) is None:
        return False
    field, table = place
    return operator[field] is None or operator[field][0] != table


def _options(dialect: Dialect, op: str, operator: Table) -> dict[str, Any]:
    if (place := dialect.option_tables.get(op)) is None:
        return {}
    field, table = place
    is_absent = _lacks_option_table(dialect, op, operator)
    options = dialect.schema.defaults(table) if is_absent else operator[field][1]
    return {name: _plain(value) for name, value in options.items()}


def _plain(value: Any) -> Any:
    if not isinstance(value, np.ndarray):
        return value
    return value.tobytes() if value.dtype == np.uint8 else _numbers(value)


def _with_quantization(tensor: ir.Tensor, table: Table) -> ir.Tensor:
    match table["details"]:
        case ("BlockwiseQuantization", blocks):
            zero_points = blocks["zero_points"] if blocks["zero_points"] >= 0 else None
            quantization = ir.BlockQuantization(
                blocks["scales"],
                zero_points,
                blocks["block_size"],
                _numbers(blocks.get("block_shape")),
            )
            return replace(tensor, block_quantization=quantization)
        case (kind, _):
            return replace(tensor, unknown_feature=f"quantization of the kind {kind}")
    scale, zero_point = table["scale"], table["zero_point"]
    if scale is None or not scale.size:
        return tensor
    if zero_point is None or not zero_point.size:
        zero_point = np.zeros(1, np.int64)
    if zero_point.size not in (1, scale.size):
        raise FormatError(
            f"tensor {tensor.name!r} has {scale.size} scales but {zero_point.size} zero points."
        )
    # Old depthwise biases give their filter's axis, although they have only one.
    axis = 0 if len(tensor.shape) == 1 else table["quantized_dimension"]
    return replace(tensor, quantization=ir.Quantization(scale, zero_point, axis))


def _sparsity(table: Table) -> ir.Sparsity:
    def level(stored: Table) -> ir.SparseLevel:
        if stored["format"] == "DENSE":
            return ir.SparseLevel(stored["dense_size"])
        vectors = (stored["array_segments"], stored["array_indices"])
        return ir.SparseLevel(stored["dense_size"], *(v and v[1].get("values") for v in vectors))

    levels = tuple(map(level, table["dim_metadata"] or ()))
    return ir.Sparsity(_numbers(table["traversal_order"]), _numbers(table["block_map"]), levels)


def _signature(table: Table, graphs: Sequence[ir.Graph]) -> ir.Signature:
    graph = _entry(graphs, table["subgraph_index"], "subgraph")

    def names(entries: list[Table] | None) -> dict[str, int]:
        for entry in entries or ():
            _entry(graph.tensors, entry["tensor_index"], "tensor")
        return {entry["name"] or "": entry["tensor_index"] for entry in entries or ()}

    name = table["signature_key"] or ""
    return ir.Signature(name, graph.index, names(table["inputs"]), names(table["outputs"]))
