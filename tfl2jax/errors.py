"""The exceptions that tfl2jax raises, and the wording that they share."""

import difflib
from collections.abc import Iterable
from typing import Any


class Error(Exception):
    """The base of every error that tfl2jax raises."""


class FormatError(Error):
    """The file is not a model, or it is damaged or inconsistent."""


class UnsupportedError(Error):
    """The model is valid, but needs something that tfl2jax does not compute."""


class LimitError(FormatError, UnsupportedError):
    """The file asks for more than a stated limit, so it is either damaged or too large."""


class ValueNeededError(UnsupportedError):
    """A shape depends on a value that is not known while tracing."""

    node: Any = None
    """The node of the outermost graph in which that happened."""


class InputError(Error):
    """An array, name or key given by the caller does not fit the model."""


class UnknownNameError(InputError, KeyError):
    """Also a `KeyError`, so that the mappings that raise it answer `in` and `get`."""

    __str__ = InputError.__str__


class OptionError(Error):
    """An option has an unknown name or value."""


class BackendError(Error):
    """None of the requested backends is available."""


def listing(names: Iterable[str], limit: int = 8) -> str:
    """Quotes names for a message. `repr` keeps a file's control characters off the terminal."""
    names = list(names)
    rest = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(map(repr, names[:limit])) + rest or "none"


def suggestion(name: object, known: Iterable[str]) -> str:
    """A sentence that offers the nearest of the known names, or else lists them."""
    known = list(known)
    if nearest := difflib.get_close_matches(str(name), known):
        return f"Did you mean {listing(nearest)}?"
    return f"Choose from: {listing(known)}."


def printable(text: str) -> str:
    """A file's text with its control characters spelled out, so that it stays one plain line."""
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)
