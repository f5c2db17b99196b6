"""Ops that move values and compute none."""

from collections.abc import Sequence

import numpy as np

from tfl2jax.arrays import Array, Namespace
from tfl2jax.errors import InputError
from tfl2jax.ir import Tensor
from tfl2jax.kernels import Kernels
from tfl2jax.ops.registry import op
from tfl2jax.quant import Encoding, Output, Quantized, tables
from tfl2jax.quant.fixed_point import round_away


@op("RESHAPE", "T, static index? -> T", T="any", raw=True)
def reshape(x: Array, shape: Array | None, *, new_shape: Sequence[int] | None) -> Array:
    if shape is not None and shape.ndim == 1:
        return x.reshape(shape.tolist())
    # Old converters spell a scalar's shape as [0].
    return x.reshape(() if new_shape in (None, (0,)) else new_shape)


@op("SQUEEZE", "T -> T", T="any", raw=True)
def squeeze(x: Array, *, squeeze_dims: Sequence[int] | None) -> Array:
    if not squeeze_dims:
        return x.squeeze()
    return x.squeeze(tuple({axis + x.ndim if axis < 0 else axis for axis in squeeze_dims}))


@op("PAD", "T, static index -> T", T="any", raw=True)
def pad(x: Array, paddings: Array, *, out: Encoding, kernels: Kernels, xp: Namespace) -> Array:
    if paddings.shape != (x.ndim, 2) or (paddings < 0).any():
        raise InputError(f"it needs two sizes for each axis, none negative: {paddings.tolist()}")
    fill = np.asarray(out.zero_point, x.dtype)
    return xp.pad(kernels.materialize(x), paddings.tolist(), constant_values=fill) if x.ndim else x


def _joins_other_scales(inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> str | None:
    out = Encoding.of(outputs[0])
    if outputs[0].type != "int8" or all(Encoding.of(x).same_as(out) for x in inputs):
        return None
    return "int8 operands whose scales or zero points differ from the output's"


@op("CONCATENATION", "T... -> T", T="quint8")
def concatenate_rescaled(*parts: Quantized, axis: int, to: Output, xp: Namespace) -> Array:
    out = to.encoding

    def rescale(x: Quantized) -> Array:
        ratio = np.float32(x.scale) * (1 / np.float32(out.scale))
        steps = round_away(x.codes.astype(np.float32) * ratio + np.float32(-x.zero_point) * ratio)
        return out.codes(steps.astype(np.int32))

    codes = [x.codes if x.encoding.same_as(out) else tables.tabulate(x, rescale) for x in parts]
    return concatenate(*codes, axis=axis, to=to, xp=xp)


@op("CONCATENATION", "T... -> T", T="any", raw=True, unless=_joins_other_scales)
def concatenate(*parts: Array, axis: int, to: Output, xp: Namespace) -> Array:
    return to.clamp(xp.concatenate(parts, axis))
