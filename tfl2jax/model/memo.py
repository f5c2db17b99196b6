"""Remembers what follows from the shapes of some arguments, for as long as its owner lives."""

import functools
import threading
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import cachetools
import jax

R = TypeVar("R")

MOST_SHAPES = 32
"""How many input shapes a model remembers."""


class Memo:
    """Each value is made once, whichever threads ask for it."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._values: dict[Hashable, cachetools.LRUCache[Hashable, Any]] = {}

    def get(self, kind: Hashable, key: Hashable, make: Callable[[], R]) -> R:
        """The most recent values of each kind are kept."""
        with self._lock:
            if kind not in self._values:
                self._values[kind] = cachetools.LRUCache(MOST_SHAPES)
            values = self._values[kind]
            if key not in values:
                values[key] = make()
            value: R = values[key]
        return value


def abstract(tree: Any) -> Any:
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), tree)


def per_shapes(function: Callable[..., R]) -> Callable[..., R]:
    """Keeps results in the first argument's `memo`, by the others' shapes, types and statics."""

    @functools.wraps(function)
    def remembered(owner: Any, *arguments: Any) -> R:
        leaves, structure = jax.tree.flatten(arguments)
        key = structure, *[(x.shape, x.dtype) for x in leaves]
        value: R = owner.memo.get(function, key, lambda: function(owner, *abstract(arguments)))
        return value

    return remembered
