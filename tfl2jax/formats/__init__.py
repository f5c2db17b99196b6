"""Bytes to the IR and back. No other layer sees a flatbuffer."""

from tfl2jax.formats.identity import digest
from tfl2jax.formats.model_file import ModelFile
from tfl2jax.formats.reader import bundle_in, read, read_file
from tfl2jax.formats.rewriter import rewrite
from tfl2jax.formats.writer import write

__all__ = ["ModelFile", "bundle_in", "digest", "read", "read_file", "rewrite", "write"]
