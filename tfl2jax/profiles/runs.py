"""How LiteRT's optimized kernels cut a broadcast into runs, each with values left over."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple


class Runs(NamedTuple):
    first_axis: int
    """Each run covers the result's axes from this one on."""
    is_paired: bool
    """Whether both operands move along a run. Otherwise one of them is a single value."""


def runs_of(a: Sequence[int], b: Sequence[int]) -> Runs | None:
    """Nothing where the pattern needs more than the kernel's five loops."""
    pairs = list(itertools.zip_longest(a[::-1], b[::-1], fillvalue=1))
    # The operand that is the first to be broadcast, from the last axis on, comes first.
    if next((y == 1 for x, y in pairs if x != y), False):
        pairs = [(y, x) for x, y in pairs]
    ends = [0]
    for repeated in (None, 0, None, 1, None):
        rest = (
            (x == y if repeated is None else (x, y)[repeated] == 1) for x, y in pairs[ends[-1] :]
        )
        ends.append(ends[-1] + sum(itertools.takewhile(bool, rest)))
    if ends[-1] < len(pairs):
        return None
    is_paired = ends[1] == len(pairs) or any(x != 1 for x, _ in pairs[: ends[1]])
    return Runs(len(pairs) - ends[1 if is_paired else 2], is_paired)
