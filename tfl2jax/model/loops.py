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

from tfl2jax import limits
from tfl2jax.arrays import Array
from tfl2jax.model import halves, jaxprs
from tfl2jax.model.programs import Trace, aligned_empty
from tfl2jax.model.stages import Stages

_TILE_BYTES = 2**21
"""The largest value of a tile should stay in a core's cache."""
_CHUNK_BYTES = 2**22
_CHUNK_WORK_BYTES = 2**34
_MOST_STAGED_STEPS = 32
_SCRATCH = threading.local()

Body = Callable[[Sequence[Array], Any, Any], tuple[Any, Any]]
"""From the constants, a carry and a tile of inputs to a carry and a tile of outputs."""


class _Chunked:
    """Runs a body on up to `capacity` samples or steps, `tile` at a time."""

    def __init__(
        self,
        trace: Trace,
        body: Body,
        tiling: tuple[int, int],
        shapes: tuple[Any, Any, Any],
        *,
        shares_cores: bool,
    ):
        """`shapes` are those of the carry, and of one sample's inputs and outputs."""
        self._tile, self._capacity = tiling
        self._lead = self._capacity // self._tile, self._tile
        carry, *edges = shapes
        inputs, outputs = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct((*self._lead, *x.shape), x.dtype), edges
        )
        # A callback that used JAX would wait for the very threads that run it.
        fills_pool = (
            shares_cores
            and trace.backend.platform == "cpu"
            and not jaxprs.calls_python(trace.jaxpr)
        )

        def loop(constants: Sequence[Array], count: Array, carry: Any, inputs: Any) -> Any:
            def step(index: Array, both: Any) -> Any:
                carry, new = body(constants, both[0], jax.tree.map(lambda x: x[index], inputs))
                store = functools.partial(lax.dynamic_update_index_in_dim, index=index, axis=0)
                return carry, jax.tree.map(store, both[1], lax.optimization_barrier(new))

            if fills_pool:
                count = lax.cond(count > 2, _on_a_pool_thread, lambda count: count, count)
            empty = jax.tree.map(jnp.zeros_like, outputs)
            return lax.fori_loop(np.int32(0), count, step, (carry, empty))

        @cachetools.cached({}, lock=threading.Lock())
        def program(device: Any) -> Any:
            arguments = np.int32(0), carry, inputs
            return trace.compile(loop, *arguments, device=device, shares_cores=shares_cores)

        self.program = program

    def __call__(self, device: Any, count: int, carry: Any, inputs: Any) -> tuple[Any, Any]:
        """The inputs and the outputs are NumPy arrays that hold `count` samples."""
        tiles = -(-count // self._tile)
        staged = _staged(inputs, tiles * self._tile, self._capacity)
        staged = jax.tree.map(lambda x: x.reshape(*self._lead, *x.shape[1:]), staged)
        with jax.transfer_guard("allow"):
            both = self.program(device)(np.int32(tiles), carry, staged)
        carry, results = jax.block_until_ready(both)

        def used(x: Array) -> Array:
            """A view of a few results would keep the room for all of them alive."""
            stacked = x.reshape(self._capacity, *x.shape[2:])
            return stacked if count == self._capacity else stacked[:count].copy()

        return carry, jax.tree.map(used, jax.device_get(results))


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
        tile, capacity = tiling or _tiling(trace)
        late_tile = max(2 * tile, 4)
        may_cut = trace.backend.platform == "cpu" and not tiling and late_tile <= min(capacity, 8)
        if cut := may_cut and halves.best_cut(trace, late_tile, _TILE_BYTES):
            self.tile, self._small_tile = late_tile, tile
        else:
            self.tile, self._small_tile = tile, tile // 8 if tile >= 16 else 0
        self.capacity = capacity // self.tile * self.tile

        def body(constants: Sequence[Array], _: None, inputs: Any) -> tuple[None, Any]:
            replay = functools.partial(trace.replay, constants, None)
            if cut:
                return None, halves.replay(trace, cut, tile, constants, inputs)
            if tile > 1:
                return None, jax.vmap(replay, axis_size=tile)(inputs)
            # XLA turns a product with two leading axes of size 1 into a slow kind.
            return None, _as_one(replay(_first(inputs)))

        shapes = None, trace.arguments[1], trace.results
        self._run = _Chunked(trace, body, (self.tile, self.capacity), shapes, shares_cores=True)

    def compiled_for(self, count: int) -> "Loop":
        """Batches that would leave a large tile mostly empty get a second, smaller program."""
        loop = self._small if self._small_tile and count <= self.tile else self
        loop._run.program(self._trace.backend.device)
        return loop

    @functools.cached_property
    def _small(self) -> "Loop":
        return Loop(self._trace, (self._small_tile, 8 * self._small_tile))

    def __call__(self, device: Any, count: int, inputs: Any) -> Any:
        return self._run(device, count, None, inputs)[1]


class Stream:
    """Up to `capacity` steps, each from the state that the one before has left."""

    def __init__(self, trace: Trace, stages: Stages | None):
        self.faults, (state, inputs) = trace.faults, trace.arguments
        self._device = trace.backend.device
        outputs = trace.results._replace(state=None)
        edges = 1 + _bytes_in((inputs, outputs))
        tile = min(_tiling(trace)[0], _MOST_STAGED_STEPS) if stages else 1
        self.capacity = tile * max(min(_CHUNK_BYTES // 8 // edges, 1024) // tile, 1)

        def body(constants: Sequence[Array], state: Any, steps: Any) -> tuple[Any, Any]:
            if stages and tile > 1:
                evaluation = stages.replay(constants, state, *steps)
                return evaluation.state, evaluation._replace(state=None)
            evaluation = trace.replay(constants, state, _first(steps[0]))
            return evaluation.state, _as_one(evaluation._replace(state=None))

        shapes = state, (inputs, np.True_), outputs
        self._run = _Chunked(trace, body, (tile, self.capacity), shapes, shares_cores=False)

    def __call__(self, count: int, state: Any, inputs: Any) -> Any:
        steps = inputs, np.arange(self.capacity) < count
        state, results = self._run(self._device, count, state, steps)
        return results._replace(state=state)


def _bytes_in(tree: Any) -> int:
    return sum(limits.size_in_bytes(x.shape, x.dtype) for x in jax.tree.leaves(tree))


def _first(tree: Any) -> Any:
    return jax.tree.map(lambda x: x[0], tree)


def _as_one(tree: Any) -> Any:
    return jax.tree.map(lambda x: jnp.expand_dims(x, 0), tree)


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
    sizes = [1, *trace.stored_bytes]
    edges = 1 + _bytes_in((trace.arguments, trace.results))
    if trace.backend.platform != "cpu":
        capacity = max(min(2**26 // edges, 2**29 // max(sizes), 4096), 1)
        return max(capacity // 4, 1), max(capacity // 4, 1) * min(capacity, 4)
    # XLA packs the weights anew for each tile, so heavy ones are worth overflowing the cache for.
    weights = _bytes_in(trace.constants)
    room = min(max(weights, _TILE_BYTES), 4 * _TILE_BYTES)
    tile = 1 << max(min(room // max(sizes), 256).bit_length() - 1, 0)
    # Each call faults its scratch memory in again, which several samples should share.
    chunk = min(max(2 * max(sizes), _CHUNK_BYTES), 8 * _CHUNK_BYTES)
    capacity = min(chunk // edges, _CHUNK_WORK_BYTES // sum(sizes), 2**14)
    return tile, tile * max(capacity // tile, 1)
