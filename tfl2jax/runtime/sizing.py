"""How many calls a loop computes at a time, and how many it is handed at once."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import jax

from tfl2jax import limits
from tfl2jax.codegen.programs import Program

_CACHED_BYTES = 2**21
"""The largest value that XLA stores for a tile should stay in a core's cache."""
_TILE_TRAFFIC = 2**23
"""So many bytes through generated code make the cost of a turn of XLA's loop vanish."""
_LARGEST_TILE = 256
_CHUNK_BYTES = 2**23
"""Of inputs and outputs."""
_CHUNK_TRAFFIC = 2**29
"""So much hides the cost of a call. More would leave cores idle at the end."""
_LARGEST_CHUNK = 2**14
_STEPS_BYTES = 2**19
_MOST_STEPS = 1024

_TRANSFER_BYTES = 2**25
"""Of a chunk's inputs and outputs, on their way to an accelerator and back."""
_ACCELERATOR_VALUE_BYTES = 2**30
"""Of a chunk's largest value. More would not keep the device any busier."""
_SHARES_OF_MEMORY = 32
"""Several chunks are in flight, and each holds a few values at a time."""
_UNKNOWN_MEMORY = 2**33


class Sizes(NamedTuple):
    tile: int
    capacity: int
    """A multiple of `tile`."""
    only_when_full: bool = False


def for_steps(edges: Any) -> list[Sizes]:
    """`edges` has the shapes of one step's inputs and outputs."""
    return [Sizes(1, _within(_STEPS_BYTES // _bytes_in(edges), _MOST_STEPS))]


def for_samples(jaxpr: Any, edges: Any, device: Any) -> list[Sizes]:
    """One loop, or two with the larger tile first, from the trace of one sample."""
    equations = list(_equations_in(jaxpr))
    stored = [_bytes_in(x.aval) for equation in equations for x in equation.outvars] or [1]
    if device.platform != "cpu":
        return _for_accelerator(max(stored), _bytes_in(edges), device.memory_stats())

    regions = [x for e in equations for x in e.params.values() if isinstance(x, Program)]
    traffic = sum(region.traffic for region in regions)
    # XLA packs its weights anew for each tile, so heavy ones are worth overflowing the cache for.
    weights = _bytes_in([x.aval for x in jaxpr.constvars])
    room = min(max(weights, _CACHED_BYTES), 4 * _CACHED_BYTES)
    tile = _power_of_two(_within(room // max(stored), _LARGEST_TILE))
    if regions:
        # A region loops over tiles of its own, and computes samples twice to fill the last.
        heaviest = max(regions, key=lambda region: region.traffic)
        own = heaviest.tile(tile, [True] * len(heaviest.inputs))
        tile = _in_tiles(min(_TILE_TRAFFIC // traffic, tile), own).capacity
    # Each call faults its scratch memory in again, which several samples should share.
    chunk = min(max(2 * max(stored), _CHUNK_BYTES), 4 * _CHUNK_BYTES)
    most = min(chunk // _bytes_in(edges), _CHUNK_TRAFFIC // (traffic + sum(stored)))
    sizes = _in_tiles(min(most, _LARGEST_CHUNK), tile)

    is_all_generated = regions and sum(stored) <= 2 * _bytes_in(edges)
    is_light = tile == 1 or tile * traffic <= 4 * _TILE_TRAFFIC
    if is_all_generated and is_light and tile < sizes.capacity:
        # As one tile, a full chunk needs no loop in XLA, nor the copies in and out of one.
        return [Sizes(sizes.capacity, sizes.capacity, only_when_full=True), sizes]
    return _with_smaller(sizes)


def _for_accelerator(largest: int, edges: int, memory: Any) -> list[Sizes]:
    """A chunk is one tile, since the host would have to read a loop's count on every turn."""
    limit = (memory or {}).get("bytes_limit", _UNKNOWN_MEMORY)
    room = min(limit // _SHARES_OF_MEMORY, _ACCELERATOR_VALUE_BYTES)
    tile = _power_of_two(_within(min(_TRANSFER_BYTES // edges, room // largest), _LARGEST_CHUNK))
    return [Sizes(size, size) for size in dict.fromkeys([tile, max(tile // 16, 1)])]


def _with_smaller(sizes: Sizes) -> list[Sizes]:
    """For batches that would leave most of a tile empty."""
    return [sizes, _in_tiles(sizes.tile, max(sizes.tile // 8, 1))] if sizes.tile > 1 else [sizes]


def _in_tiles(capacity: int, tile: int) -> Sizes:
    return Sizes(tile, tile * max(capacity // tile, 1))


def _equations_in(jaxpr: Any) -> Iterator[Any]:
    """Also those of loops, branches and calls."""
    for equation in jaxpr.eqns:
        yield equation
        for param in equation.params.values():
            for inner in param if isinstance(param, tuple) else [param]:
                yield from _equations_in(inner) if hasattr(inner, "eqns") else ()


def _bytes_in(shapes: Any) -> int:
    """At least 1."""
    return max(sum(limits.size_in_bytes(x.shape, x.dtype) for x in jax.tree.leaves(shapes)), 1)


def _within(count: int, most: int) -> int:
    return min(max(count, 1), most)


def _power_of_two(count: int) -> int:
    """Rounds down."""
    return 1 << (count.bit_length() - 1)
