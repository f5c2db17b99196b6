"""Compiled programs, whose weights are arguments and not constants.

Kernels pack known weights in NumPy while they are traced. The packed arrays end up as the trace's
constants, which are lifted out here and put on the device once.
"""

import contextlib
import functools
import gc
import hashlib
import math
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import cachetools
import jax
import numpy as np
from jax import lax
from numpy.typing import NDArray

from tfl2jax.arrays import Array
from tfl2jax.backends import Backend
from tfl2jax.model import fingerprints, jaxprs, rolling, sections, threads

MOST_PROGRAMS = 32
"""How many input shapes a model remembers."""
_ALIGNMENT = 64
_LONGEST_BUNDLED = 2**13


def put(value: Array, device: Any) -> Array:
    """Puts a value on a device now, even inside a trace, with all its bits and uncommitted."""
    with jax.ensure_compile_time_eval(), jax.enable_x64(True), jax.default_device(device):
        return jax.device_put(value)


def aligned_empty(shape: Sequence[int], dtype: np.dtype[Any]) -> NDArray[Any]:
    """XLA:CPU uses such an array in place, where it would copy any other."""
    memory = np.empty(math.prod(shape) * dtype.itemsize + _ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, memory, -memory.ctypes.data % _ALIGNMENT)


@contextlib.contextmanager
def without_collecting() -> Iterator[None]:
    """Loading and tracing make many objects that stay alive, which the collector keeps visiting."""
    if not gc.isenabled():  # Whoever turned it off, another thread too, turns it on again.
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


class Compiler:
    """Compiles each distinct program once, whatever weights it will be given."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._executables = cachetools.LRUCache[Any, Any](MOST_PROGRAMS)
        self._constants = weakref.WeakValueDictionary[Any, jax.Array]()

    def place(self, constant: Array, device: Any) -> Array:
        """Equal constants share their memory, across shapes, signatures and edits."""
        host = np.asarray(constant, order="C")
        key = (
            device,
            host.dtype,
            host.shape,
            hashlib.sha256(host.reshape(-1).view(np.uint8)).digest(),
        )
        if (placed := self._constants.get(key)) is None:
            placed = self._constants[key] = put(host, device)
        return placed

    def compile(
        self, function: Callable[..., Any], arguments: Any, device: Any, options: dict[str, Any]
    ) -> Any:
        with jax.default_device(device):
            # Not `keep_unused`, with which JAX's caches never let go of a program.
            traced = jax.jit(function).trace(*arguments)
            trees = jax.tree.structure((arguments, traced.out_info))
            key = fingerprints.of_value(traced.jaxpr), trees, device, tuple(options.items())
            with self._lock:
                if key not in self._executables:
                    # Interrupted on the main thread, XLA would go on compiling while Python exits.
                    job = threads.submit("compile", None, traced.lower().compile, options)
                    self._executables[key] = job.result()
                return self._executables[key]


class Trace:
    """A function of arrays, traced once for one shape of each. It lists its checks in `faults`."""

    def __init__(
        self,
        function: Callable[..., Any],
        arguments: Sequence[Any],
        backend: Backend,
        compiler: Compiler,
    ):
        self.arguments, self.backend, self.compiler = arguments, backend, compiler
        self.faults: list[str] = []
        self.has_64_bits = jax.dtypes.canonicalize_dtype(np.int64) == np.int64
        checked = functools.partial(function, faults=self.faults)
        closed, self.results = jax.make_jaxpr(checked, return_shape=True)(*arguments)
        self.stored_bytes = [jaxprs.bytes_of([x]) for e in closed.jaxpr.eqns for x in e.outvars]
        """The size of each value that the function computes."""
        closed = rolling.rolled(closed)
        self.jaxpr = closed.jaxpr
        # A slice of a bundle may be one more kernel to compile, of which a long program has enough.
        longest = 0 if sections.is_long(self.jaxpr) else _LONGEST_BUNDLED
        arrays, self._places = _bundled(closed.consts, longest)
        self.constants = [compiler.place(value, backend.device) for value in arrays]

    def unbundled(self, constants: Sequence[Array]) -> list[Array]:
        """The jaxpr's own constants, from arrays like `self.constants`."""
        return [
            constants[place] if span is None else lax.slice_in_dim(constants[place], *span)
            for place, span in self._places
        ]

    def structured(self, results: Sequence[Array]) -> Any:
        return jax.tree.unflatten(jax.tree.structure(self.results), results)

    def replay(self, constants: Sequence[Array], *arguments: Any) -> Any:
        values = self.unbundled(constants)
        return self.structured(sections.replay(self.jaxpr, values, jax.tree.leaves(arguments)))

    def compile(
        self, function: Callable[..., Any], *arguments: Any, device: Any, shares_cores: bool
    ) -> Callable[..., Any]:
        """Compiles a function whose first parameter takes the constants, and supplies those."""
        constants = self.constants
        if device != self.backend.device:
            constants = [self.compiler.place(value, device) for value in constants]
        options = self.backend.compiler_options(shares_cores=shares_cores)
        with jax.enable_x64(self.has_64_bits), jax.disable_jit(False), without_collecting():
            executable = self.compiler.compile(function, (constants, *arguments), device, options)

        def run(*arguments: Any) -> Any:
            with jax.disable_jit(False):
                return executable(constants, *arguments)

        return run


def _bundled(constants: Sequence[Array], longest: int) -> tuple[list[Array], list[tuple[int, Any]]]:
    """Joins the vectors of each type, since every argument adds to the time of a call.

    Returns the arrays, and for each constant which one holds it and, if it is a vector, where.
    """
    arrays: list[Array] = []
    places: list[tuple[int, Any]] = []
    bundles: dict[np.dtype[Any], tuple[int, bytearray]] = {}
    for value in map(np.asarray, constants):
        if value.ndim != 1 or value.dtype.kind not in "fi" or not 0 < value.size <= longest:
            places.append((len(arrays), None))
            arrays.append(value)
            continue
        if value.dtype not in bundles:
            bundles[value.dtype] = len(arrays), bytearray()
            arrays.append(None)
        place, content = bundles[value.dtype]
        start = len(content) // value.itemsize
        places.append((place, (start, start + value.size)))
        content += value.tobytes() + bytes(-value.nbytes % _ALIGNMENT)
    for dtype, (place, content) in bundles.items():
        arrays[place] = np.frombuffer(content, dtype)
    return arrays, places


class Single:
    """One call."""

    def __init__(self, trace: Trace):
        self.faults, self._has_64_bits = trace.faults, trace.has_64_bits
        device = trace.backend.device
        self.bare = trace.compile(trace.replay, *trace.arguments, device=device, shares_cores=False)

    def __call__(self, *arguments: Any) -> Any:
        if not self._has_64_bits:
            return self.bare(*arguments)
        with jax.enable_x64(True):
            return self.bare(*arguments)
