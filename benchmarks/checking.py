"""Holds the outputs of the timed calls to the parity rule."""

from collections import defaultdict

import numpy as np

from tfl2jax.testing import running
from tfl2jax.testing.layers import Comparison
from tfl2jax.testing.oracle import Oracle
from tfl2jax.testing.parity import LAST_BITS, as_tuple, relative_gap

PERIOD = 7
"""The timed samples repeat, so that the slow oracle can vouch for every one of them.

No tile's size is a multiple of this, so a result that lands in another tile is seen.
"""


class ParityError(Exception):
    """A timed call gave a wrong result, so its time means nothing."""


def repeated(arrays, count):
    return [np.resize(x, (count, *x.shape[1:])) for x in arrays]


class Timed:
    """Collects what timed runs gave for some samples, or for the steps of one stream."""

    def __init__(self, model, arrays):
        self.model, self.calls = model, running.calls_in(arrays)
        self.distinct = defaultdict(dict)

    def keep(self, way, outputs):
        """Takes stacked outputs for the samples, or for those over and over again."""
        outputs, period = as_tuple(outputs), len(self.calls)
        for start in range(0, len(outputs[0]), period):
            block = [x[start : start + period] for x in outputs]
            # The first block completes a last one that is cut short.
            block = [
                np.concatenate([b, x[len(b) : period]]) for b, x in zip(block, outputs, strict=True)
            ]
            self.distinct[way].setdefault(tuple(x.tobytes() for x in block), tuple(block))

    def agrees_with(self, other, way):
        """If so, and the other has been checked, the slow oracle need not run again."""
        expected = next(iter(other.distinct[way].values()))
        return all(
            relative_gap(ours, theirs) <= LAST_BITS
            for block in self.distinct[way].values()
            for ours, theirs in zip(block, expected, strict=True)
        )

    def check(self):
        """The report on all that was kept. A miss raises."""
        runs = {
            way: list(map(running.unstacked, kept.values())) for way, kept in self.distinct.items()
        }
        with Oracle() as oracle:
            comparison = Comparison(self.model, oracle)
            comparison.add_results(self.calls, runs)
            report = comparison.report()
        if not report.ok:
            raise ParityError(repr(report))
        return report


def check_first(model, arrays, outputs):
    """Checks the outputs of one call, on the first of these samples."""
    timed = Timed(model, [x[:1] for x in arrays])
    timed.keep(running.ONE_BY_ONE, tuple(x[None] for x in as_tuple(outputs)))
    timed.check()
