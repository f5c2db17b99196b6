"""Ops that cut tensors apart and join them."""

import itertools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import lax

from tfl2jax.arrays import Array, Namespace, is_traced
from tfl2jax.errors import InputError
from tfl2jax.ir import Graph, Node, Tensor
from tfl2jax.limits import ceil_div
from tfl2jax.ops.facts import PER_SAMPLE, Batching, Facts
from tfl2jax.ops.registry import Require, moves, op
from tfl2jax.quant import Encoding, Output, Quantized, tables
from tfl2jax.quant.fixed_point import round_away


def _joins_other_scales(inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> str | None:
    out = Encoding.of(outputs[0])
    if outputs[0].type != "int8" or all(Encoding.of(x).same_as(out) for x in inputs):
        return None
    return "int8 operands whose scales or zero points differ from the output's"


@op("CONCATENATION", "T... -> T", T="quint8", facts=PER_SAMPLE)
def concatenate_rescaled(*parts: Quantized, axis: int, to: Output, xp: Namespace) -> Array:
    out = to.encoding

    def rescale(x: Quantized) -> Array:
        ratio = np.float32(x.scale) * (1 / np.float32(out.scale))
        steps = round_away(x.codes.astype(np.float32) * ratio + np.float32(-x.zero_point) * ratio)
        return out.codes(steps.astype(np.int32))

    codes = [x.codes if x.encoding.same_as(out) else tables.tabulate(x, rescale) for x in parts]
    return concatenate(*codes, axis=axis, to=to, xp=xp)


@moves("CONCATENATION", "T... -> T", unless=_joins_other_scales, facts=PER_SAMPLE)
def concatenate(*parts: Array, axis: int, to: Output, xp: Namespace) -> Array:
    return to.clamp(xp.concatenate([x if x.ndim else x[None] for x in parts], axis))


@moves("PACK", "T... -> T", ignores="values_count", facts=PER_SAMPLE)
def stack(*parts: Array, axis: int, xp: Namespace) -> Array:
    return xp.stack(parts, axis)


@moves("UNPACK", "T -> T...", ignores="num", facts=PER_SAMPLE)
def unstack(x: Array, *, axis: int, xp: Namespace) -> list[Array]:
    return list(xp.unstack(x, axis=axis))


@moves("SPLIT", "static int32, T -> T...", ignores="num_splits", facts=PER_SAMPLE)
def split(axis: Array, x: Array, *, outs: list[Encoding], xp: Namespace) -> list[Array]:
    return list(xp.split(x, len(outs), axis.item()))


@moves("SPLIT_V", "T, static index, static int32 -> T...", ignores="num_splits", facts=PER_SAMPLE)
def split_unevenly(x: Array, sizes: Array, axis: Array, *, xp: Namespace) -> list[Array]:
    total, listed = x.shape[axis.item()], sizes.tolist()
    ends = list(itertools.accumulate(total - sum(listed) - 1 if n == -1 else n for n in listed))
    if ends[-1] != total:
        raise InputError(f"the sizes {listed} do not add up to {total}")
    return list(xp.split(x, ends[:-1], axis.item()))


def _starts_alike(batch: Batching) -> bool:
    return batch.node.inputs[1] not in batch.sized | batch.batched


def _has_fixed_size(graph: Graph, node: Node) -> bool:
    size = graph.tensors_of(node)[0][2]
    return size is not None and size.data is not None and bool((size.data >= 0).all())


@moves(
    "SLICE",
    "T, index, static index -> T",
    strings=True,
    when=_has_fixed_size,
    facts=Facts(_starts_alike),
)
@moves("SLICE", "T, static index, static index -> T", strings=True, facts=Facts(_starts_alike))
def slice_(x: Array, begin: Array, size: Array, *, require: Require) -> Array:
    if is_traced(begin):
        require(
            (begin >= 0) & (begin <= (np.array(x.shape) - size).astype(begin.dtype)),
            "an index out of range",
        )
        return lax.dynamic_slice(x, list(begin.astype(np.int32)), size.tolist())
    starts = begin.tolist()
    stops = [
        n if k == -1 else at + k for at, k, n in zip(starts, size.tolist(), x.shape, strict=True)
    ]
    for bounds in zip(starts, stops, x.shape, strict=True):
        if all(isinstance(n, int) for n in bounds):
            require(0 <= bounds[0] <= bounds[1] <= bounds[2], "an index out of range")
    return (
        x[tuple(map(slice, starts, stops))]
        if isinstance(x, np.ndarray)
        else lax.slice(x, starts, stops)
    )


def _takes_every_sample(batch: Batching) -> bool:
    strides, masks = batch.graph.tensors_of(batch.node)[0][3], batch.node.options
    is_whole = masks["begin_mask"] & masks["end_mask"] & ~masks["ellipsis_mask"] & 1
    is_forward = strides and strides.data is not None and strides.data[:1].tolist() == [1]
    return bool(is_whole and is_forward) and _starts_alike(batch)


def _only_picks(graph: Graph, node: Node) -> bool:
    """Whether every axis is either taken whole or picked at one index, as in `x[:, i]`."""
    begin, masks = graph.tensors_of(node)[0][1], node.options
    whole = (
        masks["begin_mask"] & masks["end_mask"] | masks["ellipsis_mask"] | masks["new_axis_mask"]
    )
    every_axis = (1 << begin.shape[0]) - 1 if begin and begin.shape else -1
    return bool((whole | masks["shrink_axis_mask"]) & every_axis == every_axis)


@moves(
    "STRIDED_SLICE",
    "T, index, index, static index -> T",
    strings=True,
    when=_only_picks,
    facts=Facts(_takes_every_sample),
)
@moves(
    "STRIDED_SLICE",
    "T, static index, static index, static index -> T",
    strings=True,
    facts=Facts(_takes_every_sample),
)
def strided_slice(
    x: Array,
    begin: Array,
    end: Array,
    strides: Array,
    *,
    begin_mask: int,
    end_mask: int,
    ellipsis_mask: int,
    new_axis_mask: int,
    shrink_axis_mask: int,
    offset: bool,
    xp: Namespace,
    require: Require,
) -> Array:
    """With `offset`, `end` counts from wherever the slice starts."""
    starts, stops = (list[Any](v if is_traced(v) else v.tolist()) for v in (begin, end))
    sizes = _sizes_by_entry(x.shape, strides.size, ellipsis_mask, new_axis_mask)
    index: list[Any] = []
    lengths: list[Any] = []
    for i, stride in enumerate(strides.tolist()):
        if (ellipsis_mask | new_axis_mask) >> i & 1:
            index.append(... if ellipsis_mask >> i & 1 else None)
            lengths.append(... if ellipsis_mask >> i & 1 else slice(None))
        elif shrink_axis_mask >> i & 1:
            index.append(0 if begin_mask >> i & 1 else _picked(starts[i], sizes[i], require))
        else:
            start = None if begin_mask >> i & 1 else starts[i]
            stop = None if end_mask >> i & 1 else stops[i]
            if offset and stop is not None:
                index.append(slice(start, None, stride))
                lengths.append(slice(jax.core.max_dim(ceil_div(stop, stride), 0)))
            else:
                index.append(slice(start, stop, stride))
                lengths.append(slice(None))
    sliced = xp.asarray(x)[tuple(index)]
    return sliced[tuple(lengths)] if offset and lengths else sliced


def _sizes_by_entry(
    shape: Sequence[int], entries: int, ellipsis_mask: int, new_axis_mask: int
) -> dict[int, int]:
    """The size of the axis that each entry cuts. Those after an ellipsis count from the end."""
    cutting = [i for i in range(entries) if not (ellipsis_mask | new_axis_mask) >> i & 1]
    return {
        i: shape[place - len(cutting) if ellipsis_mask % (1 << i) else place]
        for place, i in enumerate(cutting)
    }


def _picked(index: Any, size: int, require: Require) -> Any:
    """LiteRT moves an index before the start onto it, and leaves one past the end unwritten."""
    if is_traced(index):
        require(index < size, "an index out of range")
    elif isinstance(index, int) and isinstance(size, int):
        require(index < size, "an index out of range")
        return max(index, -size)
    return index


@moves("DYNAMIC_UPDATE_SLICE", "T, T, index -> T", symbolic=False)
def update_slice(x: Array, update: Array, starts: Array) -> Array:
    """An update that would not fit is moved until it does."""
    inside = starts.clip(0, 2**31 - 1).astype(np.int32)
    each = [inside[axis] for axis in range(x.ndim)]
    return lax.dynamic_update_slice(x, update, each, allow_negative_indices=False)
