"""LiteRT's `interpreter` module over `Model`, so that a script moves over by its import."""

from tfl2jax.interpreter.classes import (
    Delegate,
    Interpreter,
    InterpreterWithCustomOps,
    OpResolverType,
    SignatureRunner,
    load_delegate,
)
from tfl2jax.interpreter.errors import UsageError

__all__ = [
    "Delegate",
    "Interpreter",
    "InterpreterWithCustomOps",
    "OpResolverType",
    "SignatureRunner",
    "UsageError",
    "load_delegate",
]
