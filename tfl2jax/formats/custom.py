"""The options of custom ops: a flexbuffer map, or for some of MediaPipe's a C struct."""

import struct
from typing import Any

from flatbuffers import flexbuffers

from tfl2jax.formats.dialects import TFLITE

_POOL = "padding stride_w stride_h filter_width filter_height fused_activation_function".split()
_STRUCTS = {
    "Convolution2DTransposeBias": _POOL[:3],
    "MaxPoolingWithArgmax2D": _POOL,
    "MaxUnpooling2D": _POOL,
}
_ENUMS = {
    "padding": {1: "SAME", 2: "VALID"},
    "fused_activation_function": TFLITE.schema.enums["ActivationFunctionType"],
}


def decode_options(name: str, data: bytes) -> dict[str, Any]:
    """Bytes in any other form come back whole, as `custom_options`."""
    if not data:
        return {}
    if (fields := _STRUCTS.get(name)) and len(data) >= 4 * len(fields):
        stored = zip(fields, struct.unpack_from(f"<{len(fields)}i", data), strict=True)
        return {field: _ENUMS.get(field, {}).get(number, number) for field, number in stored}
    try:
        options = _plain(flexbuffers.GetRoot(data), budget=[8 * len(data)])
    except Exception:  # The package checks nothing, so other bytes fail in any way at all.
        options = None
    return options if isinstance(options, dict) else {"custom_options": data}


def _plain(value: Any, budget: list[int]) -> Any:
    """Offsets may alias, so the number of values is held to what the bytes could really store."""
    budget[0] -= 1
    if budget[0] < 0:
        raise ValueError
    if value.IsMap:
        keys, values = value.AsMap.Keys, value.AsMap.Values
        return {keys[i].AsKey: _plain(values[i], budget) for i in range(len(keys))}
    if value.IsVector or value.IsTypedVector:
        items = value.AsVector if value.IsVector else value.AsTypedVector
        return tuple(_plain(items[i], budget) for i in range(len(items)))
    plain = value.Value
    return tuple(plain) if isinstance(plain, list) else plain
