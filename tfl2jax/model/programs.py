"""Compiled programs, whose weights are arguments and not constants.

Kernels pack known weights in NumPy while they are traced. The packed arrays end up as the trace's
constants, which are lifted out here and put on the device once.
"""

import functools
import hashlib
import math
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import cachetools
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from numpy.typing import NDArray

from tfl2jax.arrays import Array
from tfl2jax.backends import Backend

MOST_PROGRAMS = 32
"""How many input shapes a model remembers."""

_TILE_BYTES = 2**19
"""The largest value of a tile should stay in a core's cache."""
_CHUNK_BYTES = 2**22
_CHUNK_WORK_BYTES = 2**34
_ALIGNMENT = 64


def put(value: Array, device: Any) -> Array:
    """Puts a value on a device now, even inside a trace, with all its bits and uncommitted."""
    with jax.ensure_compile_time_eval(), jax.enable_x64(True), jax.default_device(device):
        return jax.device_put(value)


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
            lowered = jax.jit(function, keep_unused=True).lower(*arguments)
        digest = hashlib.sha256(lowered.as_text().encode()).digest()
        key = digest, lowered.in_tree, lowered.out_tree, device, str(options)
        with self._lock:
            if key not in self._executables:
                self._executables[key] = lowered.compile(options)
            return self._executables[key]


class Trace:
    """A function of arrays, traced once for one shape of each."""

    def __init__(
        self,
        function: Callable[..., Any],
        arguments: Sequence[Any],
        backend: Backend,
        compiler: Compiler,
    ):
        self.arguments, self.backend, self.compiler = arguments, backend, compiler
        closed, self.results = jax.make_jaxpr(function, return_shape=True)(*arguments)
        self.jaxpr = closed.jaxpr
        self.constants = [compiler.place(value, backend.device) for value in closed.consts]

    def replay(self, constants: Sequence[Array], *arguments: Any) -> Any:
        results = jax.core.eval_jaxpr(self.jaxpr, constants, *jax.tree.leaves(arguments))
        return jax.tree.unflatten(jax.tree.structure(self.results), results)

    def compile(self, function: Callable[..., Any], *arguments: Any, shares_cores: bool) -> Any:
        """Compiles a function whose first parameter takes the constants."""
        options = self.backend.compiler_options(shares_cores=shares_cores)
        arguments = self.constants, *arguments
        return self.compiler.compile(function, arguments, self.backend.device, options)

    def stored_bytes(self) -> list[int]:
        """The size of each value that the function computes."""
        return [_bytes(value.aval) for equation in self.jaxpr.eqns for value in equation.outvars]


def _bytes(value: Any) -> int:
    return int(math.prod(value.shape) * value.dtype.itemsize)


class Single:
    """One call."""

    def __init__(self, trace: Trace):
        self._constants = trace.constants
        self._executable = trace.compile(trace.replay, *trace.arguments, shares_cores=False)

    def __call__(self, *arguments: Any) -> Any:
        return self._executable(self._constants, *arguments)


class Loop:
    """Up to `capacity` independent calls, `tile` at a time. One program serves every count."""

    def __init__(self, trace: Trace):
        self.results = trace.results
        self.tile, self.capacity = _tiling(trace)
        self._constants = trace.constants

        def tiled(value: Any) -> Any:
            shape = self.capacity // self.tile, self.tile, *value.shape
            return jax.ShapeDtypeStruct(shape, value.dtype)

        def replay_tile(constants: Sequence[Array], tile: Any) -> Any:
            if self.tile > 1:
                return jax.vmap(lambda one: trace.replay(constants, *one), axis_size=self.tile)(
                    tile
                )
            # XLA turns a product with two leading axes of size 1 into a slow kind.
            results = trace.replay(constants, *jax.tree.map(lambda x: x[0], tile))
            return jax.tree.map(lambda x: jnp.expand_dims(x, 0), results)

        def loop(constants: Sequence[Array], count: Array, *arguments: Any) -> Any:
            def step(index: Array, results: Any) -> Any:
                tile = jax.tree.map(lambda x: x[index], arguments)
                new = lax.optimization_barrier(replay_tile(constants, tile))
                store = functools.partial(lax.dynamic_update_index_in_dim, index=index, axis=0)
                return jax.tree.map(store, results, new)

            empty = jax.tree.map(lambda x: jnp.zeros_like(tiled(x)), trace.results)
            return lax.fori_loop(np.int32(0), count, step, empty)

        arguments = jax.tree.map(tiled, trace.arguments)
        self._executable = trace.compile(loop, np.int32(0), *arguments, shares_cores=True)

    def __call__(self, count: int, *arguments: Any) -> Any:
        """Takes and returns NumPy arrays that hold `count` samples."""
        tiles = -(-count // self.tile)
        staged = jax.tree.map(lambda x: self._stage(x, tiles * self.tile), arguments)
        results = self._executable(self._constants, np.int32(tiles), *staged)
        return jax.tree.map(
            lambda x: np.asarray(x).reshape(self.capacity, *x.shape[2:])[:count], results
        )

    def _stage(self, samples: NDArray[Any], used: int) -> NDArray[Any]:
        if len(samples) < self.capacity:
            # XLA:CPU reads aligned memory in place, so the unused part is never touched.
            size = self.capacity * math.prod(samples.shape[1:]) * samples.itemsize
            memory = np.empty(size + _ALIGNMENT, np.uint8)
            start = -memory.ctypes.data % _ALIGNMENT
            staged = np.ndarray((self.capacity, *samples.shape[1:]), samples.dtype, memory, start)
            staged[: len(samples)], staged[len(samples) : used] = (
                samples,
                samples[-1:] if used else 0,
            )
            samples = staged
        return samples.reshape(self.capacity // self.tile, self.tile, *samples.shape[1:])


def _tiling(trace: Trace) -> tuple[int, int]:
    """How many samples to compute at once, and how many to hand over in one call."""
    sizes = [1, *trace.stored_bytes()]
    edges = 1 + sum(map(_bytes, jax.tree.leaves((trace.arguments, trace.results))))
    if trace.backend.platform != "cpu":
        capacity = max(min(2**26 // edges, 2**29 // max(sizes), 4096), 1)
        return max(capacity // 4, 1), max(capacity // 4, 1) * min(capacity, 4)
    tile = 1 << max(min(_TILE_BYTES // max(sizes), 256).bit_length() - 1, 0)
    capacity = min(_CHUNK_BYTES // edges, _CHUNK_WORK_BYTES // sum(sizes), 2**14)
    return tile, tile * max(capacity // tile, 1)
