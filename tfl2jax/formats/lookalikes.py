"""Says what a file is that has been taken for a model."""

import re
from collections.abc import Sequence

from tfl2jax.errors import FormatError, listing
from tfl2jax.formats import litertlm
from tfl2jax.formats.dialects import dialect_of
from tfl2jax.formats.flatbuffer import Bytes

_CONVERT = "Convert it to a .tflite file first."
_DOWNLOAD = "Download the raw file again."
_KINDS = (
    (rb"\Z", f"It is empty. {_DOWNLOAD}"),
    (rb"version https://git-lfs", "It is a Git LFS pointer. Fetch the model with `git lfs pull`."),
    (rb"(\xef\xbb\xbf)?\s*<", f"It looks like an HTML page. {_DOWNLOAD}"),
    (rb'(\xef\xbb\xbf)?\s*\{\s*"', f"It looks like JSON text. {_DOWNLOAD}"),
    (rb"\x89HDF", f"It looks like a Keras HDF5 file. {_CONVERT}"),
    (rb"\x1f\x8b", "It is compressed with gzip. Unpack it first."),
    (rb"(?s).{257}ustar", "It is a tar archive. Unpack it first."),
    (rb"(?s)\x08\x01\x12.{1,5}\x0a", f"It looks like a TensorFlow SavedModel. {_CONVERT}"),
    (rb"\x08[\x01-\x1f][\x12\x1a\x22\x28\x3a\x42]", f"It looks like an ONNX model. {_CONVERT}"),
    (rb"GGUF", f"It is a GGUF file. {_CONVERT}"),
    (rb"(?s).{1,7}\Z", f"It is truncated. {_DOWNLOAD}"),
)
_ZIP_KINDS = {"model.weights.h5": "a Keras file", "data.pkl": "a PyTorch file"}


def is_zip(data: Bytes) -> bool:
    """MediaPipe puts zeros in front of its bundles."""
    return bool(re.match(rb"\0{0,7}PK(\x03\x04|\x05\x06)", data))


def refuse(head: bytes) -> None:
    """Raises, unless a file that begins so is a model or may hold one."""
    if dialect_of(head) or is_zip(head) or head.startswith(litertlm.MAGIC):
        return
    other = f"It begins with {head[:16]!r}, whereas a model has 'TFL3' or 'CIR0' at bytes 4 to 8."
    kinds = (text for pattern, text in _KINDS if re.match(pattern, head[:512]))
    raise FormatError(f"it is not a TFLite or Circle model. {next(kinds, other)}")


def describe_bundle(names: Sequence[str]) -> str:
    for name in names:
        if kind := _ZIP_KINDS.get(name.rpartition("/")[2]):
            return f"It looks like {kind}. {_CONVERT}"
    return f"It is an archive, whose members are: {listing(names)}."
