"""Puts a model's weights back into its file's form, and changes its quantization."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tfl2jax import formats
from tfl2jax.arrays import Array, is_traced
from tfl2jax.errors import InputError
from tfl2jax.ir import Graph, Module, Quantization, Tensor, TensorId
from tfl2jax.model import blueprint as blueprints
from tfl2jax.model import weights
from tfl2jax.model.blueprint import Blueprint
from tfl2jax.model.keys import look_up
from tfl2jax.passes import real, requantize, validate
from tfl2jax.passes.refitting import Range
from tfl2jax.quant import Encoding
from tfl2jax.quant.fixed_point import round_away


def _with_tensors(module: Module, change: Callable[[TensorId, Tensor], Tensor]) -> Module:
    def changed(graph: Graph) -> Graph:
        tensors = (
            change(TensorId(graph.index, i), tensor) for i, tensor in enumerate(graph.tensors)
        )
        return replace(graph, tensors=tuple(tensors))

    return module.mapped(changed)


def _real_encodings(blueprint: Blueprint) -> dict[TensorId, Encoding]:
    graphs = blueprint.stored.graphs if blueprint.is_real else ()
    return {TensorId(g.index, i): e for g in graphs for i, e in real.real_encodings(g).items()}


def stored_module(
    blueprint: Blueprint, leaves: Sequence[Array], ranges: Mapping[TensorId, Range] | None = None
) -> Module:
    """The whole file with these weights. Real ones are quantized, and may bring new `ranges`."""
    values, module = _known_values(blueprint, leaves), blueprint.unedited
    if not blueprint.is_real:
        return _with_tensors(module, lambda at, t: replace(t, data=values.get(at, t.data)))
    called = {index for g in module.graphs for node in g.nodes for index in node.subgraphs}

    def quantized(graph: Graph) -> Graph:
        return requantize.with_real_weights(
            graph,
            {at.tensor: value for at, value in values.items() if at.graph == graph.index},
            lambda index: blueprint.keys[TensorId(graph.index, index)],
            observed={at.tensor: x for at, x in (ranges or {}).items() if at.graph == graph.index},
            is_circle=module.dialect == "circle",
            is_called=graph.index in called,
            saturates=blueprint.arithmetic == "fake_quant",
        )

    return module.mapped(quantized)


def _known_values(blueprint: Blueprint, leaves: Sequence[Array]) -> dict[TensorId, Any]:
    if is_traced(*leaves):
        raise InputError("This needs the weights' values, so it cannot run under jit or grad.")
    return blueprint.by_tensor(list(map(np.asarray, leaves)))


def in_float(blueprint: Blueprint, leaves: Sequence[Array]) -> tuple[Blueprint, list[Array]]:
    """The same weights in the arithmetic that rounds nothing."""
    module = blueprint.unedited if blueprint.is_real else stored_module(blueprint, leaves)
    twin, own = blueprints.split(
        blueprint.name, module, "float", blueprint.custom_ops, blueprint.file
    )
    return weights.assigned(
        twin, own, _known_values(blueprint, leaves) if blueprint.is_real else {}
    )


def saved(
    blueprint: Blueprint, leaves: Sequence[Array], ranges: Mapping[TensorId, Range] | None = None
) -> bytes:
    assert blueprint.file, "only a model that was loaded can reach a caller"
    return formats.rewrite(blueprint.file, stored_module(blueprint, leaves, ranges))


def requantized(
    blueprint: Blueprint, leaves: Sequence[Array], changes: Mapping[str, Any]
) -> tuple[Blueprint, list[Array]]:
    """The named tensors get other scales and zero points. No stored integer changes."""
    assert blueprint.file, "only a model that was loaded can reach a caller"
    values = _known_values(blueprint, leaves)
    ids = [look_up(blueprint.ids, key, "tensor") for key in changes]
    new = {
        at: _quantization(blueprint.keys[at], blueprint.stored[at], x)
        for at, x in zip(ids, changes.values(), strict=True)
    }
    module = _with_tensors(
        blueprint.unedited,
        lambda at, tensor: replace(tensor, quantization=new[at]) if at in new else tensor,
    )
    file = formats.read_file(
        formats.rewrite(blueprint.file, module), None, blueprint.file.member or None
    )
    edited, in_file = blueprints.split(
        blueprint.name, file.module, blueprint.arithmetic, blueprint.custom_ops, file
    )
    before, after = _real_encodings(blueprint), _real_encodings(edited)
    for at in values.keys() & before.keys() & after.keys():
        if at in new or not before[at].same_as(after[at]):
            values[at] = _reinterpreted(values[at], before[at], after[at])
    return weights.assigned(
        edited, in_file, {at: values[at] for at in values if at in edited.layout}
    )


def _reinterpreted(values: Array, old: Encoding, new: Encoding) -> Array:
    """What the nearest codes of these real values stand for in another encoding."""
    scale = old.along(old.scale, values, np.float64)
    steps = round_away(values / np.where(scale == 0, np.inf, scale))
    shift = old.along(old.zero_point, values, np.int64) - new.along(
        new.zero_point, values, np.int64
    )
    return (steps + shift).astype(np.float32) * new.along(new.scale, values, np.float32)


def _quantization(key: str, tensor: Tensor, given: Any) -> Quantization:
    if "int" not in tensor.type or tensor.block_quantization:
        raise InputError(
            f"The tensor {key!r} holds {tensor.type} values, not codes with one scale."
        )
    axis = getattr(given if isinstance(given, Quantization) else tensor.quantization, "axis", None)
    try:
        scale, zero_point = map(np.asarray, given)
        if (
            scale.dtype.kind not in "fiu"
            or scale.ndim > 1
            or (zero_point != zero_point.round()).any()
        ):
            raise ValueError
        with np.errstate(all="ignore"):
            quantization = Quantization(scale, zero_point, axis)
    except (TypeError, ValueError):
        raise InputError(
            f"{key!r} needs a scale and a whole zero point, not {given!r:.60}."
        ) from None
    plain = Tensor(tensor.name, tensor.type, tensor.shape, quantization=quantization)
    if fault := validate.quantization_fault(plain):
        raise InputError(f"The tensor {key!r} would have {fault}: {quantization}.")
    return quantization
