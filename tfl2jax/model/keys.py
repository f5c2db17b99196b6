"""A tensor's key is its name, or `name#subgraph:index` where the name is empty or repeated."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import TypeVar

from tfl2jax.errors import UnknownNameError, listing, suggestion
from tfl2jax.ir import Module, TensorId

T = TypeVar("T")


def tensor_keys(module: Module) -> dict[TensorId, str]:
    long_keys = {at: f"{tensor.name}#{at.graph}:{at.tensor}" for at, tensor in module.tensors()}
    # A file may even name one tensor like another's long key.
    uses = Counter(["", *long_keys.values(), *(tensor.name for _, tensor in module.tensors())])
    return {
        at: tensor.name if uses[tensor.name] == 1 else long_keys[at]
        for at, tensor in module.tensors()
    }


def look_up(entries: Mapping[str, T], key: object, what: str) -> T:
    if isinstance(key, str) and key in entries:
        return entries[key]
    namesakes = _namesakes(entries, key)
    if len(namesakes) > 1:
        raise UnknownNameError(f"The name {key!r} is ambiguous. Use a key: {listing(namesakes)}.")
    if namesakes:
        return entries[namesakes[0]]
    raise UnknownNameError(f"The model has no {what} {key!r}. {suggestion(key, entries)}")


def look_up_part(entries: Mapping[str, T], key: object, what: str) -> T:
    """Also by a part of a key, in any letter case, that leads to only one entry."""
    if isinstance(key, str) and key.strip() and key not in entries and not _namesakes(entries, key):
        part = key.strip()
        found = [name for name in entries if name == part] or [
            name for name in entries if part in name
        ]
        found = found or [name for name in entries if part.casefold() in name.casefold()]
        if len({entries[name] for name in found}) > 1:
            raise UnknownNameError(f"{key!r} is part of several keys: {listing(found)}.")
        key = found[0] if found else key
    return look_up(entries, key, what)


def _namesakes(keys: Iterable[str], name: object) -> list[str]:
    return [key for key in keys if "#" in key and key.rpartition("#")[0] == name]
