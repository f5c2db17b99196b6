"""Puts a model's weights back into its file's form, and changes its quantization."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tfl2jax.arrays import Array, is_traced
from tfl2jax.errors import InputError
from tfl2jax.ir import Graph, Module, Quantization, Tensor, TensorId, code_range, frozen
from tfl2jax.model import blueprint as blueprints
from tfl2jax.model.blueprint import Blueprint
from tfl2jax.model.keys import look_up
from tfl2jax.passes import real, validate
from tfl2jax.quant import Encoding, sparse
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


def stored_module(blueprint: Blueprint, leaves: Sequence[Array]) -> Module:
    """The whole file with these weights. Real ones are quantized with the file's scales."""
    if is_traced(*leaves):
        raise InputError("This needs the weights' values, so it cannot run under jit or grad.")
    values, encodings = dict(zip(blueprint.params, leaves, strict=True)), _real_encodings(blueprint)

    def filled(at: TensorId, tensor: Tensor) -> Tensor:
        if at not in values:
            return tensor
        data: Array = np.asarray(values[at])
        if at in encodings:
            scale, zero_point = (
                encodings[at].along(v, data, np.float64)
                for v in (encodings[at].scale, encodings[at].zero_point)
            )
            data = _quantized(blueprint.keys[at], tensor, data, scale, zero_point)
        elif blueprint.is_real and (blocks := tensor.block_quantization):
            scale, zero_point = (
                _spread(blueprint, values, at, index, data.shape)
                for index in (blocks.scales, blocks.zero_points)
            )
            data = _quantized(blueprint.keys[at], tensor, data, scale, zero_point)
        if tensor.sparsity and data.shape == tensor.shape and at in encodings:
            data = data.ravel()[sparse.positions(tensor)]
        return replace(tensor, data=frozen(data), is_param=False)

    return _with_tensors(blueprint.stored, filled)


def _spread(
    blueprint: Blueprint,
    values: Mapping[TensorId, Array],
    at: TensorId,
    index: int | None,
    shape: Sequence[int],
) -> Any:
    """A tensor with one entry a block, repeated for each value in the block."""
    if index is None:
        return 0
    own = TensorId(at.graph, index)
    entries = np.asarray(values.get(own, blueprint.stored[own].data), np.float64)
    return entries.repeat(np.prod(shape) // entries.size).reshape(shape)


def _quantized(key: str, tensor: Tensor, values: Array, scale: Any, zero_point: Any) -> Array:
    if not np.isfinite(np.asarray(values)).all():
        raise InputError(f"The param {key!r} holds NaN or infinity, which no integer stands for.")
    lowest, highest = code_range(tensor.dtype)
    codes = round_away(values / np.where(scale == 0, 1, scale)) + zero_point
    return codes.clip(lowest, min(highest, 2**62)).astype(np.int64).astype(tensor.dtype)


def requantized(
    blueprint: Blueprint, leaves: Sequence[Array], changes: Mapping[str, Any]
) -> tuple[Blueprint, list[Array]]:
    """The named tensors get other scales and zero points. No stored integer changes."""
    ids = [look_up(blueprint.ids, key, "tensor") for key in changes]
    new = {
        at: _quantization(blueprint.keys[at], blueprint.stored[at], x)
        for at, x in zip(ids, changes.values(), strict=True)
    }
    module = _with_tensors(
        stored_module(blueprint, leaves),
        lambda at, tensor: replace(tensor, quantization=new[at]) if at in new else tensor,
    )
    edited, weights = blueprints.split(
        blueprint.name, module, blueprint.arithmetic, blueprint.custom_ops
    )
    # A real weight whose meaning is unchanged keeps the part that lies between two codes.
    before, after = _real_encodings(blueprint), _real_encodings(edited)
    kept = {
        at: leaf
        for at, leaf in zip(blueprint.params, leaves, strict=True)
        if at not in new and (at not in after or (at in before and before[at].same_as(after[at])))
    }
    return edited, [kept.get(at, x) for at, x in zip(edited.params, weights, strict=True)]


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
