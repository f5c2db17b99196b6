"""A report's plot, as SVG."""

from collections.abc import Mapping, Sequence
from typing import Any


def plot(rows: Sequence[Mapping[str, Any]]) -> str:
    """Signal-to-noise by tensor. An exact one sits at the top."""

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
            if (value := row[name]) is not None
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
