"""A binary heap that makes the same moves as the one in GNU's C++ library.

LiteRT ranks with that heap, so its moves decide the order of equal scores.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tfl2jax.arrays import Array, varying_like


class Heap(NamedTuple):
    """The largest key is in place 0, and the children of place `i` are `2i + 1` and `2i + 2`."""

    keys: Array
    items: Array
    size: Array

    @property
    def levels(self) -> int:
        capacity = self.keys.shape[0]
        return capacity.bit_length() if isinstance(capacity, int) else 30

    def push(self, key: Array, item: Array, *, only_if: Array) -> "Heap":
        grown = self._replace(size=self.size + only_if.astype(np.int32))
        return grown._insert(jnp.where(only_if, self.size, -1), 0, key, item)

    def pop(self) -> "Heap":
        last = self.size - 1
        return self._replace(size=last).replace(0, self.keys[last], self.items[last])

    def replace(self, top: Array | int, key: Array, item: Array) -> "Heap":
        """The hole sinks to a leaf, to the right between equals. The new entry rises from there."""

        def sink(_: Array, hole: Array) -> Array:
            left, right = 2 * hole + 1, 2 * hole + 2
            goes_right = (right < self.size) & ~(self.keys[right] < self.keys[left])
            return jnp.where(left < self.size, jnp.where(goes_right, right, left), hole)

        start = varying_like(jnp.asarray(top, np.int32), self)
        leaf = lax.fori_loop(0, self.levels, sink, start)
        path = self._path_from(leaf)
        below = jnp.roll(path, 1)
        raised = self._write(
            (path >= top) & (path < leaf), path, self.keys[below], self.items[below]
        )
        return raised._insert(leaf, top, key, item)

    def _insert(self, hole: Array, top: Array | int, key: Array, item: Array) -> "Heap":
        """Ancestors with a smaller key move down a level, and the entry takes the last gap."""
        path = self._path_from(hole)
        parents = jnp.append(path[1:], np.int32(-1))
        sinks = (parents >= top) & (self.keys[parents] < key)
        is_reached = np.arange(self.levels, dtype=np.int32) <= sinks.sum(dtype=np.int32)
        keys = jnp.where(sinks, self.keys[parents], key)
        items = jnp.where(sinks, self.items[parents], item)
        return self._write(is_reached & (path >= 0), path, keys, items)

    def _path_from(self, place: Array) -> Array:
        """A place and its ancestors, followed by -1s."""
        return ((place + 1) >> np.arange(self.levels, dtype=np.int32)) - 1

    def _write(self, where: Array, places: Array, keys: Array, items: Array) -> "Heap":
        places = jnp.where(where, places, self.keys.shape[0])
        return self._replace(
            keys=self.keys.at[places].set(keys, mode="drop"),
            items=self.items.at[places].set(items, mode="drop"),
        )


def partial_sort(values: Array, count: int) -> Array:
    """The indices of a vector's `count` largest values, in the order of `std::partial_sort`."""
    keys, items = -values, jnp.arange(values.size, dtype=np.int32)

    def settle(heap: Heap, place: Array) -> tuple[Heap, None]:
        return heap.replace(place, heap.keys[place], heap.items[place]), None

    def offer(heap: Heap, item: Array) -> tuple[Heap, None]:
        is_better, with_item = keys[item] < heap.keys[0], heap.replace(0, keys[item], item)
        return jax.tree.map(lambda new, old: jnp.where(is_better, new, old), with_item, heap), None

    heap = varying_like(Heap(keys[:count], items[:count], jnp.int32(count)), values)
    heap, _ = lax.scan(settle, heap, items[: count // 2], reverse=True)
    heap, _ = lax.scan(offer, heap, items[count:])
    _, order = lax.scan(lambda h, _: (h.pop(), h.items[0]), heap, length=count, reverse=True)
    return order
