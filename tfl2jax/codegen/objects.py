"""Each kernel is an object file of its own, which all programs that need it share."""

import contextlib
import functools
import hashlib
import math
import threading
import zlib
from concurrent.futures import Future
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import cachetools
import jax
import llvmlite

from tfl2jax import threads
from tfl2jax.codegen import assembly, nests
from tfl2jax.codegen.forms import Form
from tfl2jax.codegen.targets import Target

_KEPT_KERNELS = 2**12


@dataclass(frozen=True)
class Kernel:
    name: str
    """A digest of its code."""
    code: Future[bytes] = field(compare=False)
    """LLVM compiles some kernels while Python writes the next."""


@functools.lru_cache(_KEPT_KERNELS)
def kernel(form: Form, target: Target, samples: int, strides: tuple[int, ...]) -> Kernel:
    """For so many samples, which lie these strides apart, by pointer."""
    code, bits = nests.kernel(form.step(), target, samples, strides), 32 * target.lanes
    parts = [
        *sorted(code.declarations),
        code.definition("_", attributes="#0"),
        f'attributes #0 = {{ nounwind "tune-cpu"="{target.tuning or assembly.host_name()}" ',
        f'"prefer-vector-width"="{bits}" "min-legal-vector-width"="{bits}" }}',
    ]
    text = "\n".join(parts)
    name = f"kernel_{hashlib.sha256(text.encode()).hexdigest()[:32]}"
    return _started(name, text.replace("@_", f"@{name}", 1), target)


@cachetools.cached(
    cachetools.LRUCache(_KEPT_KERNELS),
    key=lambda name, _, target: (name, target),
    lock=threading.Lock(),
)
def _started(name: str, text: str, target: Target) -> Kernel:
    return Kernel(name, threads.submit("llvm", threads.core_count(), object_code, text, target))


def object_code(text: str, target: Target | None = None) -> bytes:
    """It is also kept in the folder of JAX's persistent cache, if there is one."""
    machine = (sorted(target.features), target.architecture) if target else ((), None)
    settings: Any = jax.config
    folder = settings.jax_enable_compilation_cache and settings.jax_compilation_cache_dir
    if not folder:
        return assembly.object_code(text, *machine)
    key = repr((text, machine, llvmlite.__version__, assembly.host_name()))
    path = Path(folder, f"tfl2jax-{hashlib.sha256(key.encode()).hexdigest()}")
    with contextlib.suppress(OSError, zlib.error):  # Its checksum tells a file that is cut short.
        return zlib.decompress(path.read_bytes())
    code = assembly.object_code(text, *machine)
    if math.isfinite(settings.jax_persistent_cache_min_compile_time_secs):
        with contextlib.suppress(OSError):
            path.parent.mkdir(exist_ok=True)
            path.write_bytes(zlib.compress(code))
    return code
