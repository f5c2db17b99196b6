"""Ties generated code to the executables that call it.

A call carries its machine code as an attribute. XLA instantiates each call when it builds or loads
an executable, and releases it with that executable. So code outlives its model if it has to, comes
back from JAX's persistent cache, and is freed.
"""

import ctypes
import functools
import io
import struct
import threading
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from tfl2jax import extension
from tfl2jax.codegen import assembly, handler, objects
from tfl2jax.codegen import ffi_types as ffi
from tfl2jax.codegen.programs import Compiled

TARGET = "tfl2jax_generated_3"
"""The number changes with the format of the attribute or the table, or with kernels' signature."""

_HEADER, _SIZE = struct.Struct("6q"), struct.Struct("q")
_Function = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)
_LOCK = threading.Lock()


def attribute(compiled: Compiled, samples: int, threads: int, *, is_long: bool) -> bytes:
    header = compiled.arena_bytes, samples, compiled.tile, threads, compiled.team, is_long
    parts = compiled.table, " ".join(compiled.kernels).encode(), *compiled.kernels.values()
    return _HEADER.pack(*header) + b"".join(_SIZE.pack(len(part)) + part for part in parts)


def _parts_of(attribute: bytes) -> Iterator[bytes]:
    stream = io.BytesIO(attribute[_HEADER.size :])
    while size := stream.read(_SIZE.size):
        yield stream.read(*_SIZE.unpack(size))


class Linked:
    """A program's table and the addresses of its kernels, which last as long as this does."""

    def __init__(self, table: bytes, kernels: Mapping[str, bytes]):
        self._engine = assembly.linked(*kernels.values())
        addresses = np.array([self._engine.get_function_address(x) for x in kernels], np.uintp)
        self._arrays = np.frombuffer(table, np.int64).copy(), addresses
        self.table, self.kernels = (x.ctypes.data for x in self._arrays)


def _ask(frame: ffi.CallFrame, function: str, **values: Any) -> int | None:
    """Calls one of XLA's functions, and returns its error."""
    structure = getattr(ffi, f"{function}_Args")
    arguments = structure(struct_size=ctypes.sizeof(structure), **values)
    callee = _Function(getattr(ffi.Api.from_address(frame.api), function))
    error: int | None = callee(ctypes.addressof(arguments))
    return error


def _error(frame: ffi.CallFrame, text: str) -> int | None:
    message = ctypes.create_string_buffer(text.encode())
    address = ctypes.addressof(message)
    return _ask(frame, "Error_Create", message=address, errc=ffi.ERROR_CODE_INTERNAL)


def _only_attribute(frame: ffi.CallFrame) -> bytes:
    address = ctypes.c_size_t.from_address(frame.attrs.attrs).value
    span = ffi.ByteSpan.from_address(address)
    return ctypes.string_at(span.ptr, span.len)


class _Loader:
    def __init__(self) -> None:
        self._engine = assembly.linked(objects.object_code(handler.text()))
        self.run = self._engine.get_function_address("run")
        self._lock = threading.Lock()
        self.programs: list[tuple[handler.Loaded, Linked]] = []
        self._callback = _Function(self._handle)
        instantiate = ctypes.cast(self._callback, ctypes.c_void_p).value
        assert instantiate
        describe = self._engine.get_global_value_address("describe")
        ctypes.c_void_p.from_address(describe).value = instantiate
        self._type_id = self._engine.get_global_value_address("type_id")
        release = self._engine.get_function_address("release")
        self._type = ffi.TypeInfo(struct_size=ctypes.sizeof(ffi.TypeInfo), deleter=release)
        # Executables may be destroyed after every module has been.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))
        extension.register_handler(
            TARGET,
            instantiate=instantiate,
            execute=self._engine.get_function_address("execute"),
            type_id=self._type_id,
            type_info=ctypes.addressof(self._type),
        )

    def _handle(self, address: int) -> int | None:
        frame = ffi.CallFrame.from_address(address)
        if frame.extension_start:
            question = ffi.Metadata_Extension.from_address(frame.extension_start)
            self._describe(ffi.Metadata.from_address(question.metadata))
            return None
        try:
            program = self._load(_only_attribute(frame))
        except BaseException as error:  # Nothing may unwind through XLA.
            return _error(frame, f"tfl2jax could not load its code: {error!r}")
        state = ctypes.addressof(program)
        return _ask(frame, "State_Set", ctx=frame.ctx, type_id=self._type_id, state=state)

    def _describe(self, metadata: ffi.Metadata) -> None:
        size = ctypes.sizeof(ffi.Api_Version)
        metadata.api_version = ffi.Api_Version(size, None, *ffi.API_VERSION)
        metadata.traits = 0
        metadata.state_type_id = ctypes.c_int64.from_address(self._type_id).value

    def _load(self, attribute: bytes) -> handler.Loaded:
        table, names, *kernels = _parts_of(attribute)
        linked = Linked(table, dict(zip(names.decode().split(), kernels, strict=True)))
        program = handler.Loaded(linked.table, linked.kernels, *_HEADER.unpack_from(attribute))
        with self._lock:
            self.programs = [pair for pair in self.programs if not pair[0].is_released]
            self.programs.append((program, linked))
        return program


_loader = functools.cache(_Loader)


def start() -> _Loader:
    """Registers the handler with XLA, once."""
    with _LOCK:
        return _loader()
