"""Errors that are both ours and LiteRT's builtin ones, since a script may catch either."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

from tfl2jax.errors import Error, InputError, OptionError


class UsageError(InputError, ValueError):
    """An argument does not fit the model."""


class NativeCodeError(OptionError, ValueError, OSError):
    """A library was asked for. A script that falls back to the CPU catches one of the builtins."""


@contextlib.contextmanager
def raising(builtin: type[Exception]) -> Iterator[None]:
    """Makes our errors, and the file system's, instances of `builtin` too."""
    try:
        yield
    except builtin:
        raise
    except (Error, OSError) as error:
        # An OSError's `args` lack its file name.
        raise _instance(type(error), builtin, *error.__reduce__()[1]) from error.__cause__


def _instance(own: Any, builtin: Any, *arguments: Any) -> Exception:
    return _subclass(own, builtin)(*arguments)


@functools.cache
def _subclass(own: type[Exception], builtin: type[Exception]) -> type[Exception]:
    def reduce(error: Exception) -> tuple[Any, ...]:
        """Pickle cannot find this class by name, and a pool's worker pickles what it raises."""
        return _instance, (own, builtin, *own.__reduce__(error)[1])

    return type(own.__name__, (own, builtin), {"__module__": own.__module__, "__reduce__": reduce})
