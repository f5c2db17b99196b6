"""What the readers of a user's files share."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from numpy.typing import NDArray

from tfl2jax.errors import InputError, printable


class Sample(NamedTuple):
    """One call's input."""

    values: NDArray[Any]
    size: tuple[int, int] | None = None
    """The width and the height of the picture that it was made from."""
    start: float | None = None
    """Where it starts in its sound, in seconds."""


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    """Makes whatever goes wrong name the file."""
    try:
        yield
    except Exception as error:  # Decoders refuse a damaged file in every way there is.
        reason = getattr(error, "strerror", None) or str(error) or type(error).__name__
        raise InputError(f"Cannot read {str(path)!r}: {printable(reason)}") from None
