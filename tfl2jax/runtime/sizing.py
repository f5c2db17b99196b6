"""How many calls a loop computes at a time, and how many it is handed at once."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import jax

from tfl2jax import limits
from tfl2jax.codegen.programs import Program

_CACHED_BYTES = 2**21
"""The largest value that XLA stores for a tile should stay in a core's cache."""
_TILE_TRAFFIC = 2**24
"""So many bytes through generated code make the cost of a turn of XLA's loop vanish."""
_LARGEST_TILE = 256
_CHUNK_BYTES = 2**22
"""Of inputs and outputs."""
_CHUNK_TRAFFIC = 2**34
"""An interrupt waits for the chunks that are running."""
_LARGEST_CHUNK = 2**14
_MOST_STEPS = 1024


class Sizes(NamedTuple):
    tile: int
    capacity: int
    """A multiple of `tile`."""

    @property
    def smaller(self) -> "Sizes":
        """For batches that would leave most of a tile empty."""
        tile = max(self.tile // 8, 1)
        return Sizes(tile, min(8 * tile, self.capacity // tile * tile))


def for_steps(edges: Any) -> Sizes:
    """`edges` has the shapes of one step's inputs and outputs."""
    return Sizes(1, _within(_CHUNK_BYTES // 8 // _bytes_in(edges), _MOST_STEPS))


def for_samples(jaxpr: Any, edges: Any, platform: str) -> Sizes:
    """From the trace of one sample, and the shapes of its inputs and outputs."""
    stored = [1, *(_bytes_in(x.aval) for equation in jaxpr.eqns for x in equation.outvars)]
    if platform != "cpu":
        capacity = _within(min(2**26 // _bytes_in(edges), 2**29 // max(stored)), 4096)
        tile = max(capacity // 4, 1)
        return Sizes(tile, tile * min(capacity, 4))
    regions = list(_regions_in(jaxpr))
    traffic = sum(region.traffic for region in regions)
    # XLA packs its weights anew for each tile, so heavy ones are worth overflowing the cache for.
    weights = _bytes_in([x.aval for x in jaxpr.constvars])
    room = min(max(weights, _CACHED_BYTES), 4 * _CACHED_BYTES)
    tile = _power_of_two(_within(room // max(stored), _LARGEST_TILE))
    if regions:
        tile = _in_whole_tiles(_within(_TILE_TRAFFIC // traffic, tile), tile, regions)
    # Each call faults its scratch memory in again, which several samples should share.
    chunk = min(max(2 * max(stored), _CHUNK_BYTES), 8 * _CHUNK_BYTES)
    capacity = min(chunk // _bytes_in(edges), _CHUNK_TRAFFIC // (traffic + sum(stored)))
    return Sizes(tile, tile * max(min(capacity, _LARGEST_CHUNK) // tile, 1))


def _in_whole_tiles(wanted: int, most: int, regions: Iterable[Program]) -> int:
    """A region loops over tiles of its own, and computes some samples twice to fill the last."""
    heaviest = max(regions, key=lambda region: region.traffic)
    own = heaviest.tile(most, [True] * len(heaviest.inputs))
    return own * max(wanted // own, 1)


def _regions_in(jaxpr: Any) -> Iterable[Program]:
    params = (value for equation in jaxpr.eqns for value in equation.params.values())
    return (value for value in params if isinstance(value, Program))


def _bytes_in(shapes: Any) -> int:
    """At least 1."""
    return max(sum(limits.size_in_bytes(x.shape, x.dtype) for x in jax.tree.leaves(shapes)), 1)


def _within(count: int, most: int) -> int:
    return min(max(count, 1), most)


def _power_of_two(count: int) -> int:
    """Rounds down."""
    return 1 << (count.bit_length() - 1)
