"""What the readers of a user's files share."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path

from tfl2jax.errors import InputError, printable


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    """Makes whatever goes wrong name the file."""
    try:
        yield
    except Exception as error:  # Decoders refuse a damaged file in every way there is.
        reason = getattr(error, "strerror", None) or str(error) or type(error).__name__
        raise InputError(f"Cannot read {str(path)!r}: {printable(reason)}") from None


def read_labels(path: Path) -> list[str]:
    """One label a line. A blank line among them is a class without a name."""
    with reading(path):
        content = path.read_bytes()
        try:
            text = content.decode(json.detect_encoding(content))
        except UnicodeDecodeError:
            raise ValueError("it is not Unicode text. Save it as UTF-8.") from None
        if not text.strip():
            raise ValueError("it holds no labels.")
    # A string would also be split at form feeds and the like, which would shift the classes.
    return [line.decode().strip() for line in text.rstrip().encode().splitlines()]
