"""Checks and safeguards the arrays that a caller gives as a model's weights."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np

from tfl2jax.arrays import Array, aligned_copy, is_traced
from tfl2jax.errors import InputError
from tfl2jax.ir import TensorId, frozen
from tfl2jax.model.blueprint import Blueprint

_WORTH_ALIGNING = 2**15
"""XLA would copy the copy, which for fewer bytes is quicker than aligning it."""


def snapshot(leaf: Any) -> Any:
    """A copy of an array that its owner could still write to, which would leave caches stale."""
    if not isinstance(leaf, np.ndarray):
        return leaf
    owner = leaf
    while isinstance(owner.base, np.ndarray):
        owner = owner.base
    memory = owner.base.obj if isinstance(owner.base, memoryview) else owner.base
    is_safe = not owner.flags.writeable and isinstance(memory, bytes | None)
    if is_safe:
        return leaf
    is_large = leaf.nbytes >= _WORTH_ALIGNING
    return aligned_copy(leaf) if is_large and not leaf.dtype.hasobject else frozen(leaf)


def checked(blueprint: Blueprint, leaves: Sequence[Any]) -> list[Array]:
    """The leaves in their params' own types: NumPy arrays, unless they are traced."""
    return [_checked(blueprint, *pair) for pair in zip(blueprint.params, leaves, strict=True)]


def assigned(
    blueprint: Blueprint, leaves: Sequence[Any], given: Mapping[TensorId, Any]
) -> tuple[Blueprint, list[Array]]:
    """The leaves with some new values. A copy that gets a value of its own gets a leaf too."""
    values = dict(zip(blueprint.params, leaves, strict=True))
    first_given: dict[TensorId, Any] = {}
    for at in sorted(given):
        value, owner = _checked(blueprint, at, given[at]), blueprint.copies.get(at, at)
        if owner not in first_given:
            first_given[owner] = given[at]
            values[owner] = value if at == owner else value.reshape(blueprint.layout[owner][0])
        elif given[at] is not first_given[owner] and not _are_equal(value, values[owner]):
            values[at] = value
    if len(values) > len(leaves):
        copies = {at: owner for at, owner in blueprint.copies.items() if at not in values}
        blueprint = replace(blueprint, copies=copies)
    return blueprint, checked(blueprint, [values[at] for at in blueprint.params])


def _are_equal(one: Array, other: Array) -> bool:
    return not is_traced(one, other) and one.tobytes() == other.tobytes()


def _checked(blueprint: Blueprint, at: TensorId, leaf: Any) -> Array:
    shape, dtype = blueprint.layout[at]
    leaf = leaf if is_traced(leaf) else np.asarray(leaf)
    if leaf.shape == shape and (
        leaf.dtype == dtype
        or (is_traced(leaf) and leaf.dtype.kind == dtype.kind and dtype.itemsize == 8)
    ):
        return leaf
    are_floats = all(jnp.issubdtype(kind, np.floating) for kind in (dtype, leaf.dtype))
    are_integers = leaf.dtype.kind in "iu" and not jnp.issubdtype(dtype, np.inexact)
    fits = (
        are_integers
        and not is_traced(leaf)
        and (leaf.astype(dtype).astype(leaf.dtype) == leaf).all()
    )
    if leaf.shape == shape and (are_floats or fits):
        return leaf.astype(dtype)
    hint = " To train a quantized model, load it with arithmetic='float'." * (dtype.kind in "iu")
    raise InputError(
        f"The param {blueprint.keys[at]!r} is {dtype.name}{list(shape)}, but got "
        f"{leaf.dtype.name}{list(leaf.shape)} values, which it cannot hold.{hint}"
    )
