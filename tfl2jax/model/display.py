"""How a model shows in a terminal and in a notebook."""

import html
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from tqdm import tqdm

from tfl2jax import diagram, markup
from tfl2jax.model.plan import Plan
from tfl2jax.model.specs import TensorSpec, format_shape

_MOST_LINES = 8


def _headline(plan: Plan) -> str:
    blueprint = plan.blueprint
    size = sum(math.prod(shape) * dtype.itemsize for shape, dtype in blueprint.params.values())
    return (
        f"tfl2jax.Model of {markup.shortened(blueprint.name)}: {len(plan.graph.nodes)} ops, "
        f"{tqdm.format_sizeof(size, 'B')} of weights, {blueprint.arithmetic} arithmetic, "
        f"{'stateful, ' * plan.stateful}on {plan.settings.backend.id}"
    )


def _carried(plan: Plan) -> list[TensorSpec]:
    """Under their keys in the state."""
    stored = plan.blueprint.stored
    return [
        replace(plan.spec(entry.inputs[0]), key=entry.key, shape=entry.shape(stored))
        for entry in plan.settings.carry
    ]


def as_text(plan: Plan) -> str:
    def lines(specs: Sequence[TensorSpec]) -> str:
        more = f"\n    and {len(specs) - _MOST_LINES} more" * (len(specs) > _MOST_LINES)
        return "".join(f"\n    {markup.shortened(str(s), 96)}" for s in specs[:_MOST_LINES]) + more

    edges = f"inputs:{lines(plan.inputs)}\n  outputs:{lines(plan.outputs)}"
    carried = f"\n  carried:{lines(_carried(plan))}" * bool(plan.settings.carry)
    return f"<{_headline(plan)}\n  {edges}{carried}>"


def as_html(plan: Plan) -> str:
    def row(side: str, spec: TensorSpec) -> list[object]:
        real = "{:.4g} to {:.4g}".format(*spec.real_range) if spec.real_range else ""
        typed = spec.type_name + format_shape(spec.shape)
        return [side, markup.shortened(spec.key), typed, spec.quantization or "", real]

    edges: markup.Table = [
        ["", "name", "type", "quantization", "real range"],
        *(row("input", spec) for spec in plan.inputs),
        *(row("output", spec) for spec in plan.outputs),
        *(row("carried", spec) for spec in _carried(plan)),
    ]
    counts = Counter(node.op for node in plan.graph.nodes).most_common()
    return (
        f"<p><b>{html.escape(_headline(plan))}</b></p>{markup.html_table(edges)}"
        '<div style="display:flex;gap:2em;align-items:start">'
        f"{markup.html_table([('op', 'count'), *counts])}"
        f"{markup.scrolling(diagram.to_svg(plan.graph))}</div>"
    )
