"""What a graph does with 64-bit values, which JAX narrows silently unless it is told otherwise."""

import numpy as np

from tfl2jax.ir import Graph
from tfl2jax.ops import find_rule
from tfl2jax.passes.statics import static_tensors

_WIDE_TYPES = ("int64", "uint64", "float64", "complex128")
_INDEXING = ("ARG_MAX", "ARG_MIN", "MULTINOMIAL", "SHAPE", "UNIQUE", "WHERE")


def needs_64_bits(graph: Graph) -> bool:
    """Whether any 64-bit tensor has to pass through JAX. Static ones stay in NumPy."""
    values = {*graph.inputs, *(index for node in graph.nodes for index in node.outputs)}
    values = values - static_tensors(graph) | set(graph.outputs)
    custom = (find_rule(graph, node) for node in graph.nodes if node.op.startswith("CUSTOM"))
    is_asked_for = any(rule and rule.facts.needs_64_bits for rule in custom)
    return is_asked_for or any(graph.tensors[index].type in _WIDE_TYPES for index in values)


def indices(graph: Graph) -> set[int]:
    """The tensors that hold places or sizes, which always fit 32 bits."""
    return {node.outputs[-1] for node in graph.nodes if node.op in _INDEXING}


def fits_32_bits(graph: Graph) -> set[int]:
    """The tensors that hold only 32-bit values, provided that the inputs do."""
    fitting = set(graph.inputs)
    for index, tensor in enumerate(graph.tensors):
        if (
            tensor.dtype.itemsize < 4
            or tensor.type == "int32"
            or (
                tensor.type == "int64"
                and tensor.data is not None
                and np.all(tensor.data == tensor.data.astype(np.int32))
            )
        ):
            fitting.add(index)
    for node in graph.nodes:
        rule = find_rule(graph, node)
        only_moves = rule and rule.raw and rule.symbolic
        if node.op in _INDEXING or (only_moves and fitting >= set(node.operands)):
            fitting.update(node.outputs)
    return fitting
