"""How a model shows in a terminal and in a notebook."""

import html
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from tqdm import tqdm

from tfl2jax import diagram, markup
from tfl2jax.ir import Graph, Node, Tensor, TensorId
from tfl2jax.model.plan import Plan
from tfl2jax.model.specs import TensorSpec, format_shape

_MOST_LINES = 8
_MOST_UNFOLDED, _MOST_OPS = 12, 500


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
        return (
            "".join(f"\n    {markup.shortened(s.titled, 120)}" for s in specs[:_MOST_LINES]) + more
        )

    edges = f"inputs:{lines(plan.inputs)}\n  outputs:{lines(plan.outputs)}"
    carried = f"\n  carried:{lines(_carried(plan))}" * bool(plan.settings.carry)
    return f"<{_headline(plan)}\n  {edges}{carried}>"


def as_html(plan: Plan) -> str:
    sides = {"input": plan.inputs, "output": plan.outputs, "carried": _carried(plan)}
    overview = graph_html(plan.graph, plan.blueprint.keys, sides)
    return f"<p><b>{html.escape(_headline(plan))}</b></p>{overview}"


def graph_html(
    graph: Graph, keys: Mapping[TensorId, str], sides: Mapping[str, Sequence[TensorSpec]]
) -> str:
    def row(side: str, spec: TensorSpec) -> list[object]:
        real = "{:.4g} to {:.4g}".format(*spec.real_range) if spec.real_range else ""
        names = spec.signature_name or "", markup.shortened(spec.key)
        return [
            side,
            *names,
            spec.type_name + format_shape(spec.shape),
            spec.quantization or "",
            real,
        ]

    edges: markup.Table = [
        ["", "name", "key", "type", "quantization", "real range"],
        *(row(side, spec) for side, specs in sides.items() for spec in specs),
    ]
    counts = Counter(node.op for node in graph.nodes).most_common()
    return (
        f"{markup.html_table(edges)}"
        '<div style="display:flex;gap:2em;align-items:start">'
        f"{markup.html_table([('op', 'count'), *counts])}"
        f"{markup.scrolling(diagram.to_svg(graph))}</div>{_ops_html(graph, keys)}"
    )


def _ops_html(graph: Graph, keys: Mapping[TensorId, str]) -> str:
    """With whole keys, to copy into `outputs=`. Of very many ops, those at either end."""

    def typed(tensor: Tensor) -> str:
        return tensor.type + format_shape(tensor.declared_shape) * bool(
            tensor.shape or tensor.has_rank
        )

    def rows(node: Node) -> Iterator[list[object]]:
        constants = (graph.tensors[i] for i in node.operands if graph.tensors[i].is_constant)
        weights = ", ".join(
            typed(x) for x in constants if x.is_param or x.is_quantized or "float" in x.type
        )
        for index in node.outputs:
            if key := keys.get(TensorId(graph.index, index)):
                yield [node.index, node.op, index, key, typed(graph.tensors[index]), weights]

    listed = [row for node in graph.nodes for row in rows(node)]
    if (extra := len(listed) - _MOST_OPS) > 0:
        listed[_MOST_OPS // 2 : -_MOST_OPS // 2] = [
            ["", f"{extra} more", "", "see .tensors", "", ""]
        ]
    table = markup.html_table([("node", "op", "index", "output key", "type", "weights"), *listed])
    is_open = ' open=""' * (len(listed) <= _MOST_UNFOLDED)
    return f"<details{is_open}><summary>Ops and their outputs</summary>{table}</details>"
