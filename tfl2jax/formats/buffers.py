"""How a constant's values are laid out as bytes."""

import itertools
import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tfl2jax.errors import FormatError
from tfl2jax.ir import DTYPES, Tensor, frozen
from tfl2jax.limits import ceil_div

_SUB_BYTE_BITS = {"int2": 2, "int4": 4, "uint4": 4}
_PADDED_SCALAR = 16


def from_bytes(raw: NDArray[np.uint8], tensor: Tensor) -> NDArray[Any]:
    """The tensor's `data`: a view of `raw`, unless several values share a byte."""
    if tensor.type not in DTYPES:
        return _strings(raw, tensor) if tensor.type == "string" else raw
    bits = _SUB_BYTE_BITS.get(tensor.type, 8 * tensor.dtype.itemsize)
    shape = (8 * raw.size // bits,) if tensor.sparsity else tensor.shape
    count = math.prod(shape)
    needed = ceil_div(count * bits, 8)
    # Tools pad buffers. Only where the shape may just be missing is a longer one a fault.
    if raw.size < needed or (raw.size > needed and not _may_be_padded(tensor, raw.size)):
        raise FormatError(
            f"tensor {tensor.name!r} is {tensor.type}{list(shape)}, which takes {needed} bytes, "
            f"but its buffer has {raw.size}. Export the model again."
        )
    raw = raw[:needed]
    if bits < 8:
        return _unpacked(raw, bits).view(tensor.dtype)[:count].reshape(shape)
    if tensor.type == "bool":
        return frozen(raw.reshape(shape), bool)
    return raw.view(tensor.dtype).reshape(shape)


def _may_be_padded(tensor: Tensor, size: int) -> bool:
    return not tensor.sparsity and bool(tensor.shape or tensor.has_rank or size <= _PADDED_SCALAR)


def _strings(raw: NDArray[np.uint8], tensor: Tensor) -> NDArray[Any]:
    """A count, then where each string starts and the last one ends, and then their bytes."""
    content, words = raw.tobytes(), raw[: raw.size // 4 * 4].view("<i4")
    count = int(words[0]) if words.size else -1
    edges = words[1 : max(count, 0) + 2].astype(np.int64)
    if count < 0 or len(edges) <= count or (np.diff([0, *edges, raw.size]) < 0).any():
        raise FormatError(f"the strings of tensor {tensor.name!r} are corrupt. Export it again.")
    strings = frozen([content[a:b] for a, b in itertools.pairwise(edges.tolist())], object)
    return strings.reshape(tensor.shape) if count == math.prod(tensor.shape) else strings


def _joined(strings: list[bytes]) -> NDArray[np.uint8]:
    edges = itertools.accumulate(map(len, strings), initial=4 * (len(strings) + 2))
    head = np.array([len(strings), *edges], "<i4").tobytes()
    return np.frombuffer(b"".join([head, *strings]), np.uint8)


def _unpacked(raw: NDArray[np.uint8], bits: int) -> NDArray[Any]:
    """Read-only, with each field in the low bits of a byte of its own."""
    fields = 8 // bits
    spread = raw.astype(f"<u{fields}")
    for shift in [4] if bits == 4 else [12, 6]:
        spread |= spread << shift
    spread &= (2**bits - 1) * (2 ** (8 * fields) // 255)
    spread.flags.writeable = False
    return spread


def to_bytes(data: NDArray[Any], tensor: Tensor) -> NDArray[np.uint8]:
    if tensor.type not in DTYPES:
        return _joined(data.ravel().tolist()) if data.dtype == object else data
    values = np.asarray(data, tensor.dtype).ravel()
    if bits := _SUB_BYTE_BITS.get(tensor.type):
        fields = np.unpackbits(values.astype(np.uint8)[:, None], axis=1, bitorder="little")
        return np.packbits(fields[:, :bits], bitorder="little")
    return values.view(np.uint8)
