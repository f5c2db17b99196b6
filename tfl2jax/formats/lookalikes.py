"""Says what a file is that has been taken for a model."""

import re

_CONVERT = "Convert it to a .tflite file first."
_DOWNLOAD = "Download the raw file again."
_KINDS = (
    (rb"\Z", f"It is empty. {_DOWNLOAD}"),
    (rb"version https://git-lfs", "It is a Git LFS pointer. Fetch the model with `git lfs pull`."),
    (rb"(\xef\xbb\xbf)?\s*<", f"It looks like an HTML page. {_DOWNLOAD}"),
    (rb"\x89HDF", f"It looks like a Keras HDF5 file. {_CONVERT}"),
    (rb"PK\x03\x04", "It is a zip archive. Unpack it, and load the model inside, or convert it."),
    (rb"\x1f\x8b", "It is compressed with gzip. Unpack it first."),
    (rb"\x08[\x01-\x0f][\x12\x3a\x42]", f"It looks like an ONNX model. {_CONVERT}"),
    (rb"GGUF", f"It is a GGUF file. {_CONVERT}"),
)


def describe(data: bytes) -> str:
    for pattern, text in _KINDS:
        if re.match(pattern, data[:256]):
            return text
    return f"It begins with {data[:16]!r}, whereas a model has 'TFL3' or 'CIR0' at bytes 4 to 8."
