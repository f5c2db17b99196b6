"""What tfl2jax assumes of JAX's extension points, and of XLA's foreign function interface."""

import ctypes
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checking import ROOT

from tfl2jax import extension
from tfl2jax.codegen import ffi_types

STRUCTURES = [x for x in vars(ffi_types).values() if isinstance(x, type) and hasattr(x, "_fields_")]
SCALARS = {
    "int": ctypes.c_int,
    "int64_t": ctypes.c_int64,
    "size_t": ctypes.c_size_t,
    "XLA_FFI_Handler_Traits": ctypes.c_uint32,
}


def test_one_module_uses_the_extension_points():
    points = r"\bjax(\.|\s+import\s+(\([^)]*|.*)\b)(extend|ffi|interpreters|_src)\b"
    users = [
        path.name
        for path in (ROOT / "tfl2jax").rglob("*.py")
        if re.search(points, path.read_text())
    ]
    assert users == ["extension.py"]


@pytest.fixture(scope="module")
def header():
    text = Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h").read_text()
    text = re.sub(r"//.*", "", text)
    text = re.sub(r"_XLA_FFI_API_STRUCT_FIELD\(XLA_FFI_(\w+)\)", r"void* \1", text)
    return re.sub(r"\(\*(\w+)\)\(.*\)", r"* \1", text)  # Pointers to functions.


def declared(header, name):
    """The header's type of this name."""
    if "*" in name:
        return ctypes.c_void_p
    if name in SCALARS:
        return SCALARS[name]
    if re.search(rf"typedef enum {{[^}}]*}} {name};", header):
        return ctypes.c_int
    (body,) = re.findall(rf"struct {name} {{([^}}]*)}}", header)
    members = re.findall(r"\s*([^;]+?)\s+(\w+);", body)
    fields = [(field, declared(header, kind)) for kind, field in members]
    return type(name, (ctypes.Structure,), {"_fields_": fields})


@pytest.mark.parametrize("ours", STRUCTURES, ids=lambda structure: structure.__name__)
def test_offsets_are_those_of_jaxlib_s_header(ours, header):
    theirs = declared(header, f"XLA_FFI_{ours.__name__}")
    for name, _ in ours._fields_:
        if not name.startswith("_"):
            assert getattr(ours, name).offset == getattr(theirs, name).offset, name
            assert getattr(ours, name).size == getattr(theirs, name).size, name


def test_constants_are_those_of_jaxlib_s_header(header):
    major, minor = map(int, re.findall(r"#define XLA_FFI_API_M\w+ (\d+)", header))
    assert ffi_types.API_VERSION[0] == major and ffi_types.API_VERSION[1] <= minor
    codes = dict(re.findall(r"XLA_FFI_Error_Code_(\w+) = (\d+)", header))
    assert int(codes["INTERNAL"]) == ffi_types.ERROR_CODE_INTERNAL
    assert int(codes["RESOURCE_EXHAUSTED"]) == ffi_types.ERROR_CODE_RESOURCE_EXHAUSTED


PREFERRED, PORTABLE = 2, 3
ONES = np.ones(4, np.float32)


def chosen(x):
    """The factor tells which way was taken."""
    return extension.on_one_cpu(lambda x: PREFERRED * x, lambda x: PORTABLE * x, x)


def exported(function):
    return jax.export.export(jax.jit(function))(ONES).call


def scanned(function):
    return lambda x: jax.lax.map(function, x)


def gradient(function):
    return jax.grad(lambda x: jnp.sum(function(x)))


@pytest.mark.parametrize(
    ("transform", "way"),
    [
        (jax.jit, PREFERRED),
        (jax.vmap, PREFERRED),
        (scanned, PREFERRED),
        (jax.checkpoint, PREFERRED),
        (gradient, PORTABLE),
        (jax.jacfwd, PORTABLE),
        (exported, PORTABLE),
        (lambda function: exported(jax.vmap(function)), PORTABLE),
        (lambda function: gradient(jax.vmap(function)), PORTABLE),
    ],
)
def test_the_way_is_settled_by_the_transformation(transform, way):
    with jax.default_device(jax.local_devices(backend="cpu")[0]):
        assert np.max(transform(chosen)(ONES)) == way


@pytest.mark.parametrize("platforms", [("cuda",), ("cpu", "cuda")])
def test_other_platforms_get_the_portable_way(platforms):
    text = jax.jit(chosen).trace(ONES).lower(lowering_platforms=platforms).as_text()
    assert f"dense<{PORTABLE}.0" in text and f"dense<{PREFERRED}.0" not in text
