"""How a constant's values are laid out as bytes."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tfl2jax.errors import FormatError
from tfl2jax.ir import DTYPES, Tensor, frozen
from tfl2jax.limits import ceil_div

_SUB_BYTE_BITS = {"int2": 2, "int4": 4, "uint4": 4}


def from_bytes(raw: NDArray[np.uint8], tensor: Tensor) -> NDArray[Any]:
    """The tensor's `data`: a view of `raw`, unless several values share a byte."""
    if tensor.type not in DTYPES:
        return raw
    bits = _SUB_BYTE_BITS.get(tensor.type, 8 * tensor.dtype.itemsize)
    shape = (8 * raw.size // bits,) if tensor.sparsity else tensor.shape
    count = math.prod(shape)
    if raw.size != (needed := ceil_div(count * bits, 8)):
        raise FormatError(
            f"tensor {tensor.name!r} is {tensor.type}{list(shape)}, which takes {needed} bytes, "
            f"but its buffer has {raw.size}. Export the model again."
        )
    if bits < 8:
        return _unpacked(raw, bits).view(tensor.dtype)[:count].reshape(shape)
    if tensor.type == "bool":
        return frozen(raw.reshape(shape), bool)
    return raw.view(tensor.dtype).reshape(shape)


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
        return data
    values = np.asarray(data, tensor.dtype).ravel()
    if bits := _SUB_BYTE_BITS.get(tensor.type):
        fields = np.unpackbits(values.astype(np.uint8)[:, None], axis=1, bitorder="little")
        return np.packbits(fields[:, :bits], bitorder="little")
    return values.view(np.uint8)
