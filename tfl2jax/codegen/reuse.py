"""Chooses how many samples make a tile, and which steps take them all at once.

Such a step reads its weights once for the tile, but its tensors need that much more cache. The
others, typically a network's large early layers, run for one sample after the other.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from tfl2jax.codegen.tiling import CACHE_BYTES
from tfl2jax.limits import ceil_div

_PRICES = {2**15: 0, CACHE_BYTES: 1 / 4, 8 * CACHE_BYTES: 1, math.inf: 2}
"""What a byte costs, by how many are in use: in each level of cache, and in memory."""
_CALL_PRICE = 2**10
"""Of starting and ending a kernel."""
_TILES = 1, 2, 4, 8, 16, 32, 64


class Traffic(NamedTuple):
    """The bytes that a step touches."""

    shared: int
    each: int
    """For one sample."""


class Joint(NamedTuple):
    saving: float
    """For each sample."""
    steps: range


def joint_steps(steps: Sequence[Traffic], tile: int) -> Joint:
    """The run of steps that gains most from taking a tile's samples at once."""
    price = _price(sum(step.shared for step in steps) + max((s.each for s in steps), default=0))
    best = current = Joint(0, range(0))
    for place, step in enumerate(steps):
        gain = (price * step.shared + _CALL_PRICE) * (1 - 1 / tile)
        loss = step.each * (_price(step.each * tile) - _price(step.each))
        start = current.steps.start if current.saving > 0 else place
        current = Joint(max(current.saving, 0) + gain - loss, range(start, place + 1))
        best = current if current.saving > best.saving else best
    return best


def _price(size: int) -> float:
    return next(price for most, price in _PRICES.items() if size <= most)


def best_tile(steps: Sequence[Traffic], samples: int) -> int:
    """The smallest that has nearly all the gain, evened out over the samples."""
    savings = {tile: joint_steps(steps, tile).saving for tile in _TILES}
    enough = max(savings.values()) - sum(step.each + _CALL_PRICE for step in steps) / 16
    wanted = min(tile for tile, saving in savings.items() if saving >= enough)
    return ceil_div(samples, ceil_div(samples, wanted))
