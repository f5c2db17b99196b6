"""Padding."""

from collections.abc import Sequence

import numpy as np
from jax import lax

from tfl2jax.arrays import Array, Namespace, is_symbolic
from tfl2jax.errors import InputError
from tfl2jax.kernels import Factor, Kernels
from tfl2jax.ops.facts import PER_SAMPLE
from tfl2jax.ops.registry import moves
from tfl2jax.quant import Encoding


def _amounts(x: Array, paddings: Array) -> list[list[int]]:
    amounts: list[list[int]] = paddings.tolist()
    if paddings.shape != (x.ndim, 2) or (not is_symbolic(paddings) and (paddings < 0).any()):
        raise InputError(f"it needs two sizes for each axis, none negative: {amounts}")
    return amounts


@moves("PAD", "T, static index, T? -> T", facts=PER_SAMPLE)
@moves("PADV2", "T, static index, T? -> T", facts=PER_SAMPLE)
def pad(
    x: Array,
    paddings: Array,
    fill: Array | None = None,
    *,
    out: Encoding,
    kernels: Kernels,
    xp: Namespace,
) -> Array:
    fill = np.asarray(out.zero_point, x.dtype) if fill is None else fill.reshape(())
    if xp is np and x.ndim:
        return np.pad(x, _amounts(x, paddings), constant_values=fill)
    amounts = _amounts(x, paddings)
    if x.ndim == 4 and amounts[0] == amounts[3] == [0, 0] and not is_symbolic(paddings):
        return kernels.padded(Factor(x, fill), tuple((a, b) for a, b in amounts[1:3]))
    return lax.pad(kernels.materialize(x), fill, [(a, b, 0) for a, b in amounts])


@moves(
    "MIRROR_PAD", "T, static index -> T", only={"mode": ["REFLECT", "SYMMETRIC"]}, facts=PER_SAMPLE
)
def mirror_pad(x: Array, paddings: Array, *, mode: str, kernels: Kernels, xp: Namespace) -> Array:
    amounts = _amounts(x, paddings)
    for size, pair in zip(x.shape, amounts, strict=True):
        if all(isinstance(n, int) for n in (size, *pair)) and max(pair) > size:
            raise InputError(f"it cannot mirror {max(pair)} values of an axis of {size}")
    return xp.pad(kernels.materialize(x), amounts, mode.lower())


@moves("STABLEHLO_PAD", "T, T -> T", symbolic=False)
def pad_edges_and_interior(
    x: Array,
    fill: Array,
    *,
    edge_padding_low: Sequence[int],
    edge_padding_high: Sequence[int],
    interior_padding: Sequence[int],
) -> Array:
    amounts = zip(edge_padding_low, edge_padding_high, interior_padding, strict=True)
    return lax.pad(x, fill.reshape(()), list(amounts))


@moves("DILATE", "T, static int32, T -> T", symbolic=False)
def dilate(x: Array, dilations: Array, fill: Array) -> Array:
    return lax.pad(x, fill.reshape(()), [(0, 0, step - 1) for step in dilations.tolist()])
