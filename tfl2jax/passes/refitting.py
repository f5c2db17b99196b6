"""New encodings for activations, within the ties and fixed scales that TFLite's ops require."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace

import numpy as np

from tfl2jax.arrays import Array
from tfl2jax.ir import Graph, Node
from tfl2jax.ops import Rule, find_rule
from tfl2jax.passes import ranges
from tfl2jax.quant import Encoding

Range = tuple[float, float]


def heads(graph: Graph) -> dict[int, int | None]:
    """The results of the last weighted layers, each with any bias that shifts it, and only it."""
    layers = {node.outputs[0]: node for node in graph.nodes if _has_weights(graph, node)}
    readers = Counter(index for node in graph.nodes for index in node.operands)
    biases = {use.bias for use in ranges.bias_uses(graph) if readers[use.bias] == 1}
    inner = upstream(graph, layers)
    return {
        index: next((i for i in node.operands if i in biases and _is_linear(graph, node)), None)
        for index, node in layers.items()
        if index not in inner
    }


def upstream(graph: Graph, tensors: Collection[int]) -> set[int]:
    """All that these are computed from. The nodes must be in the order of computing."""
    found = set[int]()
    for node in reversed(graph.nodes):
        if any(index in found or index in tensors for index in node.outputs):
            found.update(node.operands)
    return found


def _has_weights(graph: Graph, node: Node) -> bool:
    rule = find_rule(graph, node)
    return bool(rule and any(slot.role == "bias" for slot in rule.inputs))


def _is_linear(graph: Graph, node: Node) -> bool:
    implies_relu = Encoding.of(graph.tensors[node.outputs[0]]).implies_relu
    return node.options.get("fused_activation_function", "NONE") == "NONE" and not implies_relu


def refitted(
    graph: Graph, observed: Mapping[int, Range], weights: Mapping[int, Array]
) -> Iterator[tuple[frozenset[int], Encoding]]:
    """Each group of tensors that share an encoding, and the one that just holds their values."""
    known = {i: (float(x.min(initial=0)), float(x.max(initial=0))) for i, x in weights.items()}
    known.update(observed)
    sharers = ranges.scale_sharers(graph, may_rescale=_may_refit)
    filters = {index for node in graph.nodes for index in _filters(graph, node)}
    for node in graph.nodes:  # A change between int8 and uint8 follows a scale that stays.
        if node.op == "QUANTIZE" and _keeps_scale(graph, node) and node.inputs[0] not in sharers:
            for index in sharers.get(node.outputs[0], ()):
                del sharers[index]
    for group in {sharers[index] for index in observed.keys() & sharers.keys()}:
        old = [Encoding.of(graph.tensors[index]) for index in group]
        if group <= known.keys() and all(x.axis is None for x in old):
            low, high = min(known[i][0] for i in group), max(known[i][1] for i in group)
            is_symmetric = old[0].dtype == np.int16 or not filters.isdisjoint(group)
            if low < high:
                yield group, _fitted(old[0], low, high, is_symmetric=is_symmetric)


def _may_refit(graph: Graph, node: Node, rule: Rule, result: int) -> bool:
    return not (rule.facts.has_fixed_scale or rule.raw or rule.with_role(node, "state"))


def _keeps_scale(graph: Graph, node: Node) -> bool:
    (x,), (y,) = graph.tensors_of(node)
    return bool(x and x.is_quantized and np.array_equal(Encoding.of(x).scale, Encoding.of(y).scale))


def _filters(graph: Graph, node: Node) -> list[int]:
    """The signed operands in the place of weights, for which kernels expect no zero point."""
    slots = rule.slots(node) if (rule := find_rule(graph, node)) else []
    weights = (i for slot, i in slots if slot.channel_axis not in (None, "*"))
    return [index for index in weights if graph.tensors[index].type == "int8"]


def _fitted(old: Encoding, low: float, high: float, *, is_symmetric: bool) -> Encoding:
    lowest, highest = old.limits()
    if is_symmetric:
        return replace(old, scale=max(-low, high) / highest, zero_point=0)
    scale = (high - low) / (highest - lowest)
    zero_point = lowest - round(low / scale)
    # The lowest zero point would say that a ReLU comes first.
    return replace(old, scale=scale, zero_point=max(zero_point, lowest + (low < 0)))
