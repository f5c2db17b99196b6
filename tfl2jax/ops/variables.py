"""Resource variables. A handle is the variable's name, which is known while tracing."""

from tfl2jax.arrays import Array
from tfl2jax.errors import InputError
from tfl2jax.ops.control_flow import State
from tfl2jax.ops.registry import op


@op("VAR_HANDLE", " -> resource")
def variable_name(*, container: str | None, shared_name: str | None) -> str:
    return "/".join(filter(None, (container, shared_name)))


@op("READ_VARIABLE", "resource -> any", raw=True)
def read_variable(name: str, *, state: State) -> Array:
    if name not in state:
        raise InputError(f"it reads the variable {name!r} before anything is assigned to it")
    return state[name]


@op("ASSIGN_VARIABLE", "resource, any -> ", raw=True)
def assign_variable(name: str, value: Array, *, state: State) -> tuple[()]:
    state[name] = value
    return ()


@op("CALL_ONCE", " -> ", ignores="init_subgraph_index")
def call_once() -> tuple[()]:
    """Its subgraph has run already: it is what makes the initial state."""
    return ()
