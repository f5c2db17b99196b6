"""State: resource variables, variable tensors and random generators, each under a key."""

from tfl2jax.arrays import Array
from tfl2jax.errors import InputError
from tfl2jax.ir import Graph, Node
from tfl2jax.ops.facts import HANDS_ON
from tfl2jax.ops.registry import op

State = dict[str, Array]

FAULT = ""
"""The entry of the state that numbers, from 1, the first check that has failed."""


def variable_key(graph: Graph, index: int) -> str:
    return f"{graph.tensors[index].name}#{graph.index}:{index}"


def generator_key(graph: Graph, node: Node) -> str:
    return f"{node.op}#{graph.index}/{node.index}"


@op("VAR_HANDLE", " -> resource", ignores="container shared_name")
def resource_key(*, node: Node) -> str:
    """A handle is the variable's key, which is known while tracing."""
    return f"{node.options['container'] or ''}/{node.options['shared_name'] or ''}"


@op("READ_VARIABLE", "resource -> any", raw=True, facts=HANDS_ON)
def read_variable(key: str, *, state: State) -> Array:
    if key not in state:
        raise InputError(f"nothing is ever assigned to the variable {key!r}")
    return state[key]


@op("ASSIGN_VARIABLE", "resource, any -> ", raw=True, facts=HANDS_ON)
def assign_variable(key: str, value: Array, *, state: State) -> tuple[()]:
    state[key] = value
    return ()


@op("CALL_ONCE", " -> ", ignores="init_subgraph_index")
def call_once() -> tuple[()]:
    """Its subgraph has run already: it is what makes the initial state."""
    return ()
