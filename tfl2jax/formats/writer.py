"""The IR to a model file's bytes."""

import hashlib
import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tfl2jax import ir
from tfl2jax.errors import UnsupportedError
from tfl2jax.formats import archives, buffers, circle, flatbuffer
from tfl2jax.formats.dialects import DIALECTS, ONE_BYTE_PLACEHOLDER, Dialect
from tfl2jax.formats.flatbuffer import Table
from tfl2jax.limits import ceil_div

MOST_INLINE_BYTES = 2**30
"""A flatbuffer holds at most 2 GB, so a large model's weights follow it instead."""


def write(module: ir.Module, *, shares_buffers: bool = True) -> bytes:
    """The module as a new file of its own dialect, which holds only what the IR describes."""
    dialect = DIALECTS[module.dialect]
    root = _Writer(dialect, shares_buffers).model(module.mapped(circle.with_ggml_blocks))
    contents = [buffer["data"] for buffer in root["buffers"][1:]]
    if sum(map(len, contents)) <= MOST_INLINE_BYTES:
        data = flatbuffer.encode(root, dialect.schema)
    else:
        data = _with_buffers_behind(root, contents, dialect)
    return archives.with_appended(data, module.associated_files)


def _with_buffers_behind(root: Table, contents: list[NDArray[np.uint8]], dialect: Dialect) -> bytes:
    def head(start: int) -> bytes:
        offsets = itertools.accumulate((len(x) + -len(x) % 16 for x in contents), initial=start)
        placed = [{"offset": at, "size": len(x)} for at, x in zip(offsets, contents, strict=False)]
        return flatbuffer.encode({**root, "buffers": [{}, *placed]}, dialect.schema)

    size = ceil_div(len(head(16)), 16) * 16
    padded = (part for x in contents for part in (x.data, bytes(-len(x) % 16)))
    return b"".join([head(size).ljust(size, b"\0"), *padded])


def _bytes(content: bytes) -> NDArray[np.uint8]:
    return np.frombuffer(content, np.uint8)


class _Writer:
    def __init__(self, dialect: Dialect, shares_buffers: bool) -> None:
        self.dialect = dialect
        self.shares_buffers = shares_buffers
        self.codes: dict[tuple[str, int], int] = {}
        self.buffers: list[Table] = [{}]
        self.buffer_by_digest: dict[bytes, int] = {}

    def model(self, module: ir.Module) -> Table:
        subgraphs = [self.graph(graph) for graph in module.graphs]
        entries = [
            {"name": name, "buffer": self.buffer(_bytes(content))}
            for name, content in module.metadata.items()
        ]
        return {
            "version": self.dialect.version,
            "operator_codes": [_operator_code(self.dialect, *code) for code in self.codes],
            "subgraphs": subgraphs,
            "description": module.description,
            "buffers": self.buffers,
            "metadata": entries,
            "signature_defs": [_signature(signature) for signature in module.signatures],
        }

    def graph(self, graph: ir.Graph) -> Table:
        return {
            "tensors": [self.tensor(tensor) for tensor in graph.tensors],
            "inputs": graph.inputs,
            "outputs": graph.outputs,
            "operators": [self.operator(node) for node in graph.nodes],
            "name": graph.name,
        }

    def operator(self, node: ir.Node) -> Table:
        if flatbuffer.UNKNOWN_SLOTS in node.options or node.op.startswith("BUILTIN_"):
            raise UnsupportedError(
                f"Cannot write {node.op}: it is newer than this version's schema."
            )
        table = {
            "opcode_index": self.codes.setdefault((node.op, node.version), len(self.codes)),
            "inputs": [-1 if tensor is None else tensor for tensor in node.inputs],
            "outputs": node.outputs,
            "custom_options": _bytes(node.custom_options) if node.custom_options else None,
            "intermediates": node.intermediates or None,
        }
        if not node.lacks_option_table and (place := self.dialect.option_tables.get(node.op)):
            options = {k: _bytes(v) if isinstance(v, bytes) else v for k, v in node.options.items()}
            table[place[0]] = (place[1], options)
        return table

    def tensor(self, tensor: ir.Tensor) -> Table:
        if tensor.unknown_feature:
            raise UnsupportedError(
                f"Cannot write {tensor.name!r}: it has {tensor.unknown_feature}."
            )
        data = tensor.data
        signature = [-1 if size is None else size for size in tensor.declared_shape]
        return {
            "shape": tensor.shape,
            "type": tensor.type.upper(),
            "buffer": 0 if data is None else self.buffer(buffers.to_bytes(data, tensor)),
            "name": tensor.name,
            "quantization": quantization_table(tensor),
            "is_variable": tensor.is_variable,
            "sparsity": tensor.sparsity and sparsity_table(tensor.sparsity),
            "shape_signature": signature if tensor.free_axes else None,
            "has_rank": tensor.has_rank,
        }

    def buffer(self, raw: NDArray[np.uint8]) -> int:
        """Equal contents share a buffer, as the weights of several signatures do."""
        digest = hashlib.sha256(raw.data).digest()
        if digest not in self.buffer_by_digest or not self.shares_buffers:
            self.buffer_by_digest[digest] = len(self.buffers)
            self.buffers.append({"data": raw})
        return self.buffer_by_digest[digest]


def _operator_code(dialect: Dialect, op: str, version: int) -> Table:
    builtin, _, custom_code = op.partition(":")
    number = dialect.schema.number("BuiltinOperator", builtin)
    return {
        "deprecated_builtin_code": min(number, ONE_BYTE_PLACEHOLDER),
        "custom_code": custom_code or None,
        "version": version,
        "builtin_code": number,
    }


def quantization_table(tensor: ir.Tensor) -> Table | None:
    if blocks := tensor.block_quantization:
        details: Table = {
            "scales": blocks.scales,
            "zero_points": -1 if blocks.zero_points is None else blocks.zero_points,
            "block_size": blocks.block_size,
        }
        details |= {"block_shape": blocks.block_shape} if blocks.block_shape else {}
        return {"details": ("BlockwiseQuantization", details)}
    if tensor.quantization is None:
        return None
    scale, zero_point = map(np.atleast_1d, tensor.quantization)
    axis = tensor.quantization.axis
    return {"scale": scale, "zero_point": zero_point, "quantized_dimension": axis}


def sparsity_table(sparsity: ir.Sparsity) -> Table:
    def vector(values: NDArray[Any] | None) -> tuple[str, Table] | None:
        if values is None:
            return None
        return f"{values.dtype.name.capitalize()}Vector", {"values": values}

    levels = [
        {
            "format": "DENSE" if level.segments is None else "SPARSE_CSR",
            "dense_size": level.dense_size,
            "array_segments": vector(level.segments),
            "array_indices": vector(level.indices),
        }
        for level in sparsity.levels
    ]
    order, block_map = sparsity.traversal_order, sparsity.block_map
    return {"traversal_order": order, "block_map": block_map, "dim_metadata": levels}


def _signature(signature: ir.Signature) -> Table:
    def entries(names: Mapping[str, int]) -> list[Table]:
        return [{"name": name, "tensor_index": index} for name, index in names.items()]

    return {
        "inputs": entries(signature.inputs),
        "outputs": entries(signature.outputs),
        "signature_key": signature.name,
        "subgraph_index": signature.graph,
    }
