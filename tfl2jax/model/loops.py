"""Programs that loop over many calls. The count is an argument, so one program serves any."""

import functools
import math
import threading
from collections.abc import Callable, Sequence
from typing import Any

import cachetools
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tfl2jax.arrays import Array
from tfl2jax.model.programs import Trace, aligned_empty, size_in_bytes

_TILE_BYTES = 2**20
"""The largest value of a tile should stay in a core's cache."""
_CHUNK_BYTES = 2**22
_CHUNK_WORK_BYTES = 2**34
_SCRATCH = threading.local()

Body = Callable[[Sequence[Array], Any, Any], tuple[Any, Any]]
"""From the constants, a carry and one slice of the inputs to a carry and one slice of outputs."""


class _Chunked:
    """Runs a body over up to `length` slices."""

    def __init__(
        self,
        trace: Trace,
        body: Body,
        length: int,
        carry: Any,
        inputs: Any,
        outputs: Any,
        shares_cores: bool,
    ):
        def stacked(value: Any) -> Any:
            return jax.ShapeDtypeStruct((length, *value.shape), value.dtype)

        def loop(constants: Sequence[Array], count: Array, carry: Any, inputs: Any) -> Any:
            def step(index: Array, both: Any) -> Any:
                carry, new = body(constants, both[0], jax.tree.map(lambda x: x[index], inputs))
                store = functools.partial(lax.dynamic_update_index_in_dim, index=index, axis=0)
                return carry, jax.tree.map(store, both[1], lax.optimization_barrier(new))

            if shares_cores and trace.backend.platform == "cpu":
                count = lax.cond(count > 2, _on_a_pool_thread, lambda count: count, count)
            empty = jax.tree.map(lambda x: jnp.zeros_like(stacked(x)), outputs)
            return lax.fori_loop(np.int32(0), count, step, (carry, empty))

        arguments = np.int32(0), carry, jax.tree.map(stacked, inputs)

        @cachetools.cached({}, lock=threading.Lock())
        def program(device: Any) -> Any:
            return trace.compile(loop, *arguments, device=device, shares_cores=shares_cores)

        self.program = program

    def __call__(self, device: Any, count: int, carry: Any, inputs: Any) -> Any:
        return jax.block_until_ready(self.program(device)(np.int32(count), carry, inputs))


def _on_a_pool_thread(count: Array) -> Array:
    """Returns its argument, but moves the rest of the program into XLA:CPU's own thread pool.

    Each product asks that pool for help, and waking a thread on a busy core costs more than it
    gives. A complex product always ends in the pool, so a call on each core leaves none to wake.
    """
    zeros = lax.optimization_barrier(jnp.full((128, 128), count < 0, np.complex64))
    return count + (lax.optimization_barrier(zeros @ zeros)[0, 0] != 0).astype(np.int32)


class Loop:
    """Up to `capacity` independent calls, `tile` at a time."""

    def __init__(self, trace: Trace, tiling: tuple[int, int] | None = None):
        self._trace, self.faults = trace, trace.faults
        self.tile, self.capacity = tile, capacity = tiling or _tiling(trace)

        def tiled(tree: Any) -> Any:
            return jax.tree.map(lambda x: jax.ShapeDtypeStruct((tile, *x.shape), x.dtype), tree)

        def body(constants: Sequence[Array], _: None, inputs: Any) -> tuple[None, Any]:
            replay = functools.partial(trace.replay, constants, None)
            if tile > 1:
                return None, jax.vmap(replay, axis_size=tile)(inputs)
            # XLA turns a product with two leading axes of size 1 into a slow kind.
            results = replay(jax.tree.map(lambda x: x[0], inputs))
            return None, jax.tree.map(lambda x: jnp.expand_dims(x, 0), results)

        edges = tiled(trace.arguments[1]), tiled(trace.results)
        self._run = _Chunked(trace, body, capacity // tile, None, *edges, shares_cores=True)

    def for_batches_of(self, count: int) -> "Loop":
        """Batches that would leave a large tile mostly empty get a second, smaller program."""
        loop = self._small if self.tile >= 16 and count <= self.tile else self
        loop._run.program(self._trace.backend.device)
        return loop

    @functools.cached_property
    def _small(self) -> "Loop":
        return Loop(self._trace, (self.tile // 8, self.tile // 8 * 8))

    def __call__(self, device: Any, count: int, inputs: Any) -> Any:
        """Takes and returns NumPy arrays that hold `count` samples."""
        tiles, lead = -(-count // self.tile), (self.capacity // self.tile, self.tile)
        staged = _staged(inputs, tiles * self.tile, self.capacity)
        staged = jax.tree.map(lambda x: x.reshape(*lead, *x.shape[1:]), staged)
        _, results = self._run(device, tiles, None, staged)
        return jax.tree.map(
            lambda x: np.asarray(x).reshape(self.capacity, *x.shape[2:])[:count], results
        )


class Stream:
    """Up to `capacity` steps, each from the state that the one before has left."""

    def __init__(self, trace: Trace):
        self.faults, (state, inputs) = trace.faults, trace.arguments
        self._device = trace.backend.device
        outputs = trace.results._replace(state=None)
        edges = 1 + sum(map(size_in_bytes, jax.tree.leaves((inputs, outputs))))
        self.capacity = int(np.clip(_CHUNK_BYTES // 8 // edges, 1, 1024))

        def body(constants: Sequence[Array], state: Any, inputs: Any) -> tuple[Any, Any]:
            evaluation = trace.replay(constants, state, inputs)
            return evaluation.state, evaluation._replace(state=None)

        self._run = _Chunked(trace, body, self.capacity, state, inputs, outputs, shares_cores=False)

    def __call__(self, count: int, state: Any, inputs: Any) -> Any:
        staged = _staged(inputs, count, self.capacity)
        state, results = self._run(self._device, count, state, staged)
        return jax.tree.map(lambda x: np.asarray(x)[:count], results)._replace(state=state)


def _staged(inputs: Any, used: int, capacity: int) -> Any:
    """Arrays of `capacity` samples, in which the last real one repeats up to `used`.

    They lie in memory that this thread uses again, so the call must end before the next begins.
    """
    arrays, structure = jax.tree.flatten(inputs)
    for place, samples in enumerate(arrays):
        if len(samples) == capacity:
            continue
        shape = capacity, *samples.shape[1:]
        size = math.prod(shape) * samples.itemsize
        if (memory := vars(_SCRATCH).get(str(place))) is None or len(memory) < size:
            memory = vars(_SCRATCH)[str(place)] = aligned_empty([size], np.dtype(np.uint8))
        staged = np.ndarray(shape, samples.dtype, memory)
        staged[: len(samples)], staged[len(samples) : used] = samples, samples[-1:] if used else 0
        arrays[place] = staged
    return jax.tree.unflatten(structure, arrays)


def _tiling(trace: Trace) -> tuple[int, int]:
    """How many samples to compute at once, and how many to hand over in one call."""
    sizes = [1, *trace.stored_bytes()]
    edges = 1 + sum(map(size_in_bytes, jax.tree.leaves((trace.arguments, trace.results))))
    if trace.backend.platform != "cpu":
        capacity = max(min(2**26 // edges, 2**29 // max(sizes), 4096), 1)
        return max(capacity // 4, 1), max(capacity // 4, 1) * min(capacity, 4)
    # XLA packs the weights anew for each tile, so heavy ones are worth overflowing the cache for.
    weights = sum(map(size_in_bytes, trace.constants))
    room = min(max(weights, _TILE_BYTES), 8 * _TILE_BYTES)
    tile = 1 << max(min(room // max(sizes), 256).bit_length() - 1, 0)
    # Each call faults its scratch memory in again, which several samples should share.
    chunk = min(max(2 * max(sizes), _CHUNK_BYTES), 8 * _CHUNK_BYTES)
    capacity = min(chunk // edges, _CHUNK_WORK_BYTES // sum(sizes), 2**14)
    return tile, tile * max(capacity // tile, 1)
