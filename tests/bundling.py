"""Builds the tests' bundles."""

import io
import struct
import zipfile
import zlib

from tfl2jax.formats import flatbuffer, litertlm

BLOCK = 2**14


def zipped(members, method=zipfile.ZIP_STORED):
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w", method) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return b"\0\0" + stream.getvalue()


def tokenizer_section(text):
    return "TOKENIZER", None, len(text).to_bytes(8, "little") + zlib.compress(text)


def litertlm_of(*sections):
    """Each is a type, the model's name if it has one, and its bytes."""
    body, tables = b"", []
    for type, name, content in sections:
        body += bytes(-len(body) % BLOCK)
        items = [{"key": "model_type", "value": ("Text", {"value": name})}] * bool(name)
        begin = BLOCK + len(body)
        tables.append({"items": items, "begin": begin, "end": begin + len(content), "type": type})
        body += content
    header = flatbuffer.encode({"sections": {"objects": tables}}, litertlm._SCHEMA)
    preamble = struct.pack("<8s4IQ", b"LITERTLM", 1, 7, 0, 0, 32 + len(header))
    return (preamble + header).ljust(BLOCK, b"\0") + body
