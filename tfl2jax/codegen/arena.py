"""Lays scratch buffers out, so that what is dead is overwritten while it is still in cache."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from tfl2jax.codegen.expressions import WORD_BYTES
from tfl2jax.codegen.operands import ALIGNMENT
from tfl2jax.codegen.views import Buffer


class Arena(NamedTuple):
    offsets: Mapping[Buffer, int]
    size: int


def with_slack(size: int) -> int:
    """A product may read the rest of the word in which its terms end."""
    return size + WORD_BYTES - 1


def _first_fit(size: int, taken: Iterable[tuple[int, int]]) -> int:
    start = 0
    for first, stop in sorted(taken):
        if start + size <= first:
            break
        start = stop
    return start


def place(uses: Sequence[Sequence[Buffer]], sizes: Mapping[Buffer, int]) -> Arena:
    """For the buffers that each step uses."""
    last_use = {buffer: step for step, used in enumerate(uses) for buffer in used}
    offsets: dict[Buffer, int] = {}
    live: dict[Buffer, tuple[int, int]] = {}
    end = 0
    for step, used in enumerate(uses):
        for buffer in used:
            if buffer not in offsets:
                size = with_slack(sizes[buffer])
                size += -size % ALIGNMENT
                offsets[buffer] = start = _first_fit(size, live.values())
                live[buffer] = start, start + size
                end = max(end, start + size)
        live = {buffer: span for buffer, span in live.items() if last_use[buffer] > step}
    return Arena(offsets, end)
