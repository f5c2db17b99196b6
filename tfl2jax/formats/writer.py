"""The IR to a model file's bytes."""

import hashlib
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tfl2jax import ir
from tfl2jax.errors import UnsupportedError
from tfl2jax.formats import buffers, flatbuffer, metadata, tflite
from tfl2jax.formats.flatbuffer import Table

_LAST_ONE_BYTE_CODE = 127


def write(module: ir.Module) -> bytes:
    data = flatbuffer.encode(_Writer().model(module), tflite.SCHEMA)
    return metadata.append_archive(data, module.associated_files)


def _bytes(content: bytes) -> NDArray[np.uint8]:
    return np.frombuffer(content, np.uint8)


class _Writer:
    def __init__(self) -> None:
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
            "version": tflite.VERSION,
            "operator_codes": [_operator_code(*code) for code in self.codes],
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
        table = {
            "opcode_index": self.codes.setdefault((node.op, node.version), len(self.codes)),
            "inputs": [-1 if tensor is None else tensor for tensor in node.inputs],
            "outputs": node.outputs,
            "custom_options": _bytes(node.custom_options) if node.custom_options else None,
            "intermediates": node.intermediates or None,
        }
        if place := tflite.options_table(node.op):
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
            "quantization": _quantization(tensor),
            "is_variable": tensor.is_variable,
            "sparsity": tensor.sparsity and _sparsity(tensor.sparsity),
            "shape_signature": signature if tensor.free_axes else None,
            "has_rank": tensor.has_rank,
        }

    def buffer(self, raw: NDArray[np.uint8]) -> int:
        """Equal contents share a buffer, as the weights of several signatures do."""
        digest = hashlib.sha256(raw.data).digest()
        if digest not in self.buffer_by_digest:
            self.buffer_by_digest[digest] = len(self.buffers)
            self.buffers.append({"data": raw})
        return self.buffer_by_digest[digest]


def _operator_code(op: str, version: int) -> Table:
    builtin, _, custom_code = op.partition(":")
    number = tflite.SCHEMA.number("BuiltinOperator", builtin)
    return {
        "deprecated_builtin_code": min(number, _LAST_ONE_BYTE_CODE),
        "custom_code": custom_code or None,
        "version": version,
        "builtin_code": number,
    }


def _quantization(tensor: ir.Tensor) -> Table | None:
    if blocks := tensor.block_quantization:
        details = {
            "scales": blocks.scales,
            "zero_points": -1 if blocks.zero_points is None else blocks.zero_points,
            "block_size": blocks.block_size,
            "block_shape": blocks.block_shape or None,
        }
        return {"details": ("BlockwiseQuantization", details)}
    if tensor.quantization is None:
        return None
    scale, zero_point = map(np.atleast_1d, tensor.quantization)
    axis = tensor.quantization.axis
    return {"scale": scale, "zero_point": zero_point, "quantized_dimension": axis}


def _sparsity(sparsity: ir.Sparsity) -> Table:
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
