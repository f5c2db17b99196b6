"""The outcome of a comparison, as records, as a text table and as HTML."""

import html
import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tfl2jax import markup
from tfl2jax.errors import printable
from tfl2jax.testing import parity

_MOST_PRINTED_ROWS = 40


class Tally:
    """Sums up one tensor's errors over many samples."""

    def __init__(self) -> None:
        self.largest = self.signal = self.noise = 0.0
        self.ok = True

    def add(self, actual: NDArray[Any], expected: NDArray[Any], ok: bool) -> None:
        """Takes real values, or multiples of the scale."""
        self.ok &= ok
        self.largest = max(self.largest, parity.gap(actual, expected))
        if actual.shape == expected.shape and not actual.dtype.hasobject:
            is_finite = np.isfinite(actual) & np.isfinite(expected)
            ours, theirs = (x[is_finite].astype(complex) for x in (actual, expected))
            self.signal += float((abs(theirs) ** 2).sum())
            self.noise += float((abs(ours - theirs) ** 2).sum())

    @property
    def snr(self) -> float:
        if not self.noise:
            return math.inf
        return 10 * math.log10(self.signal / self.noise) if self.signal else -math.inf


@dataclass(frozen=True)
class Row:
    """One tensor. Its `alone` figures are for its op, fed the other side's own inputs."""

    tensor: str
    op: str
    node: int
    ok: bool
    error: float
    """The largest difference: in steps for a quantized tensor, and else absolute."""
    snr: float
    """In decibels."""
    saturation: float | None = None
    """The share of a quantized tensor's values that lie at either end of its range."""
    ok_alone: bool | None = None
    error_alone: float | None = None
    snr_alone: float | None = None


@dataclass(frozen=True)
class NearTie:
    """A miss that the parity rule excuses: where it began, and how far off an output ended."""

    sample: int
    tensor: str
    op: str
    node: int
    output: str
    error: float
    snr: float


@dataclass(frozen=True, repr=False)
class Report:
    against: str
    samples: int
    failing_samples: tuple[int, ...]
    rows: tuple[Row, ...]
    near_ties: tuple[NearTie, ...] = ()
    """One for each sample that diverges without failing."""
    failing_ways: tuple[str, ...] = ()
    """The ways of calling that gave a failing sample."""

    @property
    def ok(self) -> bool:
        return not self.failing_samples

    def __bool__(self) -> bool:
        return self.ok

    @property
    def first_divergence(self) -> Row | None:
        """The first op that is off by itself, or failing that the first tensor that is off."""
        alone = (row for row in self.rows if row.ok_alone is False)
        return next(alone, None) or next((row for row in self.rows if not row.ok), None)

    def records(self) -> list[dict[str, Any]]:
        """The rows as plain dictionaries, which a data frame takes."""
        return list(map(asdict, self.rows))

    def summary(self) -> str:
        if not self.ok:
            return (
                f"{len(self.failing_samples)} of {self.samples} samples differ from "
                f"{self.against}, first sample {self.failing_samples[0]}, in "
                f"{', '.join(self.failing_ways)}. {self._blame()}"
            ).rstrip()
        if not self.near_ties:
            return f"All {self.samples} samples agree with {self.against}."
        worst = min(self.near_ties, key=lambda tie: tie.snr)
        return (
            f"{len(self.near_ties)} of {self.samples} samples end apart from {self.against}. "
            f"The worst, sample {worst.sample}, diverges after a near-tie at {_place(worst)}. "
            f"Its final error is {worst.error:.3g} in {worst.output!r}, at {worst.snr:.1f} dB."
        )

    def _blame(self) -> str:
        """Names an op only if it is off by itself."""
        if not (row := self.first_divergence):
            return ""
        if row.ok_alone is False:
            return f"The first op to diverge is {_place(row)}."
        if row.ok_alone is None:
            return (
                f"The first recorded tensor that is off is {row.tensor!r}. To find the op, record "
                "the tensors before it too."
            )
        return f"No op is off by itself. Run together, they are first off in {row.tensor!r}."

    def __repr__(self) -> str:
        rows = self.rows
        if len(rows) > _MOST_PRINTED_ROWS:
            start = rows.index(first) if (first := self.first_divergence) else len(rows)
            start = max(min(start - 2, len(rows) - _MOST_PRINTED_ROWS), 0)
            rows = rows[start : start + _MOST_PRINTED_ROWS]
        table = markup.text_table([_HEADINGS, *map(_cells, rows)])
        more = len(self.rows) - len(rows)
        left_out = f"\n({more} more rows are in records())" if more else ""
        return f"{self.summary()}\n{table}{left_out}"

    def _repr_html_(self) -> str:
        bold = 1 + self.rows.index(first) if (first := self.first_divergence) else None
        table = markup.html_table([_HEADINGS, *map(_cells, self.rows)], bold)
        summary = html.escape(self.summary())
        return f'<p style="overflow-wrap:anywhere">{summary}</p>{_plot(self.rows)}{table}'


_HEADINGS = ["node", "op", "error", "SNR dB", "error alone", "SNR alone", "saturated", "", "tensor"]


def _place(at: Row | NearTie) -> str:
    return f"{printable(at.op)} (node {at.node}, output {at.tensor!r})"


def _cells(row: Row) -> list[str]:
    numbers = (
        "" if x is None else f"{x:.3g}"
        for x in (row.error, row.snr, row.error_alone, row.snr_alone)
    )
    saturated = "" if row.saturation is None else f"{row.saturation:.0%}"
    verdict = "ok" if row.ok else "differs"
    return [str(row.node), row.op, *numbers, saturated, verdict, markup.shortened(row.tensor, 48)]


def _plot(rows: Sequence[Row]) -> str:
    """Signal-to-noise by tensor. An exact one sits at the top."""
    if not any(math.isfinite(row.snr) for row in rows):
        return ""

    def height(decibels: float) -> float:
        return 150 - 1.6 * min(max(decibels, 0), 80)

    parts = [
        f'<path d="M50 {height(n)}H630" stroke="#8884"/>'
        f'<text x="0" y="{height(n) + 4}">{n}{"+" * (n == 80)} dB</text>'
        for n in range(0, 81, 20)
    ]
    for place, (label, name, colour) in enumerate(
        [("accumulated", "snr", "#1f77b4"), ("op alone", "snr_alone", "#e6820e")]
    ):
        points = [
            (60 + 560 * (i + 0.5) / len(rows), height(value))
            for i, row in enumerate(rows)
            if (value := getattr(row, name)) is not None
        ]
        line = " ".join(f"{x:.1f},{y:.1f}" for x, y in points)
        parts.append(f'<polyline points="{line}" fill="none" stroke="{colour}"/>')
        parts += [f'<circle cx="{x:.1f}" cy="{y:.1f}" r="2.5" fill="{colour}"/>' for x, y in points]
        parts.append(f'<text x="{50 + 100 * place}" y="10" fill="{colour}">{label}</text>')
    parts.append(
        '<text x="50" y="168">Signal-to-noise of each tensor, in the order of the table</text>'
    )
    return (
        f'<svg width="640" height="175" font-size="11" fill="currentColor">{"".join(parts)}</svg>'
    )
