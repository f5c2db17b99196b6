"""Rewires a file, so that its inner tensors can be seen, or so that each op runs by itself."""

from collections.abc import Sequence
from dataclasses import replace

from tfl2jax.api.model import Model, plan_of
from tfl2jax.ir import DTYPES, Graph, Module, Node, Tensor

_ARGMAX_POOL = "CUSTOM:MaxPoolingWithArgmax2D"
_DECIDING_OPS = (
    *("FLOOR", "CEIL", "ROUND", "SIGN", "FLOOR_DIV", "FLOOR_MOD", "FAKE_QUANT"),
    *("CUSTOM:TFLite_Detection_PostProcess", _ARGMAX_POOL, "CUSTOM:MaxUnpooling2D"),
)
"""Their results are floats, and yet jump. Unpooling shows where the pool's indices fell."""


def observable(graph: Graph) -> dict[int, Node]:
    """The computed tensors that runtimes hand out, and mean the same by, with their writers."""
    return {
        index: node
        for node in graph.nodes
        for index in node.outputs[: 1 if node.op == _ARGMAX_POOL else None]
        if graph.tensors[index].type in DTYPES
        and graph.tensors[index].dtype.kind != "V"
        and node.op != "DENSIFY"
        and not (
            node.op == "DEQUANTIZE"
            and graph.tensors[index].type == "float32"
            and _is_of_weights(graph, node)
        )
    }


def _is_of_weights(graph: Graph, node: Node) -> bool:
    operand = graph.tensors[next(node.operands)]
    return operand.is_constant or operand.type == "float16"


def _with_graph(module: Module, graph: Graph) -> Module:
    return module.mapped(lambda other: graph if other.index == graph.index else other)


def rewired(module: Module, graph: Graph) -> Module:
    """A graph with other inputs or outputs, which its signatures name by their indices."""
    inputs, outputs = ({str(i): i for i in side} for side in (graph.inputs, graph.outputs))
    signatures = (
        replace(s, inputs=inputs, outputs=outputs) if s.graph == graph.index else s
        for s in module.signatures
    )
    return replace(_with_graph(module, graph), signatures=tuple(signatures))


def exposed(module: Module, entry: int, tensors: Sequence[int]) -> Module:
    """These tensors are the outputs."""
    return rewired(module, replace(module.graphs[entry], outputs=tuple(tensors)))


def entered_at(module: Module, index: int) -> Module:
    """This subgraph takes the place of the first."""
    return replace(_with_graph(module, replace(module.graphs[index], index=0)), signatures=())


def isolated(module: Module, entry: int, tensors: Sequence[int]) -> Module:
    """These tensors are further inputs, and the outputs are what their nodes make of those."""
    graph = module.graphs[entry]
    twins = {index: len(graph.tensors) + place for place, index in enumerate(tensors)}
    nodes = (replace(n, outputs=tuple(twins.get(i, i) for i in n.outputs)) for n in graph.nodes)
    cut = replace(
        graph,
        tensors=(*graph.tensors, *(graph.tensors[index] for index in tensors)),
        nodes=tuple(nodes),
        inputs=(*graph.inputs, *tensors),
        outputs=tuple(twins.values()),
    )
    return _with_graph(module, cut)


def decides(module: Module, graph: Graph, node: Node) -> bool:
    """Whether the node, or one that it runs, turns a float into a code, an index or a choice."""
    inner = ((other, n) for other in module.reachable([node]) for n in other.nodes)
    return any(_decides(*pair) for pair in ((graph, node), *inner))


def _decides(graph: Graph, node: Node) -> bool:
    inputs, outputs = graph.tensors_of(node)
    if node.op in _DECIDING_OPS:
        return any(map(_is_float, outputs))
    if any(True for _ in node.subgraphs) or node.op in ("SHAPE", "RANK"):
        return False
    reads_floats = any(t and _is_float(t) and not t.is_constant for t in inputs)
    has_codes = any(t and (t.is_quantized or t.block_quantization) for t in inputs)
    is_hybrid = has_codes and "unpacks" not in node.options
    return reads_floats and (is_hybrid or not all(map(_is_float, outputs)))


def _is_float(tensor: Tensor) -> bool:
    return "float" in tensor.type or "complex" in tensor.type


def kind_of(model: Model) -> str:
    """One of "integer", "float", and "mixed" where floats meet codes, indices or choices."""
    plan, has_floats, is_mixed = plan_of(model), False, False
    for graph in (plan.graph, *plan.module.reachable(plan.graph.nodes)):
        for node in graph.nodes:
            _, outputs = graph.tensors_of(node)
            has_floats |= any(map(_is_float, outputs)) and node.op != "DEQUANTIZE"
            # LiteRT's kernel sets are whole steps apart on codes, which is no allowance for floats.
            computes_codes = any(t.is_quantized for t in outputs) and node.op != "DENSIFY"
            is_mixed |= computes_codes or _decides(graph, node)
    return "integer" if not has_floats else "mixed" if is_mixed else "float"
