"""A TFLiteSettings flatbuffer, as the options that it amounts to."""

from typing import Any

from tfl2jax.formats import flatbuffer
from tfl2jax.formats.schema import load_schema

SCHEMA = load_schema("settings.schema", root="TFLiteSettings", identifier=b"")

_FORCE_FLOAT16 = 4


def read_settings(data: bytes) -> tuple[dict[str, Any], str]:
    """The options by key, and the text of any further ones."""
    root = flatbuffer.decode(data, SCHEMA)

    def field(table: str, name: str) -> Any:
        return root[table] and root[table][name]

    found: dict[str, Any] = {}
    fallback = ["CpuAcc"] if field("fallback", "on_compilation_error") else []
    threads, cache = field("cpu", "num_threads"), field("caching", "cache_dir")
    if root["armnn"]:  # It wins whatever the delegate is, as it does in Arm NN.
        found = {
            "backends": root["armnn"]["backends"],
            "enable-fast-math": root["armnn"]["fastmath"],
        }
    elif root["delegate"] == "GPU":
        found["backends"] = ["GpuAcc", *fallback]
        priority, cache = field("gpu", "first_priority"), field("gpu", "cache_directory") or cache
        is_lossy = (
            field("gpu", "is_precision_loss_allowed")
            if priority == "AUTO"
            else priority in ("LATENCY", "MEMORY")
        )
        found["reduce-fp32-to-fp16"] = is_lossy or None
    elif root["delegate"] in ("NONE", "XNNPACK"):
        threads = field("xnnpack", "num_threads") or threads
        is_lossy = (field("xnnpack", "flags") or 0) & _FORCE_FLOAT16
        found = {"backends": "CpuAcc", "reduce-fp32-to-fp16": bool(is_lossy) or None}
    else:
        found["backends"] = [str(root["delegate"]), *fallback]
    if threads and threads > 0:
        found["number-of-threads"] = threads
    if cache:
        found |= {"cached-network-filepath": cache, "save-cached-network": True}
    given = {key: value for key, value in found.items() if value is not None}
    return given, field("armnn", "additional_parameters") or ""
