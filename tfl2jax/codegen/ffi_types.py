"""The structures of XLA's foreign function interface that the handler touches.

The names are those of `xla/ffi/api/c_api.h`, which jaxlib ships and a test holds these against.
"""

import ctypes
from typing import Any

API_VERSION = 0, 3
"""The oldest that has all of this."""

_TYPES: dict[str, Any] = {"": ctypes.c_int64, "int": ctypes.c_int32, "ptr": ctypes.c_void_p}
_HEADER = "struct_size, extension_start: ptr"


def fields(listed: str, **nested: Any) -> list[tuple[str, Any]]:
    """From `name: type, ...`. A field without a type has 64 bits."""
    entries = (entry.partition(":") for entry in listed.split(","))
    return [(name.strip(), (_TYPES | nested)[kind.strip()]) for name, _, kind in entries]


def _structure(listed: str, **nested: Any) -> Any:
    return type("Structure", (ctypes.Structure,), {"_fields_": fields(listed, **nested)})


Api_Version = _structure(f"{_HEADER}, major_version: int, minor_version: int")
Api = _structure(
    f"{_HEADER}, api_version: version, internal_api, Error_Create, Error_GetDetails, "
    "Error_Destroy, Handler_Register, Stream_Get, Type_Register, InvokeContext_Get, State_Set, "
    "State_Get, DeviceMemory_Allocate, DeviceMemory_Free, ThreadPool_Schedule, ThreadPool_NumThreads",
    version=Api_Version,
)
Buffer = _structure(f"{_HEADER}, dtype: int, data: ptr")
ByteSpan = _structure("ptr: ptr, len")
Args = _structure(f"{_HEADER}, size, types: ptr, args: ptr")
Attrs = _structure(f"{_HEADER}, size, types: ptr, names: ptr, attrs: ptr")
CallFrame = _structure(
    f"{_HEADER}, api: ptr, ctx: ptr, stage: int, args: buffers, rets: buffers, attrs: attributes",
    buffers=Args,
    attributes=Attrs,
)
Metadata = _structure(
    "struct_size, api_version: version, traits: int, state_type_id", version=Api_Version
)
Metadata_Extension = _structure(
    "extension_base: base, metadata: ptr", base=_structure("struct_size, type: int, next: ptr")
)
TypeInfo = _structure(f"{_HEADER}, deleter: ptr")
Error_Create_Args = _structure(f"{_HEADER}, message: ptr, errc: int")
Error_Destroy_Args = _structure(f"{_HEADER}, error: ptr")
State_Set_Args = _structure(f"{_HEADER}, ctx: ptr, stage: int, type_id: ptr, state: ptr")
State_Get_Args = _structure(f"{_HEADER}, ctx: ptr, stage: int, type_id: ptr, state: ptr")
ThreadPool_Schedule_Args = _structure(f"{_HEADER}, ctx: ptr, task: ptr, data: ptr")
ThreadPool_NumThreads_Args = _structure(f"{_HEADER}, ctx: ptr, num_threads: ptr")
