"""Finds the tensors that `carry=` names in every signature, and checks that they fit each other."""

import itertools
import operator
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

from tfl2jax.errors import InputError, UnknownNameError, listing
from tfl2jax.ir import Shape, Tensor, TensorId
from tfl2jax.model.blueprint import Blueprint
from tfl2jax.model.keys import look_up
from tfl2jax.model.specs import format_shape
from tfl2jax.passes import support, validate
from tfl2jax.passes.carry import Carried

Pairs = bool | Mapping[Any, Any]
"""From outputs to inputs, each as a signature name, a tensor's key or LiteRT's index."""


class _Edge(NamedTuple):
    """The inputs, or the outputs, that have one name in their signatures."""

    name: str
    tensors: tuple[TensorId, ...]


class _Side:
    """All the inputs of a file's entry points, or all the outputs."""

    def __init__(self, blueprint: Blueprint, graph: int, side: Literal["input", "output"]):
        module, edges_of = blueprint.stored, operator.attrgetter(f"{side}s")
        self._side, self._graph, self._keys = side, graph, blueprint.keys
        named: dict[str, dict[TensorId, None]] = {}
        for signature in module.signatures:
            for name, index in edges_of(signature).items():
                named.setdefault(name, {})[TensorId(signature.graph, index)] = None
        self.named = {name: _Edge(name, tuple(tensors)) for name, tensors in named.items()}
        owners = {at: edge for edge in self.named.values() for at in edge.tensors}
        entries = sorted({0, *(signature.graph for signature in module.signatures)})
        tensors = (TensorId(g, index) for g in entries for index in edges_of(module.graphs[g]))
        self._by_tensor = {at: owners.get(at, _Edge(self._keys[at], (at,))) for at in tensors}
        self._by_name = {self._keys[at]: edge for at, edge in self._by_tensor.items()} | self.named

    def find(self, name: Any) -> _Edge:
        if not hasattr(name, "__index__"):
            return look_up(self._by_name, name, f"{self._side} for carry= named")
        if edge := self._by_tensor.get(TensorId(self._graph, operator.index(name))):
            return edge
        own = [at.tensor for at in self._by_tensor if at.graph == self._graph]
        raise UnknownNameError(f"carry= names tensor {name}, but the {self._side}s are {own}.")

    def has(self, name: Any) -> bool:
        try:
            return bool(self.find(name))
        except UnknownNameError:
            return False

    def __str__(self) -> str:
        return listing(dict.fromkeys(edge.name for edge in self._by_tensor.values()))


def find_carry(blueprint: Blueprint, graph: int, pairs: Pairs | None) -> tuple[Carried, ...]:
    """Indices count in `graph`. Outputs that go to one input are one entry."""
    if pairs is None or pairs is False:
        return ()
    inputs, outputs = _Side(blueprint, graph, "input"), _Side(blueprint, graph, "output")
    if pairs is True:
        pairs = {name: name for name in outputs.named if name in inputs.named}
        if not pairs:
            raise InputError(
                "carry=True found no signature name that is both an input's and an output's. Pass "
                f"carry={{output: input}}. The outputs are {outputs}; the inputs are {inputs}."
            )
    if not isinstance(pairs, Mapping):
        raise InputError(f"carry= takes True or a dict {{output: input}}, not {pairs!r:.60}.")
    sources: dict[_Edge, set[TensorId]] = {}
    for output, input in pairs.items():
        is_in_order = outputs.has(output) and inputs.has(input)
        if not is_in_order and inputs.has(output) and outputs.has(input):
            raise InputError(
                f"carry= goes from outputs to inputs, so write {{{input!r}: {output!r}}}."
            )
        given = outputs.find(output).tensors
        sources.setdefault(inputs.find(input), set()).update(given)
    carry = sorted(Carried(*edge, tuple(sorted(given))) for edge, given in sources.items())
    for entry in carry:
        ((busiest, count),) = Counter(at.graph for at in entry.outputs).most_common(1)
        if count > 1:
            rivals = listing(blueprint.keys[at] for at in entry.outputs if at.graph == busiest)
            raise InputError(f"carry= sends several outputs to the input {entry.name!r}: {rivals}.")
    return tuple(carry)


def check(blueprint: Blueprint, carry: Sequence[Carried], *, strict_shapes: bool) -> None:
    """In every signature, and as the file stores them, so that all siblings take one state."""
    module = blueprint.stored
    for entry in carry:
        for at in entry.inputs:
            validate.check_tensor(module[at], at.tensor)
            if fault := _own_fault(module[at]):
                raise InputError(f"carry= cannot take {blueprint.keys[at]!r}, which {fault}.")
        for one, other in itertools.product((*entry.outputs, *entry.inputs), entry.inputs):
            # Old files store no shape for what they compute.
            has_shape = module[one].shape or module[one].has_rank or one in entry.inputs
            shape = (module[one] if has_shape else module[other]).declared_shape
            check_pair(blueprint, one, shape, other, strict_shapes=strict_shapes)


def _own_fault(tensor: Tensor) -> str | None:
    if tensor.is_variable or tensor.type == "resource":
        return "is a variable, and so is state already"
    return support.tensor_feature(tensor)


def check_pair(
    blueprint: Blueprint, source: TensorId, shape: Shape, target: TensorId, *, strict_shapes: bool
) -> None:
    """Whether the values of `source`, in this shape, mean the same as the input `target`."""
    one, other = blueprint.stored[source], blueprint.stored[target]
    sizes = zip(shape, other.declared_shape, strict=False) if strict_shapes else ()
    encodings = [tensor.quantization if tensor.is_quantized else None for tensor in (one, other)]
    if one.type != other.type:
        fault = f"types differ: {one.type} and {other.type}"
    elif len(shape) != len(other.shape) or any(len({*pair} - {None}) > 1 for pair in sizes):
        fault = f"shapes differ: {format_shape(shape)} and {format_shape(other.declared_shape)}"
    elif encodings[0] != encodings[1]:
        fault = (
            f"quantization differs: {encodings[0]} and {encodings[1]}. Load without carry= and "
            "with float_io=True, and pass the real values on yourself"
        )
    else:
        return
    keys = blueprint.keys
    raise InputError(
        f"carry= makes one state of {keys[source]!r} and {keys[target]!r}, but their {fault}."
    )
