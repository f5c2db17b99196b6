"""Turns the state that a file passes through its inputs and outputs into resource variables."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tfl2jax.ir import Graph, Module, Node, Shape, Signature, Tensor, TensorId
from tfl2jax.ops.variables import State, resource_key
from tfl2jax.quant import Encoding


class Carried(NamedTuple):
    """One entry of the state. A signature may take it, give it, do both or do neither."""

    name: str
    inputs: tuple[TensorId, ...]
    outputs: tuple[TensorId, ...]

    @property
    def key(self) -> str:
        return resource_key(node=self.handle())

    def handle(self, *results: int) -> Node:
        options = {"container": "carry", "shared_name": self.name}
        return Node("VAR_HANDLE", (), results, options, index=-1)

    def shape(self, module: Module) -> Shape:
        """A size is free only if every signature leaves it so."""
        axes = zip(*(module[at].declared_shape for at in self.inputs), strict=True)
        return tuple(next((size for size in sizes if size is not None), None) for sizes in axes)


def as_variables(graph: Graph, signature: Signature, carry: Sequence[Carried]) -> Graph:
    """Reads come before the file's nodes and writes after them, so entries may trade places."""
    tensors, first, last = list(graph.tensors), [], []
    taken, given = set[int](), Counter[int]()
    for entry in carry:
        inputs = [at.tensor for at in entry.inputs if at.graph == graph.index]
        outputs = [at.tensor for at in entry.outputs if at.graph == graph.index]
        if inputs or outputs:
            first.append(entry.handle(handle := len(tensors)))
            tensors.append(Tensor(entry.name, "resource"))
            first += [Node("READ_VARIABLE", (handle,), (index,), index=-1) for index in inputs]
            last += [Node("ASSIGN_VARIABLE", (handle, index), (), index=-1) for index in outputs]
            taken.update(inputs)
            given.update(outputs)
    for index in taken:  # The state takes the place of a default value.
        tensors[index] = replace(tensors[index], data=None, is_param=False)
    return replace(
        graph,
        tensors=tuple(tensors),
        nodes=(*first, *graph.nodes, *last),
        inputs=tuple(index for index in graph.inputs if index not in taken),
        outputs=_remaining_outputs(graph, signature, given),
    )


def _remaining_outputs(graph: Graph, signature: Signature, given: Counter[int]) -> tuple[int, ...]:
    """One tensor may be two outputs, such as an LSTM's result and its `h`. The other one stays."""
    left = (Counter(graph.outputs) | Counter(signature.outputs.values())) - given
    outputs = []
    for index in graph.outputs:
        if left[index]:
            left[index] -= 1
            outputs.append(index)
    return tuple(outputs)


def blank_state(module: Module, carry: Sequence[Carried]) -> State:
    """Real zeros, as views that take no memory. A free size starts as the file stores it."""
    blank: State = {}
    for entry in carry:
        tensor = module[entry.inputs[0]]
        sizes = zip(entry.shape(module), tensor.shape, strict=True)
        shape = [stored if size is None else size for size, stored in sizes]
        encoding = Encoding.of(tensor)
        zero = encoding.along(encoding.zero_point, np.broadcast_to(0, shape), tensor.dtype)
        blank[entry.key] = np.broadcast_to(zero, shape)
    return blank
