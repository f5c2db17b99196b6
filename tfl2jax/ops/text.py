"""Lookup tables, n-grams and hashes. They run on the host, where a string is a `bytes` object."""

import importlib.util
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from tfl2jax import limits
from tfl2jax.arrays import Array
from tfl2jax.errors import InputError
from tfl2jax.ir import Node
from tfl2jax.ops.facts import ELEMENTWISE
from tfl2jax.ops.registry import op
from tfl2jax.quant import Encoding

Tables = Mapping[str, Callable[[], Mapping[Any, Any]]]
"""By handle. `passes/tables.py` gives them to the nodes that read one."""

_WORD = re.compile(rb"\S+")
_SIGNATURE_BITS = 32


@op("HASHTABLE", " -> resource", ignores="table_id key_dtype value_dtype")
def table_handle(*, node: Node) -> str:
    return f"table {node.options['table_id']}"


@op("HASHTABLE_IMPORT", "resource, int64|string, int64|string -> ")
def import_table(*_: object) -> tuple[()]:
    """Its constants have been read at load."""
    return ()


def _table(tables: Tables, handle: str) -> Mapping[Any, Any]:
    if handle not in tables:
        raise InputError(f"nothing is ever imported into {handle}")
    return tables[handle]()


@op("HASHTABLE_FIND", "data resource, data string, data int64 -> int64", facts=ELEMENTWISE)
@op("HASHTABLE_FIND", "data resource, data int64, data string -> string", facts=ELEMENTWISE)
def find(handle: str, keys: Array, default: Array, *, tables: Tables, out: Encoding) -> Array:
    table, missing = _table(tables, handle), np.ravel(default).tolist()[0]
    found = [table.get(key, missing) for key in keys.ravel().tolist()]
    return np.array(found, out.dtype).reshape(keys.shape)


@op("HASHTABLE_SIZE", "data resource -> int64")
def table_size(handle: str, *, tables: Tables) -> Array:
    return np.array([len(tables[handle]()) if handle in tables else 0], np.int64)


@op("HASHTABLE_LOOKUP", "data int32, data int32, data string -> string, uint8")
def look_up_strings(wanted: Array, keys: Array, strings: Array) -> tuple[Array, Array]:
    table = dict(zip(keys.tolist(), strings.tolist(), strict=True))
    found = [table.get(key, b"") for key in wanted.tolist()]
    return np.array(found, object), np.isin(wanted, keys).astype(np.uint8)


@op("SKIP_GRAM", "data string -> string")
def skip_grams(
    text: Array, *, ngram_size: int, max_skip_size: int, include_all_ngrams: bool
) -> Array:
    """Of the first string. As in LiteRT, an n-gram comes after the longer ones that it starts."""
    words, grams = _words(np.ravel(text)[0]), list[bytes]()
    limits.check(ngram_size, limits.RANK, "its n-grams have {} words")

    def extended(gram: bytes, size: int, last: int) -> Iterator[bytes]:
        if size < ngram_size:
            for place in range(last + 1, min(last + 2 + max_skip_size, len(words))):
                yield from extended(gram + b" " + words[place], size + 1, place)
        if include_all_ngrams or size == ngram_size:
            yield gram

    for place, word in enumerate(words if 0 < ngram_size <= len(words) else ()):
        for gram in extended(word, 1, place):
            grams.append(gram)
            limits.check(len(grams), limits.STRINGS, "it would make {} strings")
    return np.array(grams, object)


def _words(text: bytes) -> list[bytes]:
    """LiteRT never splits at the first byte, and drops a word that a space leads."""
    if not text[:1].isspace():
        return _WORD.findall(text)
    rest = text[1:]
    return _WORD.findall(rest)[not rest[:1].isspace() :] if re.search(rb"\s", rest) else [text]


def _lacks_hash(*_: object) -> str | None:
    if importlib.util.find_spec("farmhash"):
        return None
    return "a hash that needs the package cityhash; pip install 'tfl2jax[hashing]'"


@op(
    "LSH_PROJECTION",
    "data float32, data any, data float32? -> int32",
    raw=True,
    only={"type": ["SPARSE", "DENSE"]},
    unless=_lacks_hash,
)
def project(seeds: Array, x: Array, weights: Array | None, *, type: str) -> Array:
    """Each seed gives one bit: the sign of a weighted sum of the hashes of the entries."""
    from farmhash import Fingerprint64

    count, width = seeds.shape
    if width > _SIGNATURE_BITS:
        raise InputError(f"a signature has at most {_SIGNATURE_BITS} bits")
    entries = [np.asarray(entry).tobytes() for entry in x]
    keys = (seed.tobytes() + entry for seed in np.ravel(seeds) for entry in entries)
    hashes = np.fromiter(map(Fingerprint64, keys), np.uint64).view(np.int64)
    terms = hashes.reshape(count, width, len(entries)).astype(np.float64)
    terms = terms if weights is None else terms * np.asarray(weights, np.float64).reshape(len(x))
    bits = (terms.cumsum(axis=-1)[..., -1] > 0).astype(np.int64)
    if type == "DENSE":
        return bits.ravel().astype(np.int32)
    signatures = bits @ (1 << np.arange(width)[::-1])
    return (signatures + (np.arange(count) << width % _SIGNATURE_BITS)).astype(np.int32)
