"""The stable form in which models are pickled: the file, the load arguments and the weights.

A pickle names the three `restore_` functions, so they keep their module, names and parameters.
There are three so that models in one pickle, such as an optimizer's state, share one copy of the
file. What the first two return is only ever passed on to the next.
"""

import copyreg
import sys
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from tfl2jax import backends, formats
from tfl2jax.api.model import Model, plan_of
from tfl2jax.errors import FormatError
from tfl2jax.ir import TensorId
from tfl2jax.model import blueprint as blueprints
from tfl2jax.model.blueprint import Blueprint
from tfl2jax.model.plan import Plan, Settings
from tfl2jax.options import Options
from tfl2jax.passes.carry import Carried

VERSION = 1


def _reduce_file(blueprint: Blueprint) -> tuple[Any, ...]:
    assert blueprint.file, "only a model that was loaded can reach a caller"
    keys = blueprint.keys
    return restore_file, (
        VERSION,
        {
            "name": blueprint.name,
            "data": blueprint.file.whole,
            "member": blueprint.file.member or None,
            "external_buffers": {} if blueprint.file.bundle else dict(blueprint.file.external),
            "arithmetic": blueprint.arithmetic,
            "custom_ops": dict(blueprint.custom_ops),
            "copies": {keys[copy]: keys[owner] for copy, owner in blueprint.copies.items()},
        },
    )


def restore_file(version: int, record: dict[str, Any]) -> Any:
    if version > VERSION:
        raise FormatError(
            f"This pickle has format {version}, and this tfl2jax reads up to {VERSION}. Update it."
        )
    file = formats.read_file(record["data"], record["external_buffers"], record.get("member"))
    blueprint, _ = blueprints.split(
        record["name"], file.module, record["arithmetic"], record["custom_ops"], file
    )
    ids = blueprint.ids
    return replace(blueprint, copies={ids[k]: ids[owner] for k, owner in record["copies"].items()})


def _reduce_entry_point(plan: Plan) -> tuple[Any, ...]:
    settings, backend = plan.settings, plan.settings.backend
    pinned = [f"{backend.id}:{backend.ordinal}"] * backend.is_pinned
    return restore_entry_point, (
        plan.blueprint,
        {
            "signature": settings.signature,
            "inputs": settings.inputs,
            "outputs": settings.outputs,
            "float_io": settings.float_io,
            "strict_shapes": settings.strict_shapes,
            "carry": [
                (name, list(map(tuple, inputs)), list(map(tuple, outputs)))
                for name, inputs, outputs in settings.carry
            ],
            "backends": [*pinned, backend.id],
            "options": settings.options.as_dict(),
        },
    )


def restore_entry_point(file: Any, arguments: dict[str, Any]) -> Any:
    """A machine that lacks the model's device still opens it."""
    options = Options(arguments["options"])
    settings = Settings(
        backend=backends.choose([*arguments["backends"], "CpuAcc"], options),
        options=options,
        signature=arguments["signature"],
        inputs=arguments.get("inputs"),
        outputs=arguments["outputs"],
        float_io=arguments["float_io"],
        strict_shapes=arguments["strict_shapes"],
        carry=tuple(
            Carried(name, *(tuple(TensorId(*at) for at in side) for side in sides))
            for name, *sides in arguments.get("carry", ())
        ),
    )
    return Plan(file, settings)


def _reduce_model(model: Model) -> tuple[Any, ...]:
    """A leaf may be anything, after `jax.tree.map`. Those that the file has are left out."""
    plan, weights = plan_of(model), {}
    in_file = plan.blueprint.weights_in_file()
    for (key, leaf), own in zip(model.params.items(), in_file, strict=True):
        leaf = np.asarray(leaf) if isinstance(leaf, jax.Array) else leaf
        if not _is_identical(leaf, own):
            weights[key] = leaf
    return restore_model, (plan, weights)


def _is_identical(leaf: Any, own: np.ndarray[Any, Any]) -> bool:
    is_alike = type(leaf) is np.ndarray and (leaf.dtype, leaf.shape) == (own.dtype, own.shape)
    return leaf is own or (is_alike and leaf.tobytes() == own.tobytes())


def restore_model(entry_point: Any, weights: dict[str, Any]) -> Model:
    blueprint = entry_point.blueprint
    in_file = zip(blueprint.params, blueprint.weights_in_file(), strict=True)
    leaves = [weights.get(blueprint.keys[at], own) for at, own in in_file]
    return Model.tree_unflatten(entry_point, leaves)


copyreg.pickle(Blueprint, _reduce_file)
copyreg.pickle(Plan, _reduce_entry_point)
copyreg.pickle(Model, _reduce_model)

# Where a pickle of release 0.1.0 looks for the class.
sys.modules["tfl2jax.model.model"] = sys.modules[Model.__module__]
