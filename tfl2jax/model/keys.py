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


def _namesakes(keys: Iterable[str], name: object) -> list[str]:
    return [key for key in keys if "#" in key and key.rpartition("#")[0] == name]
