"""Ties generated code to the executables that call it.

A call carries its machine code as an attribute. XLA instantiates each call when it builds or loads
an executable, and releases it with that executable. So code outlives its model if it has to, comes
back from JAX's persistent cache, and is freed.
"""

import ctypes
import functools
import struct
import threading
from typing import Any

from tfl2jax import extension
from tfl2jax.codegen import assembly, handler
from tfl2jax.codegen import ffi_types as ffi
from tfl2jax.codegen.programs import ENTRY, Compiled

TARGET = "tfl2jax_generated_1"
"""The number changes with the attribute's format, or with the entry's signature."""

_HEADER = struct.Struct("4q")
_Function = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)
_INTERNAL_ERROR = 13
_LOCK = threading.Lock()


def attribute(compiled: Compiled, samples: int, threads: int) -> bytes:
    return _HEADER.pack(compiled.arena_bytes, samples, compiled.tile, threads) + compiled.code


def _ask(frame: Any, function: str, structure: Any, **values: Any) -> int | None:
    """Calls XLA, and returns its error."""
    arguments = structure(struct_size=ctypes.sizeof(structure), **values)
    error: int | None = _Function(getattr(ffi.Api.from_address(frame.api), function))(
        ctypes.addressof(arguments)
    )
    return error


class _Loader:
    def __init__(self) -> None:
        self._engine = assembly.linked(assembly.object_code(handler.text()))
        self._lock = threading.Lock()
        self.programs: list[tuple[handler.Loaded, Any]] = []
        """Each with the engine that holds its code."""
        self._instantiate = _Function(self._handle)
        self._type_id = ctypes.c_int64.from_address(
            self._engine.get_global_value_address("type_id")
        )
        describe = ctypes.c_void_p.from_address(self._engine.get_global_value_address("describe"))
        describe.value = ctypes.cast(self._instantiate, ctypes.c_void_p).value
        release, execute = map(self._engine.get_function_address, ("release", "execute"))
        self._type = ffi.TypeInfo(struct_size=ctypes.sizeof(ffi.TypeInfo), deleter=release)
        # Executables may be destroyed after every module has been.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))
        extension.register_handler(
            TARGET,
            instantiate=describe.value or 0,
            execute=execute,
            type_id=ctypes.addressof(self._type_id),
            type_info=ctypes.addressof(self._type),
        )

    def _handle(self, address: int) -> int | None:
        frame = ffi.CallFrame.from_address(address)
        if frame.extension_start:
            self._describe(ffi.Metadata_Extension.from_address(frame.extension_start).metadata)
            return None
        try:
            state = ctypes.addressof(self._load(frame))
        except BaseException as error:  # Nothing may unwind through XLA.
            message = ctypes.create_string_buffer(
                f"tfl2jax could not load its code: {error!r}".encode()
            )
            return _ask(
                frame,
                "Error_Create",
                ffi.Error_Create_Args,
                message=ctypes.addressof(message),
                errc=_INTERNAL_ERROR,
            )
        type_id = ctypes.addressof(self._type_id)
        return _ask(
            frame, "State_Set", ffi.State_Set_Args, ctx=frame.ctx, type_id=type_id, state=state
        )

    def _describe(self, address: int) -> None:
        metadata = ffi.Metadata.from_address(address)
        metadata.api_version = ffi.Api_Version(
            ctypes.sizeof(ffi.Api_Version), None, *ffi.API_VERSION
        )
        metadata.traits, metadata.state_type_id = 0, self._type_id.value

    def _load(self, frame: Any) -> handler.Loaded:
        span = ffi.ByteSpan.from_address(ctypes.c_int64.from_address(frame.attrs.attrs).value)
        content = ctypes.string_at(span.ptr, span.len)
        engine = assembly.linked(content[_HEADER.size :])
        program = handler.Loaded(engine.get_function_address(ENTRY), *_HEADER.unpack_from(content))
        with self._lock:
            self.programs = [entry for entry in self.programs if not entry[0].is_released]
            self.programs.append((program, engine))
        return program


_loader = functools.cache(_Loader)


def start() -> _Loader:
    """Registers the handler with XLA, once."""
    with _LOCK:
        return _loader()
