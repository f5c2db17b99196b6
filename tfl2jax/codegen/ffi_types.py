"""The structures of XLA's foreign function interface, as far as the handler touches them.

The names are those of `xla/ffi/api/c_api.h`, which jaxlib ships and a test holds these against.
A field that starts with an underscore only takes up room.
"""

from ctypes import Structure, c_int, c_int64, c_size_t, c_uint32, c_void_p

API_VERSION = 0, 3
"""The oldest that has all of this."""

ERROR_CODE_RESOURCE_EXHAUSTED = 8
ERROR_CODE_INTERNAL = 13

_HEADER = ("struct_size", c_size_t), ("extension_start", c_void_p)


class Api_Version(Structure):
    _fields_ = *_HEADER, ("major_version", c_int), ("minor_version", c_int)


class Api(Structure):
    _fields_ = (
        *_HEADER,
        ("api_version", Api_Version),
        ("internal_api", c_void_p),
        ("Error_Create", c_void_p),
        ("_error_details", c_void_p),
        ("Error_Destroy", c_void_p),
        ("_registries_and_contexts", c_void_p * 4),
        ("State_Set", c_void_p),
        ("State_Get", c_void_p),
        ("_device_memory", c_void_p * 2),
        ("ThreadPool_Schedule", c_void_p),
        ("ThreadPool_NumThreads", c_void_p),
    )


class Buffer(Structure):
    _fields_ = *_HEADER, ("dtype", c_int), ("data", c_void_p)


class ByteSpan(Structure):
    _fields_ = ("ptr", c_void_p), ("len", c_size_t)


class Args(Structure):
    _fields_ = *_HEADER, ("size", c_int64), ("types", c_void_p), ("args", c_void_p)


class Rets(Structure):
    _fields_ = *_HEADER, ("size", c_int64), ("types", c_void_p), ("rets", c_void_p)


class Attrs(Structure):
    _fields_ = (
        *_HEADER,
        ("size", c_int64),
        ("types", c_void_p),
        ("names", c_void_p),
        ("attrs", c_void_p),
    )


class CallFrame(Structure):
    _fields_ = (
        *_HEADER,
        ("api", c_void_p),
        ("ctx", c_void_p),
        ("stage", c_int),
        ("args", Args),
        ("rets", Rets),
        ("attrs", Attrs),
    )


class Metadata(Structure):
    _fields_ = (
        ("struct_size", c_size_t),
        ("api_version", Api_Version),
        ("traits", c_uint32),
        ("state_type_id", c_int64),
    )


class Metadata_Extension(Structure):
    _fields_ = ("extension_base", c_void_p * 3), ("metadata", c_void_p)


class TypeInfo(Structure):
    _fields_ = *_HEADER, ("deleter", c_void_p)


class Error_Create_Args(Structure):
    _fields_ = *_HEADER, ("message", c_void_p), ("errc", c_int)


class Error_Destroy_Args(Structure):
    _fields_ = *_HEADER, ("error", c_void_p)


_STATE = ("ctx", c_void_p), ("stage", c_int), ("type_id", c_void_p), ("state", c_void_p)


class State_Set_Args(Structure):
    _fields_ = *_HEADER, *_STATE


class State_Get_Args(Structure):
    _fields_ = *_HEADER, *_STATE


class ThreadPool_Schedule_Args(Structure):
    _fields_ = *_HEADER, ("ctx", c_void_p), ("task", c_void_p), ("data", c_void_p)


class ThreadPool_NumThreads_Args(Structure):
    _fields_ = *_HEADER, ("ctx", c_void_p), ("num_threads", c_void_p)
