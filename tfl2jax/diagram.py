"""Pictures of a graph: in Graphviz's language, and as SVG that needs no other program."""

import html
import itertools
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tfl2jax.errors import printable
from tfl2jax.ir import Graph, Node, Tensor

MOST_BOXES = 24
"""In SVG, a graph with more nodes is shown as this many runs of them."""

_MOST_EDGE_TENSORS = 6
_WIDTH, _HEIGHT, _GAP, _LETTERS = 270, 36, 16, 42


class Box(NamedTuple):
    title: str
    detail: str
    sources: tuple[int, ...]
    """The earlier boxes that feed this one."""
    is_tensor: bool


def _boxes(graph: Graph, runs: Sequence[Sequence[Node]], most: int | None = None) -> list[Box]:
    def typed(tensor: Tensor) -> str:
        shape = str(list(tensor.declared_shape)).replace("None", "?")
        return tensor.type + shape * (tensor.has_rank or bool(tensor.shape))

    boxes, writers = list[Box](), dict[int, int]()

    def add(title: str, shown: Sequence[int], reads: Sequence[int], is_tensor: bool) -> None:
        sources = tuple(sorted({writers[index] for index in reads if index in writers}))
        boxes.append(
            Box(title, ", ".join(typed(graph.tensors[i]) for i in shown), sources, is_tensor)
        )

    for index in graph.inputs[:most]:
        writers[index] = len(boxes)
        add(graph.tensors[index].name, [index], (), is_tensor=True)
    for run in runs:
        counts = Counter(node.op for node in run).most_common()
        title = ", ".join(f"{count} {op}" if len(run) > 1 else op for op, count in counts)
        add(title, run[-1].outputs, [index for node in run for index in node.operands], False)
        writers.update((index, len(boxes) - 1) for node in run for index in node.outputs)
    for index in graph.outputs[:most]:
        add(graph.tensors[index].name, [index], [index], is_tensor=True)
    return boxes


def to_dot(graph: Graph) -> str:
    def escaped(text: str) -> str:
        """Graphviz would read a backslash as an escape, and an ampersand as an entity."""
        return printable(text).replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;")

    lines = ["digraph model {"]
    for place, box in enumerate(_boxes(graph, [[node] for node in graph.nodes])):
        label, shape = (
            f"{escaped(box.title)}\\n{escaped(box.detail)}",
            ("box", "ellipse")[box.is_tensor],
        )
        lines.append(f'  n{place} [label="{label}", shape={shape}];')
        lines += [f"  n{source} -> n{place};" for source in box.sources]
    return "\n".join([*lines, "}", ""])


def _runs(graph: Graph) -> list[Sequence[Node]]:
    """The nodes that depend on an input or on state, cut where few tensors are in use."""
    varying, nodes = set(graph.inputs), []
    for node in graph.nodes:
        if varying.intersection(node.operands) or not any(node.operands):
            varying.update(node.outputs)
            nodes.append(node)
    if len(nodes) <= MOST_BOXES:
        return [[node] for node in nodes]
    last_read = {index: place for place, node in enumerate(nodes) for index in node.operands}
    in_use = np.zeros(len(nodes))
    for place, node in enumerate(nodes):
        for index in node.outputs:
            in_use[place : last_read.get(index, place)] += 1
    stretches = np.array_split(np.arange(len(nodes) - 1), MOST_BOXES - 1)
    cuts = [int(stretch[in_use[stretch].argmin()]) + 1 for stretch in stretches]
    return [nodes[start:stop] for start, stop in itertools.pairwise([0, *cuts, len(nodes)])]


def to_svg(graph: Graph) -> str:
    """Each box lies one row below the lowest of its sources."""
    boxes = _boxes(graph, _runs(graph), _MOST_EDGE_TENSORS)
    places, taken = list[tuple[int, int]](), defaultdict[int, int](int)
    for box in boxes:
        row = max((places[source][0] + 1 for source in box.sources), default=0)
        places.append((row, taken[row]))
        taken[row] += 1

    def corner(place: int) -> tuple[int, int]:
        row, column = places[place]
        return 3 * _GAP + column * (_WIDTH + _GAP), 1 + row * (_HEIGHT + _GAP)

    def text(words: str, x: int, y: int, style: str) -> str:
        words = printable(words)
        short = words if len(words) <= _LETTERS else words[: _LETTERS - 1] + "…"
        content = f"{html.escape(short)}<title>{html.escape(words)}</title>"
        return f'<text x="{x + 8}" y="{y}" {style}>{content}</text>'

    edges, shapes = [], []
    for place, box in enumerate(boxes):
        x, y = corner(place)
        for from_x, from_y in map(corner, box.sources):
            if y - from_y == _HEIGHT + _GAP:
                edges.append(f"M{from_x + _WIDTH // 2} {from_y + _HEIGHT}L{x + _WIDTH // 2} {y}")
            else:  # It bows out to the left, round the boxes between.
                start, end, bow = from_y + _HEIGHT // 2, y + _HEIGHT // 2, min(x, from_x) - 3 * _GAP
                edges.append(f"M{from_x} {start}C{bow} {start} {bow} {end} {x} {end}")
        shapes += [
            f'<rect x="{x}" y="{y}" width="{_WIDTH}" height="{_HEIGHT}" stroke="#888" '
            + ('rx="12" fill="#e6820e30"/>' if box.is_tensor else 'rx="3" fill="#1f77b420"/>'),
            text(box.title, x, y + 15, ""),
            text(box.detail, x, y + 29, 'opacity="0.65"'),
        ]
    width = 3 * _GAP + max(taken.values(), default=0) * (_WIDTH + _GAP)
    return (
        f'<svg width="{width}" height="{len(taken) * (_HEIGHT + _GAP)}" font-size="10" '
        'font-family="monospace" fill="currentColor" style="max-width:none">'
        f'<path d="{"".join(edges)}" fill="none" stroke="#888"/>{"".join(shapes)}</svg>'
    )
