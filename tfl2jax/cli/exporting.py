"""A model as a `jax.export` program, which loads without tfl2jax."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.export

from tfl2jax.api.model import Model, plan_of
from tfl2jax.arrays import Array
from tfl2jax.calling import batching


def exported(model: Model, platforms: Sequence[str]) -> jax.export.Exported:
    """It reads axis 0 as `predict` does, or for a streaming model as the steps of a new stream."""
    plan, scope = plan_of(model), jax.export.SymbolicScope()
    places = [place for place, is_optional in enumerate(plan.is_optional) if not is_optional]

    def like(place: int) -> jax.ShapeDtypeStruct:
        spec = model.inputs[place]
        sizes = [f"size_{axis}" if n is None else str(n) for axis, n in enumerate(spec.shape)]
        each = sizes[batching.leads_with_batch(spec.shape) :]
        return jax.ShapeDtypeStruct(
            jax.export.symbolic_shape(", ".join(["batch", *each]), scope=scope), spec.dtype
        )

    def run(*arrays: Array) -> Any:
        if plan.is_streaming:
            results = jax.tree.leaves(model.scan(model.init_state(), *arrays)[0])
        elif arrays:
            shapes = [
                batching.sample_shape(plan, p, x.shape) for p, x in zip(places, arrays, strict=True)
            ]
            calls = [x.reshape(x.shape[0], *shape) for x, shape in zip(arrays, shapes, strict=True)]
            one: list[Any] = [None] * len(model.inputs)
            for place, shape in zip(places, shapes, strict=True):
                one[place] = jax.ShapeDtypeStruct(shape, bool)
            results = batching.drop_batch_axes(plan, one, jax.tree.leaves(jax.vmap(model)(*calls)))
        else:
            results = jax.tree.leaves(model())
        return results[0] if len(results) == 1 else tuple(results)

    return jax.export.export(jax.jit(run), platforms=platforms)(*map(like, places))
