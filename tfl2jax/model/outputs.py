"""The result of a model that has several outputs."""

import json
from collections.abc import Iterable
from typing import Any, Self

import jax
import jax.export

from tfl2jax.model.keys import look_up

Names = tuple[tuple[str, int], ...]


class Outputs(tuple[Any, ...]):
    """A tuple, in the subgraph's order, that also answers to signature names and tensor keys."""

    _names: Names

    def __new__(cls, names: Names, values: Iterable[Any]) -> Self:
        outputs = super().__new__(cls, values)
        outputs._names = names
        return outputs

    def __getitem__(self, item: Any) -> Any:
        if isinstance(item, str):
            item = look_up(dict(self._names), item, "output")
        return super().__getitem__(item)

    def keys(self) -> list[str]:
        """Each output's signature name, or else its key, so that `dict(outputs)` works."""
        names = {place: name for name, place in self._names}
        return [names[place] for place in sorted(names)]

    def __reduce__(self) -> tuple[Any, ...]:
        return Outputs, (self._names, tuple(self))


jax.tree_util.register_pytree_node(Outputs, lambda self: (tuple(self), self._names), Outputs)
jax.export.register_pytree_node_serialization(
    Outputs,
    serialized_name="tfl2jax.Outputs",
    serialize_auxdata=lambda names: json.dumps(names).encode(),
    deserialize_auxdata=lambda text: tuple(map(tuple, json.loads(text))),
)
