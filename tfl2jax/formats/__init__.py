"""Bytes to the IR and back. No other layer sees a flatbuffer."""

from tfl2jax.formats.reader import read
from tfl2jax.formats.writer import write

__all__ = ["read", "write"]
