"""The table of rules: which function computes an op, for which operands and options.

A rule takes its operands by position: a `Quantized` for a `q` kind, `None` for an absent one, and
else an array. By keyword it takes any of its node's options, and whichever of these it names:

    out, outs    the `Encoding` of the first output, and of all of them
    to           an `Output`: that encoding, the fused activation and the profile's rounding
    window       the size, strides, dilations and padding
    xp           NumPy if every operand is known, and else `jax.numpy`
    kernels      the platform's strategies
    state, call  the variables by name, and a way to run a subgraph
"""

import functools
import inspect
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any, TypeVar

from tfl2jax.arrays import Array
from tfl2jax.errors import InputError
from tfl2jax.ir import Graph, Node, Tensor
from tfl2jax.kernels import Window
from tfl2jax.ops import signatures
from tfl2jax.ops.signatures import Slot
from tfl2jax.quant import Encoding, Output, Quantized
from tfl2jax.quant.encoding import ACTIVATIONS

F = TypeVar("F", bound=Callable[..., Any])

Objection = Callable[[Sequence[Any], Sequence[Tensor]], str | None]
"""Given a node's input and output tensors, says why a rule cannot compute it, if so."""

_WINDOW_OPTIONS = (
    "padding",
    *("stride_d", "stride_h", "stride_w", "filter_height", "filter_width"),
    *("dilation_d_factor", "dilation_h_factor", "dilation_w_factor"),
)


@dataclass(frozen=True, eq=False)
class Rule:
    op: str
    function: Callable[..., Any]
    inputs: tuple[Slot, ...]
    outputs: tuple[Slot, ...]
    raw: bool
    ignores: Collection[str]
    only: Mapping[str, Collection[Any]]
    unless: Objection | None

    @functools.cached_property
    def keywords(self) -> frozenset[str]:
        parameters = inspect.signature(self.function).parameters.values()
        return frozenset(p.name for p in parameters if p.kind is p.KEYWORD_ONLY)

    def slots(self, node: Node) -> list[tuple[Slot, int]]:
        """The slot and the tensor of each operand that is present."""
        pairs = zip(signatures.spread(self.inputs, len(node.inputs)), node.inputs, strict=False)
        return [(slot, tensor) for slot, tensor in pairs if tensor is not None]

    def fits_count(self, graph: Graph, node: Node) -> bool:
        inputs, outputs = graph.tensors_of(node)
        fits = signatures.fits_count
        return fits(self.inputs, inputs) and fits(self.outputs, outputs)

    def fits(self, graph: Graph, node: Node) -> bool:
        results = zip(
            signatures.spread(self.outputs, len(node.outputs)), node.outputs, strict=False
        )
        pairs = [(slot, graph.tensors[index]) for slot, index in (*self.slots(node), *results)]
        return self.fits_count(graph, node) and signatures.fits_kinds(pairs, self.raw)

    def objection(self, graph: Graph, node: Node) -> str | None:
        """Why this rule, although the types fit, would not honour all that the node says."""
        understood = {*self.keywords, *self.ignores}
        allowed = dict(self.only)
        if "window" in self.keywords:
            understood.update(_WINDOW_OPTIONS)
            allowed["padding"] = ("SAME", "VALID")
        if "to" in self.keywords:
            allowed["fused_activation_function"] = ACTIVATIONS
        for name, value in node.options.items():
            if value not in allowed[name] if name in allowed else name not in understood:
                return f"the option {name}={value!r:.40}"
        return self.unless and self.unless(*graph.tensors_of(node))

    def apply(
        self, graph: Graph, node: Node, operands: Sequence[Array], services: Mapping[str, Any]
    ) -> Sequence[Array]:
        slots = signatures.spread(self.inputs, len(operands))
        arguments = [
            Quantized(value, Encoding.of(tensor))
            if tensor and slot.takes_as_quantized(tensor)
            else value
            for slot, tensor, value in zip_longest(slots, graph.tensors_of(node)[0], operands)
        ]
        outs = [Encoding.of(graph.tensors[index]) for index in node.outputs]
        offered = {**node.options, **services, "outs": outs, "out": outs[0] if outs else None}
        if "window" in self.keywords:
            offered["window"] = _window(node.options)
        if "to" in self.keywords:
            activation = ACTIVATIONS[node.options.get("fused_activation_function", "NONE")]
            offered["to"] = Output(outs[0], activation, services["profile"].rounding(self.op))
        result = self.function(*arguments, **{k: offered[k] for k in self.keywords & set(offered)})
        return result if isinstance(result, tuple | list) else (result,)


RULES: dict[str, list[Rule]] = defaultdict(list)


def op(
    name: str,
    signature: str,
    *,
    T: str = "",
    U: str = "",
    raw: bool = False,
    ignores: str = "",
    only: Mapping[str, Collection[Any]] | None = None,
    unless: Objection | None = None,
    **fixed: Any,
) -> Callable[[F], F]:
    """Registers a rule. `signatures` explains the notation; `T` and `U` list a variable's kinds.

    A `raw` rule also takes quantized tensors, as bare codes. It `ignores` options that cannot
    change its result, and takes others `only` with some values; a node with any other option is
    refused. The remaining keywords are passed to the function.
    """
    inputs, outputs = (signatures.parse(side, {"T": T, "U": U}) for side in signature.split("->"))

    def register(function: F) -> F:
        bound = functools.partial(function, **fixed)
        RULES[name].append(
            Rule(name, bound, inputs, outputs, raw, ignores.split(), only or {}, unless)
        )
        return function

    return register


def find_rule(graph: Graph, node: Node) -> Rule | None:
    """The first rule whose signature fits."""
    return next((rule for rule in RULES.get(node.op, ()) if rule.fits(graph, node)), None)


def _window(options: Mapping[str, Any]) -> Window:
    axes = "dhw" if "stride_d" in options else "hw"
    size = tuple(options[key] for key in ("filter_height", "filter_width") if key in options)
    strides = tuple(options[f"stride_{axis}"] for axis in axes)
    dilations = tuple(options.get(f"dilation_{axis}_factor", 1) for axis in axes)
    if min(size + strides + dilations) < 1:
        raise InputError("its window's size, strides and dilations must be positive")
    return Window(size, strides, dilations, options["padding"])
