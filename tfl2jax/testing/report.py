"""The outcome of a comparison, as records, as a text table and as HTML."""

import html
import json
import math
import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tfl2jax import markup
from tfl2jax.errors import InputError, printable
from tfl2jax.model.files import write_atomically
from tfl2jax.testing import parity
from tfl2jax.testing.plot import plot

_MOST_PRINTED_ROWS = 40
_PAGE = """<!DOCTYPE html>
<html lang="en"><head><meta charset="utf-8"/>
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'"/>
<title>{title}</title>
<style>body {{font-family: sans-serif; margin: 2em}} td, th {{padding: 0.1em 0.6em}}</style>
</head><body><h1>{title}</h1>{body}</body></html>
"""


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


@dataclass(frozen=True)
class Difference:
    """One element that is off."""

    sample: int
    tensor: str
    index: tuple[int, ...]
    ours: Any
    theirs: Any

    def __str__(self) -> str:
        return (
            f"sample {self.sample}, {self.tensor!r} at {list(self.index)}: "
            f"{self.ours!r} here, and {self.theirs!r} there"
        )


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
    first_difference: Difference | None = None
    matching: tuple[str, ...] | None = None
    """After a mismatch with recorded tensors, the arithmetics that do reproduce them."""
    top_label_agreement: float | None = None
    """For a classifier, the share of samples whose best class is the same on both sides."""
    atol: float = 0
    rtol: float = 0
    model: str = ""
    sha256: str = ""
    """Of the file, with any edits."""
    arithmetic: str = ""
    backend: str = ""
    versions: Mapping[str, str] = field(default_factory=dict)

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
        parts = [self._verdict(), self._advice()]
        if self.top_label_agreement is not None and (self.top_label_agreement < 1 or not self.ok):
            parts.append(f"The top label agrees for {self.top_label_agreement:.1%} of the samples.")
        return " ".join(filter(None, parts))

    def _advice(self) -> str:
        if self.matching is None:
            return ""
        if not self.matching:
            return "No other arithmetic matches."
        return f"They do match {' or '.join(f'arithmetic={name!r}' for name in self.matching)}."

    def _verdict(self) -> str:
        within = f" within atol={self.atol:g}, rtol={self.rtol:g}" * bool(self.atol or self.rtol)
        if not self.ok:
            return (
                f"{len(self.failing_samples)} of {self.samples} samples differ from "
                f"{self.against}, first sample {self.failing_samples[0]}, in "
                f"{', '.join(self.failing_ways)}. {self._blame()}"
            ).rstrip()
        if not self.near_ties:
            return f"All {self.samples} samples agree with {self.against}{within}."
        worst = min(self.near_ties, key=lambda tie: tie.snr)
        return (
            f"{len(self.near_ties)} of {self.samples} samples end apart from {self.against}. "
            f"The worst, sample {worst.sample}, diverges after a near-tie at {_place(worst)}. "
            f"Its final error is {worst.error:.3g} in {worst.output!r}, at {worst.snr:.1f} dB."
        )

    def _blame(self) -> str:
        """Names an op only if it is off by itself."""
        if self.matching or not (row := self.first_divergence):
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
        where = f"\nFirst difference: {self.first_difference}" * bool(self.first_difference)
        return f"{self.summary()}{where}\n{table}{left_out}"

    def _repr_html_(self) -> str:
        is_flat = not any(math.isfinite(row.snr) for row in self.rows)
        return self._html("" if is_flat else plot(self.records()), longest_name=48)

    def _html(self, middle: str, longest_name: int) -> str:
        bold = 1 + self.rows.index(first) if (first := self.first_divergence) else None
        cells = (_cells(row, longest_name) for row in self.rows)
        texts = (
            self.summary(),
            self.first_difference and f"First difference: {self.first_difference}",
        )
        lines = (f'<p style="overflow-wrap:anywhere">{html.escape(x)}</p>' for x in texts if x)
        return f"{''.join(lines)}{middle}{markup.html_table([_HEADINGS, *cells], bold)}"

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes one self-contained `.html` file, or strict `.json`."""
        check_report_name(target := Path(path))
        if target.suffix.lower() == ".json":
            fields = {"ok": self.ok, "summary": self.summary(), **asdict(self)}
            fields["first_divergence"] = self.first_divergence and asdict(self.first_divergence)
            text = json.dumps(_strict(fields), indent=1, allow_nan=False) + "\n"
        else:
            names = "model", "sha256", "arithmetic", "backend", "against", "samples", "atol", "rtol"
            facts = [("", ""), *((x, getattr(self, x)) for x in names), *self.versions.items()]
            body = self._html(markup.html_table(facts) + plot(self.records()), longest_name=1000)
            title = f"{'Passed' if self.ok else 'Failed'}: {printable(self.model)}"
            text = _PAGE.format(title=html.escape(title), body=body)
        write_atomically(target, text.encode(errors="backslashreplace"))


def check_report_name(path: Path) -> None:
    if path.suffix.lower() not in (".html", ".htm", ".json"):
        raise InputError(f"A report's name must end in .html or .json, unlike {str(path)!r}.")


_HEADINGS = ["node", "op", "error", "SNR dB", "error alone", "SNR alone", "saturated", "", "tensor"]


def _place(at: Row | NearTie) -> str:
    return f"{printable(at.op)} (node {at.node}, output {at.tensor!r})"


def _cells(row: Row, longest_name: int = 48) -> list[str]:
    numbers = (
        "" if x is None else f"{x:.3g}"
        for x in (row.error, row.snr, row.error_alone, row.snr_alone)
    )
    saturated = "" if row.saturation is None else f"{row.saturation:.0%}"
    verdict = "ok" if row.ok else "differs"
    return [
        str(row.node),
        row.op,
        *numbers,
        saturated,
        verdict,
        markup.shortened(row.tensor, longest_name),
    ]


def _strict(value: Any) -> Any:
    """JSON has no NaN, infinities, bytes or complex numbers, so those are spelled out."""
    if isinstance(value, dict):
        return {key: _strict(x) for key, x in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_strict, value))
    is_odd = isinstance(value, bytes | complex) or (
        isinstance(value, float) and not math.isfinite(value)
    )
    return str(value) if is_odd else value
