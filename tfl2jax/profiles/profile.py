"""A profile lists, op by op, how a runtime computes on quantized tensors."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from tfl2jax.ir import Graph, Node, Tensor
from tfl2jax.ops import Rule, find_rule
from tfl2jax.ops.facts import MIXES_SAMPLES, Facts
from tfl2jax.ops.registry import F
from tfl2jax.ops.signatures import expanded, kind_of
from tfl2jax.quant import Conventions

Condition = Callable[[Sequence[Any], Tensor, Node], object]
"""Takes a node's input tensors, its first output, and the node."""


@dataclass(frozen=True, eq=False)
class Variant:
    schemes: frozenset[str]
    when: Condition | None
    conventions: Conventions
    function: Callable[..., Any] | None = None
    """Takes the same operands as the reference rule, whose place it takes."""
    facts: Facts | None = None
    """Those of `function`, or `None` to keep those of the reference rule."""


@dataclass(frozen=True, eq=False)
class Profile:
    name: str
    is_complete: bool = False
    """Whether a node that no variant takes follows the reference rule, or is refused."""
    base: "Profile | None" = None
    """Takes the nodes that none of these variants takes."""
    variants: dict[str, list[Variant]] = field(default_factory=lambda: defaultdict(list))
    on_floats: dict[str, Variant] = field(default_factory=dict)
    """Where it treats NaN or infinities otherwise. Other float nodes follow the reference rule."""

    def add_for_floats(
        self, ops: str, function: Callable[..., Any] | None = None, **conventions: Any
    ) -> None:
        variant = Variant(expanded("float"), None, Conventions(**conventions), function)
        self.on_floats.update(dict.fromkeys(ops.split(), variant))

    def add(
        self,
        ops: str,
        schemes: str,
        when: Condition | None = None,
        function: Callable[..., Any] | None = None,
        facts: Facts | None = MIXES_SAMPLES,
        **conventions: Any,
    ) -> None:
        """A scheme is "hybrid", or a kind as `scheme_of` gives it. The first fit counts."""
        variant = Variant(expanded(schemes), when, Conventions(**conventions), function, facts)
        for op in ops.split():
            self.variants[op].append(variant)

    def overrides(
        self,
        ops: str,
        schemes: str,
        when: Condition | None = None,
        facts: Facts | None = MIXES_SAMPLES,
        **fixed: Any,
    ) -> Callable[[F], F]:
        def register(function: F) -> F:
            self.add(ops, schemes, when, functools.partial(function, **fixed), facts)
            return function

        return register

    def variants_of(self, op: str) -> list[Variant]:
        return [*self.variants.get(op, ()), *(self.base.variants_of(op) if self.base else ())]

    def _lists(self, op: str) -> bool:
        """Also with no variant, which refuses its quantized nodes."""
        return op in self.variants or bool(self.base and self.base._lists(op))

    def _on_floats(self, op: str) -> Variant | None:
        return self.on_floats.get(op) or (self.base._on_floats(op) if self.base else None)

    def adopt(self, other: "Profile", change: Callable[[str, Variant], Iterable[Variant]]) -> None:
        """Appends what `change` makes of each op's variants in another profile, but its base."""
        self.on_floats.update(other.on_floats)
        for op, variants in other.variants.items():
            own = self.variants[op]
            for new in (new for variant in variants for new in change(op, variant)):
                if new.schemes.difference(*(x.schemes for x in own if not x.when)):
                    own.append(new)

    def rule_for(self, graph: Graph, node: Node) -> Rule | None:
        """`None` if nothing computes the node as this runtime does."""
        if (rule := find_rule(graph, node)) is None:
            return None
        inputs, outputs = graph.tensors_of(node)
        is_float = not outputs or "unpacks" in node.options
        scheme = None if is_float else scheme_of(inputs, outputs[0])
        if scheme is None:
            return self._float_rule(rule, node, inputs)
        for variant in self.variants_of(node.op):
            if scheme in variant.schemes and (
                not variant.when or variant.when(inputs, outputs[0], node)
            ):
                return _varied(rule, variant)
        only_moves = rule.raw and not self._lists(node.op)
        return rule if self.is_complete or only_moves else None

    def _float_rule(self, rule: Rule, node: Node, inputs: Sequence[Tensor | None]) -> Rule:
        variant = self._on_floats(node.op)
        takes_floats = variant and any(x and x.type in variant.schemes for x in inputs)
        return _varied(rule, variant) if variant and takes_floats else rule


def scheme_of(inputs: Sequence[Tensor | None], output: Tensor) -> str | None:
    """The kind of a quantized output, or else of the first quantized operand, if there is one."""
    present = [tensor for tensor in (output, *inputs) if tensor]
    coded = [tensor for tensor in present if tensor.is_quantized or tensor.block_quantization]
    if not coded:
        return None
    is_hybrid = [tensor.type for tensor in present].count("float32") > 1 and coded[0].is_constant
    return "hybrid" if is_hybrid else kind_of(coded[0])


@functools.cache
def _varied(rule: Rule, variant: Variant) -> Rule:
    if variant.function:
        rule = replace(rule, function=variant.function, facts=variant.facts or rule.facts)
    return replace(rule, conventions=variant.conventions)
