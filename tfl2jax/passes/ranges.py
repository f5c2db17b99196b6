"""How far a weight's range may be widened, and which other scales have to follow."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from tfl2jax.arrays import Array, namespace
from tfl2jax.ir import Graph, Node, code_range
from tfl2jax.ops import Rule, find_rule
from tfl2jax.quant import Encoding
from tfl2jax.quant.encoding import true_divide
from tfl2jax.quant.fixed_point import round_away


class BiasUse(NamedTuple):
    bias: int
    factors: tuple[int, ...]
    """The tensors to whose scales the bias's is proportional. The weights come last."""
    is_declared: bool = False
    """Whether the op goes by the scale that the bias declares, and not by the factors' product."""


def bias_uses(graph: Graph) -> Iterator[BiasUse]:
    for node in graph.nodes:
        if (rule := find_rule(graph, node)) is None:
            continue
        slots = rule.slots(node)
        scaled = [
            index
            for slot, index in slots
            if slot.takes_as_quantized(graph.tensors[index]) and slot.role != "state"
        ]
        factors = tuple(sorted(scaled, key=lambda index: graph.tensors[index].is_constant))
        yield from (BiasUse(bias, factors) for bias in rule.with_role(node, "bias"))
        if rule.with_role(node, "state"):
            operands = {place: i for place, i in enumerate(node.inputs) if i in scaled}
            for bias, places in _recurrent_biases(node).items():
                if {bias, *places} <= operands.keys():
                    yield BiasUse(operands[bias], tuple(operands[p] for p in places), True)


def _recurrent_biases(node: Node) -> dict[int, tuple[int, ...]]:
    """For the place of each bias among a recurrent op's operands, the places of its factors."""
    if node.op == "SVDF":
        return {3: (2,)}
    x, by_input, biases, projection, projection_bias, norms = 0, 1, 12, 16, 17, 20
    has_norms = any(index is not None for index in node.inputs[norms:])
    gates = {biases + g: (norms + g,) if has_norms else (x, by_input + g) for g in range(4)}
    return gates | {projection_bias: (projection,)}


def _may_rescale(graph: Graph, node: Node, rule: Rule, result: int) -> bool:
    is_free = not (Encoding.of(graph.tensors[result]).implies_relu or rule.facts.has_fixed_scale)
    return ("to" in rule.keywords or node.op == "QUANTIZE") and is_free


def scale_sharers(
    graph: Graph,
    *,
    is_called: bool = False,
    may_rescale: Callable[[Graph, Node, Rule, int], bool] = _may_rescale,
) -> dict[int, frozenset[int]]:
    """For each tensor whose quantization may change, all that have to keep the same one.

    An op that moves bare codes ties its operands to its results. Left out is whatever is tied to
    a tensor whose quantization something else relies on.
    """
    coded = {i for i, t in enumerate(graph.tensors) if t.is_quantized and t.dtype.itemsize <= 2}
    groups = {index: frozenset([index]) for index in coded}
    fixed = {*graph.inputs, *(graph.outputs if is_called else ())}
    fixed.update(index for index in coded if graph.tensors[index].is_variable)
    for node in graph.nodes:
        rule = find_rule(graph, node)
        relies_on_codes = node.op in ("CAST", "BITCAST") or any(True for _ in node.subgraphs)
        if rule is None or not node.outputs or relies_on_codes:
            fixed.update(node.operands, node.outputs)
        elif moved := coded.intersection(_bare_operands(graph, node, rule)):
            tied = moved | coded.intersection(node.outputs)
            group = frozenset().union(*(groups[index] for index in tied))
            groups.update(dict.fromkeys(group, group))
        else:
            results = coded.intersection(node.outputs)
            fixed.update(i for i in results if not may_rescale(graph, node, rule, i))
    return {index: group for index, group in groups.items() if fixed.isdisjoint(group)}


def _bare_operands(graph: Graph, node: Node, rule: Rule) -> Iterator[int]:
    for slot, index in rule.slots(node):
        if slot.role is None and not slot.takes_as_quantized(graph.tensors[index]):
            yield index


def weight_limits(encoding: Encoding) -> tuple[int, int]:
    """Symmetric weights leave out the lowest code, whose sign LiteRT's hybrid kernels flip."""
    lowest, highest = code_range(encoding.dtype)
    is_symmetric = encoding.dtype in (np.int8, np.int16) and not np.any(encoding.zero_point)
    return -highest if is_symmetric else lowest, highest


def widened(encoding: Encoding, values: Array, *, keeps_zero_point: bool = False) -> Encoding:
    """The encoding with room for these float32 values. A channel that has it stays as it is."""
    xp, (lowest, highest) = namespace(values), map(np.float32, weight_limits(encoding))
    scale, zero_point = np.float32(encoding.scale), np.float32(encoding.zero_point)
    others = tuple(axis for axis in range(values.ndim) if axis != encoding.axis)
    low, high = values.min(others, initial=0), values.max(others, initial=0)
    ends = scale * (lowest - zero_point), scale * (highest - zero_point)
    bottom, top = np.minimum(*ends), np.maximum(*ends)  # GGML's scales may be negative.
    is_past = (low < bottom - abs(scale) / 2) | (high > top + abs(scale) / 2)
    low, high = xp.minimum(low, bottom), xp.maximum(high, top)
    if keeps_zero_point or np.all(zero_point == (lowest + highest + 1) // 2):
        below, above = np.maximum(zero_point - lowest, 1), np.maximum(highest - zero_point, 1)
        wider, moved = xp.maximum(true_divide(-low, below), true_divide(high, above)), zero_point
    else:
        wider = true_divide(high - low, highest - lowest)
        moved = lowest - round_away(true_divide(low, xp.where(is_past, wider, np.float32(1))))
    return replace(
        encoding,
        scale=xp.where(is_past, wider, scale),
        zero_point=xp.where(is_past, moved, zero_point),
    )


class Widening(Encoding):
    """A weight's encoding, which makes room for its values as `save` will."""

    def nearest(self, real: Array) -> tuple[Array, Array]:
        xp = namespace(real)
        rounded, is_inside = super().nearest(real)
        wide = widened(self, real)

        def along(values: Any) -> Array:
            shape = [-1 if axis == self.axis else 1 for axis in range(real.ndim)]
            return values.reshape(shape)

        scale, zero_point = along(wide.scale), along(wide.zero_point)
        steps = round_away(true_divide(real, xp.where(scale > 0, scale, np.float32(1))))
        steps = steps.clip(*(np.float32(limit) - zero_point for limit in weight_limits(self)))
        # A file's own weights may hold the lowest code, and stay as they are.
        fits = (is_inside & ((rounded != 0) | (steps == 0))).all()
        return xp.where(fits, rounded, steps * scale), xp.ones(real.shape, bool)
