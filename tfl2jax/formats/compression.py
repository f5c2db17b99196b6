"""TFLite Micro's compressed constants, which are expanded as the file is read.

Older files describe them in a metadata entry. Newer ones put a decode op in front of each reader.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tfl2jax import limits
from tfl2jax.errors import FormatError
from tfl2jax.formats import flatbuffer
from tfl2jax.formats.flatbuffer import Bytes, Table
from tfl2jax.formats.schema import load_schema
from tfl2jax.ir import DTYPES, Graph, Node, Tensor, TensorId, frozen

ENTRY = "COMPRESSION_METADATA"
DECODE = "CUSTOM:TFLM_DECODE"

Raw = NDArray[np.uint8]

_SCHEMA = load_schema("compression.schema", root="Compression", identifier=b"")
_HEADER_BYTES = 16
_KIND, _VERSION, _SETTINGS, _TABLE_SIZE = 0, 4, 5, 6
"""Places in a decode op's header."""


def described(entry: Bytes) -> dict[TensorId, Table]:
    graphs = flatbuffer.decode(entry, _SCHEMA)["subgraphs"] or ()
    return {
        TensorId(index, table["tensor"]): table
        for index, graph in enumerate(graphs)
        for table in graph["tensors"] or ()
    }


class Expander:
    """Counts what one file expands to."""

    def __init__(self) -> None:
        self._size = 0

    def looked_up(self, tensor: Tensor, indices: Raw, values: Raw, bits: int) -> Tensor:
        """Each channel has an equal share of the values."""
        share = len(values) // tensor.dtype.itemsize // np.size(_zero_points(tensor))
        return self._expanded(tensor, lambda: _from_tables(tensor, indices, values, bits, share))

    def decoded(self, graph: Graph) -> Graph:
        """A decode op that is not understood stays, and so is refused by name."""
        tensors, nodes = list(graph.tensors), []
        for node in graph.nodes:
            if not (parts := _encoded_parts(graph, node)):
                nodes.append(node)
            for index, (codes, extra) in zip(node.outputs, parts, strict=False):
                tensors[index] = self._decoded(tensors[index], codes, extra)
        return replace(graph, tensors=tuple(tensors), nodes=tuple(nodes))

    def _decoded(self, tensor: Tensor, codes: Raw, extra: Raw) -> Tensor:
        header, body = extra[:_HEADER_BYTES].tolist(), extra[_HEADER_BYTES:]
        return self._expanded(tensor, lambda: _DECODERS[header[_KIND]](tensor, codes, body, header))

    def _expanded(self, tensor: Tensor, values: Callable[[], NDArray[Any]]) -> Tensor:
        self._size += limits.size_in_bytes(tensor.shape, tensor.dtype)
        limits.check(self._size, limits.UNSTORED_BYTES, "its compressed tensors take {} bytes")
        try:
            if tensor.type not in DTYPES:
                raise ValueError
            return replace(tensor, data=frozen(values().reshape(tensor.shape), tensor.dtype))
        except (IndexError, ValueError, OverflowError):
            raise FormatError(
                f"the compressed values of tensor {tensor.name!r} do not fit it. Compress it again."
            ) from None


def _encoded_parts(graph: Graph, node: Node) -> list[tuple[Raw, Raw]]:
    if node.op != DECODE or len(node.inputs) != 2 * len(node.outputs):
        return []
    stored = [tensor.data if tensor else None for tensor in graph.tensors_of(node)[0]]
    raw = [x.ravel().view(np.uint8) for x in stored if x is not None and x.dtype != object]
    is_known = len(raw) == len(stored) and all(
        len(x) >= _HEADER_BYTES and x[_KIND] < len(_DECODERS) and x[_VERSION] == 1
        for x in raw[1::2]
    )
    return list(zip(raw[::2], raw[1::2], strict=True)) if is_known else []


def _zero_points(tensor: Tensor) -> NDArray[Any]:
    """Shaped to broadcast against the tensor."""
    if not tensor.quantization or tensor.quantization.axis is None:
        return np.asarray(tensor.quantization.zero_point if tensor.quantization else 0)
    after = max(len(tensor.shape) - 1 - tensor.quantization.axis, 0)
    return np.reshape(tensor.quantization.zero_point, (-1, *[1] * after))


def _fields(codes: Raw, count: int, bits: int) -> Raw:
    """High bits come first."""
    rows = np.unpackbits(codes)[: count * bits].reshape(count, bits)
    return np.packbits(rows, axis=1)[:, 0] >> (8 - bits)


def _whole(values: Raw, dtype: Any) -> NDArray[Any]:
    return np.frombuffer(values, dtype, len(values) // np.dtype(dtype).itemsize)


def _from_tables(tensor: Tensor, codes: Raw, values: Raw, bits: int, share: int) -> NDArray[Any]:
    indices = _fields(codes, math.prod(tensor.shape), bits).reshape(tensor.shape)
    channels = _zero_points(tensor)
    starts = share * np.arange(channels.size, dtype=np.int32).reshape(channels.shape)
    return np.asarray(_whole(values, tensor.dtype)[starts + indices])


def _by_look_up(tensor: Tensor, codes: Raw, body: Raw, header: list[int]) -> NDArray[Any]:
    return _from_tables(tensor, codes, body, header[_SETTINGS] & 7, header[_TABLE_SIZE])


def _by_huffman(tensor: Tensor, codes: Raw, body: Raw, header: list[int]) -> NDArray[Any]:
    """An entry has a flag, a count of bits, and either a symbol or the way to the next table."""
    width, first_bits = 32 if header[_SETTINGS] & 1 else 16, 1 + (header[_SETTINGS] >> 4)
    entries, value_bits = _whole(body, f"<u{width // 8}").tolist(), width - 5
    padded = np.concatenate([codes, np.zeros(4, np.uint8)]).astype(np.int32)
    windows = (padded[:-2] << 16 | padded[1:-1] << 8 | padded[2:]).tolist()
    if math.prod(tensor.shape) > 8 * len(codes):
        raise ValueError
    symbols, position = [], 0
    for _ in range(math.prod(tensor.shape)):
        at, bits = 0, first_bits
        while True:
            at += windows[position >> 3] >> 24 - bits - (position & 7) & (1 << bits) - 1
            flagged, value = divmod(entries[at], 1 << value_bits)
            is_symbol, count = divmod(flagged, 16)
            if is_symbol:
                break
            at, position, bits = at + value, position + bits, count + 1
        position += min(count, bits)
        symbols.append(value)
    return np.array(symbols, np.int32).astype(tensor.dtype)


def _by_pruning(tensor: Tensor, codes: Raw, body: Raw, _: list[int]) -> NDArray[Any]:
    """One bit for each value says whether it is stored, or is the zero point."""
    is_stored = _fields(codes, math.prod(tensor.shape), 1).reshape(tensor.shape).view(bool)
    values = np.broadcast_to(_zero_points(tensor), tensor.shape).astype(tensor.dtype, order="C")
    values[is_stored] = _whole(body, tensor.dtype)[np.arange(is_stored.sum())]
    return values


_DECODERS = _by_look_up, _by_huffman, _by_pruning
