"""Tables for terminals and notebooks. Every cell is text, whatever a model file has put in it."""

import html
from collections.abc import Iterable, Sequence

from tfl2jax.errors import printable

Table = Iterable[Sequence[object]]
"""The first row holds the headings."""


def text_table(table: Table) -> str:
    rows = [[printable(str(cell)) for cell in row] for row in table]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def html_table(table: Table, bold_row: int | None = None) -> str:
    def line(number: int, row: Sequence[object]) -> str:
        tag, weight = "td" if number else "th", ";font-weight:bold" * (number == bold_row)
        cells = (html.escape(printable(str(cell))) for cell in row)
        return "".join(f'<{tag} style="text-align:left{weight}">{cell}</{tag}>' for cell in cells)

    rows = "".join(f"<tr>{line(*numbered)}</tr>" for numbered in enumerate(table))
    return scrolling(f"<table>{rows}</table>")


def scrolling(markup: str) -> str:
    return f'<div style="max-height:32em;overflow:auto">{markup}</div>'


def shortened(text: str, most: int = 60) -> str:
    """A converter's long names differ at their ends."""
    return text if len(text) <= most else f"...{text[3 - most :]}"
