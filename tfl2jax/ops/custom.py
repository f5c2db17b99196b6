"""Custom ops that the caller supplies."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from tfl2jax.arrays import Array
from tfl2jax.errors import InputError
from tfl2jax.ops.registry import op
from tfl2jax.quant import Encoding


@op("CUSTOM", "any?... -> any...", raw=True)
def call_supplied(
    *operands: Array | None,
    function: Callable[..., Any],
    keywords: Mapping[str, Any],
    outs: list[Encoding],
) -> list[Array]:
    with jax.ensure_compile_time_eval():  # A constant stays concrete, so that it may set a shape.
        arrays = [None if x is None else jnp.asarray(x) for x in operands]
    result = function(*arrays, **keywords)
    results = result if isinstance(result, tuple | list) else [result]
    if len(results) != len(outs):
        raise InputError(f"its function returned {len(results)} arrays instead of {len(outs)}")
    return [jnp.asarray(x).astype(out.dtype) for x, out in zip(results, outs, strict=True)]
