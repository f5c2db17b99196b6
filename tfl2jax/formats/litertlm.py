"""LiteRT-LM's bundles: a header, and then sections that hold models, a tokenizer and settings."""

import struct
import zlib
from collections.abc import Iterator
from typing import Any

from tfl2jax import limits
from tfl2jax.errors import FormatError, UnsupportedError
from tfl2jax.formats import flatbuffer
from tfl2jax.formats.flatbuffer import Bytes, Table
from tfl2jax.formats.patching import Patch
from tfl2jax.formats.schema import load_schema

MAGIC = b"LITERTLM"
WEIGHTS_SUFFIX = ".weights"
"""After a model's name, for the section that holds its external buffers."""

_SCHEMA = load_schema("litertlm.schema", root="Header", identifier=b"")
_PREAMBLE = struct.Struct("<8sI12xQ")
_MAJOR_VERSION = 1
_BLOCK = 2**14
_SIZE_BYTES = 8
_FILE_NAMES = {
    "SENTENCEPIECE": "tokenizer.model",
    "TOKENIZER": "tokenizer.json",
    "LLM_METADATA": "llm_metadata.pb",
    "EMBEDDING_METADATA": "embedding_metadata.pb",
    "EXECUTOR_METADATA": "executor_metadata.pb",
    "TTS_METADATA": "tts_metadata.pb",
    "ASR_METADATA": "asr_metadata.pb",
}


def members(data: Bytes) -> dict[str, Bytes]:
    found: dict[str, Bytes] = {}
    for name, section in _sections(flatbuffer.decode(_header(data), _SCHEMA)):
        content = flatbuffer.span(data, section["begin"], section["end"] - section["begin"])
        found[name] = _inflated(content) if section["type"] == "TOKENIZER" else content
    return found


def with_member(data: Bytes, name: str, content: Bytes) -> bytes:
    """The sections behind it move by whole blocks."""
    header = Patch(_header(data), _SCHEMA)
    sections: dict[str, Any] = dict(_sections(header.root))
    begin, end = sections[name]["begin"], sections[name]["end"]
    later = [section for section in sections.values() if section["begin"] >= end]
    rest = min((section["begin"] for section in later), default=len(data))
    padding = bytes(-len(content) % _BLOCK if later else 0)
    shift = begin + len(content) + len(padding) - rest
    header.write_scalar(sections[name], "end", begin + len(content))
    for section in later:
        for edge in ("begin", "end"):
            header.write_scalar(section, edge, section[edge] + shift)
    whole, after_header = memoryview(data), _PREAMBLE.size + len(header.body)
    front = whole[: _PREAMBLE.size], header.body, whole[after_header:begin]
    return b"".join([*front, content, padding, whole[rest:]])


def _header(data: Bytes) -> memoryview:
    _, version, end = _PREAMBLE.unpack(flatbuffer.span(data, 0, _PREAMBLE.size))
    if version != _MAJOR_VERSION:
        raise UnsupportedError(f"it is a LiteRT-LM bundle of version {version}. Update tfl2jax.")
    return flatbuffer.span(data, _PREAMBLE.size, end - _PREAMBLE.size)


def _sections(header: Table) -> Iterator[tuple[str, Table]]:
    taken = set()
    for place, section in enumerate((header["sections"] or {}).get("objects") or ()):
        values = {item["key"]: item["value"] for item in section["items"] or () if item["value"]}
        texts = {key: fields.get("value") for key, (_, fields) in values.items()}
        given = texts.get("model_type") or texts.get("name") or f"section_{place}"
        name = _FILE_NAMES.get(section["type"], given)
        name += WEIGHTS_SUFFIX * (section["type"] == "WEIGHTS")
        name += f"#{place}" * (name in taken)
        taken.add(name)
        yield name, section


def _inflated(content: Bytes) -> bytes:
    size = int.from_bytes(content[:_SIZE_BYTES], "little")
    limits.check(size, limits.UNSTORED_BYTES, "its tokenizer unpacks to {} bytes")
    try:
        return zlib.decompressobj().decompress(content[_SIZE_BYTES:], size or 1)
    except zlib.error as error:
        raise FormatError(f"its tokenizer is corrupt: {error}. Download it again.") from None
