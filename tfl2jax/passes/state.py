"""Finds a model's state, and which nodes read and write it."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tfl2jax.ir import DTYPES, Graph, Module, Node, Tensor
from tfl2jax.ops import find_rule
from tfl2jax.ops.random import GENERATING_OPS, initial_generator
from tfl2jax.ops.recurrent import SEQUENCE_OPS
from tfl2jax.ops.variables import State, generator_key, resource_key, variable_key
from tfl2jax.quant import Encoding


class Access(NamedTuple):
    reads: frozenset[str]
    writes: frozenset[str]


def accesses(module: Module, graph: Graph) -> dict[Node, Access]:
    """What each node touches, itself or in the subgraphs that it runs."""
    found = dict(_own_accesses(module, graph))
    for node in graph.nodes:
        inner = [a for other in module.reachable([node]) for _, a in _own_accesses(module, other)]
        if inner and node.op != "CALL_ONCE":
            found[node] = Access(
                *(frozenset().union(*keys) for keys in zip(found[node], *inner, strict=True))
            )
    return found


def _own_accesses(module: Module, graph: Graph) -> Iterator[tuple[Node, Access]]:
    handles = _handles(graph)
    for node in graph.nodes:
        keys = {variable_key(graph, i) for i in node.operands if graph.tensors[i].is_variable}
        if node.op in GENERATING_OPS:
            keys.add(generator_key(graph, node))
        reads, writes = set(keys), set(keys)
        if node.op in ("READ_VARIABLE", "ASSIGN_VARIABLE"):
            # A handle that comes from another subgraph may be any variable's.
            key = handles.get(next(node.operands, -1))
            named = (
                [key] if key else [k for other in module.graphs for k in _handles(other).values()]
            )
            (reads if node.op == "READ_VARIABLE" else writes).update(named)
        yield node, Access(frozenset(reads), frozenset(writes))


def _handles(graph: Graph) -> dict[int, str]:
    handles = (node for node in graph.nodes if node.op == "VAR_HANDLE")
    return {tensor: resource_key(node=node) for node in handles for tensor in node.outputs}


def stateful_nodes(module: Module, graph: Graph) -> list[Node]:
    return [node for node, access in accesses(module, graph).items() if any(access)]


def takes_whole_sequences(graph: Graph, node: Node) -> bool:
    """Such a node's state is incidental: a Keras LSTM classifier means each call to start fresh."""
    if node.op not in SEQUENCE_OPS:
        return False
    shape = graph.tensors[next(node.operands)].declared_shape
    return len(shape) == 3 and shape[not node.options["time_major"]] != 1


def only_reads_variables(graph: Graph, node: Node) -> bool:
    """onnx2tf marks the zeros that a GRU starts from as a variable, which then never changes."""
    rule = find_rule(graph, node)
    if not rule or rule.takes_any("state", "call") or node.op.startswith("CUSTOM"):
        return False
    return not rule.with_role(node, "state")


def initializers(module: Module) -> tuple[int, ...]:
    """The subgraphs that set the variables up. All signatures share them."""
    calls = (node for graph in module.graphs for node in graph.nodes if node.op == "CALL_ONCE")
    return tuple(dict.fromkeys(index for node in calls for index in node.subgraphs))


def blank_state(module: Module) -> State:
    """The whole file's state, before the initializers run."""
    blank = {
        generator_key(graph, node): initial_generator(graph, node)
        for graph in module.graphs
        for node in graph.nodes
        if node.op in GENERATING_OPS
    }
    for key, tensor in holders(module):
        is_offset = tensor.is_variable and tensor.type == "int8"
        fill = np.max(Encoding.of(tensor).zero_point) if is_offset else 0
        blank[key] = np.full(tensor.shape, fill, tensor.dtype)
    return blank


def holders(module: Module) -> Iterator[tuple[str, Tensor]]:
    """Each variable tensor, and each tensor that is assigned to a resource, with its key."""
    for graph in module.graphs:
        handles = _handles(graph)
        for node in graph.nodes:
            if node.op == "ASSIGN_VARIABLE" and len(operands := list(node.operands)) == 2:
                value = graph.tensors[operands[1]]
                if operands[0] in handles and value.type in DTYPES:
                    yield handles[operands[0]], value
        for index, tensor in enumerate(graph.tensors):
            if tensor.is_variable and tensor.type in DTYPES:
                yield variable_key(graph, index), tensor
