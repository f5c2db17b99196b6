"""Matrix products."""

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np

from tfl2jax.arrays import Array, namespace
from tfl2jax.ir import Graph, Node
from tfl2jax.kernels import Factor, Kernels, unchanged
from tfl2jax.kernels.portable import add_bias
from tfl2jax.ops.facts import PRODUCT
from tfl2jax.ops.registry import op
from tfl2jax.ops.schemes import (
    NARROW_WEIGHTS,
    Operand,
    WeightedSum,
    as_factor,
    checked_bias,
    codes_of,
    for_each,
    linear_op,
    rearranged,
)
from tfl2jax.quant import Blocks, Output, Quantized

_PLAIN_DENSE: dict[str, list[Any]] = {"weights_format": ["DEFAULT"], "quant_spec": [None, b""]}


def _rows(x: Operand, depth: int) -> Operand:
    count = math.prod(x.shape) // depth if depth else math.prod(x.shape[:-1])
    return rearranged(x, lambda values: values.reshape(count, depth))


@op(
    "FULLY_CONNECTED",
    "float32, float16|qint2|qint4|q8@0, float32? -> float32",
    ignores="asymmetric_quantize_inputs quantized_bias_type unpacks",
    only=_PLAIN_DENSE,
    when=lambda _, node: "unpacks" in node.options,
    facts=PRODUCT,
)
def fully_connected_unpacking(
    x: Array, w: Operand, bias: Array | None, *, keep_num_dims: bool, kernels: Kernels, to: Output
) -> Array:
    """A float layer whose weights stay as narrow as they are stored."""
    outputs, depth = w.shape
    filters, scale = (as_factor(w), w.scale) if isinstance(w, Quantized) else (Factor(w), 1)
    sums = kernels.matmul_unpacking(_rows(x, depth), filters, np.full(outputs, scale, np.float32))
    result = to.saturate(add_bias(sums, checked_bias(bias, outputs)))
    return result.reshape(*x.shape[:-1], outputs) if keep_num_dims else result


@linear_op("FULLY_CONNECTED", channel_axis=0, only=_PLAIN_DENSE)
def fully_connected(
    x: Operand,
    w: Operand,
    bias: Array | None,
    *,
    keep_num_dims: bool,
    asymmetric_quantize_inputs: bool,
    quantized_bias_type: str,
    kernels: Kernels,
    to: Output,
) -> Array:
    outputs, depth = w.shape
    wide = quantized_bias_type != "INT32"
    layer = WeightedSum(kernels.matmul, depth, asymmetric_quantize_inputs, wide=wide)
    result = layer(_rows(x, depth), w, bias, to)
    return result.reshape(*x.shape[:-1], outputs) if keep_num_dims else result


@op(
    "FULLY_CONNECTED",
    "float32, bint2|bint4|bint8, float32? -> float32",
    ignores="quantized_bias_type",
    only=_PLAIN_DENSE,
    facts=PRODUCT,
)
def fully_connected_in_blocks(
    x: Array,
    w: Blocks,
    bias: Array | None,
    *,
    keep_num_dims: bool,
    asymmetric_quantize_inputs: bool,
    graph: Graph,
    node: Node,
    kernels: Kernels,
    to: Output,
) -> Array:
    (outputs, depth), weights = w.shape, graph.tensors_of(node)[0][1]
    # The older form, which has no block shape, is always asymmetric.
    is_older = not (
        weights and weights.block_quantization and weights.block_quantization.block_shape
    )

    filters = Factor(w.codes, 0 if w.zero_points is None else w.zero_points, w.bits)
    rows = jnp.asarray(_rows(x, depth))

    def row(values: Array) -> Array:
        group = to.conventions.on_the_fly(values, asymmetric=asymmetric_quantize_inputs or is_older)
        codes = Factor(group.codes, group.zero_point, copies=rows.shape[0])
        return kernels.matmul_in_blocks(codes, filters, w.scales) * group.scale

    result = to.saturate(add_bias(for_each(row, rows), bias))
    return result.reshape(*x.shape[:-1], outputs) if keep_num_dims else result


def _scales_by_column(graph: Graph, node: Node) -> bool:
    b = graph.tensors[list(node.operands)[1]]
    columns = len(b.shape) - 1 - node.options["adj_y"]
    return b.quantization is None or b.quantization.axis in (None, columns)


@op("BATCH_MATMUL", "T, T -> T", T="float32", facts=PRODUCT)
@op(
    "BATCH_MATMUL", f"float32, {NARROW_WEIGHTS}@* -> float32", when=_scales_by_column, facts=PRODUCT
)
@op("BATCH_MATMUL", "T, T@* -> T", T="q8", when=_scales_by_column, facts=PRODUCT)
@op("BATCH_MATMUL", "qint16, qint8|qint16@* -> qint16", when=_scales_by_column, facts=PRODUCT)
def batch_matmul(
    a: Operand,
    b: Operand,
    *,
    adj_x: bool,
    adj_y: bool,
    asymmetric_quantize_inputs: bool,
    kernels: Kernels,
    to: Output,
) -> Array:
    def multiply(x: Operand, w: Operand) -> Array:
        layer = WeightedSum(kernels.matmul, w.shape[-1], asymmetric_quantize_inputs)
        return layer(x, w, None, to.keeping_infinities)

    return _batched(multiply, a, b, adj_x, adj_y)


@op(
    "BATCH_MATMUL",
    "int8, int8 -> int32",
    raw=True,
    ignores="asymmetric_quantize_inputs",
    facts=PRODUCT,
)
def batch_matmul_to_sums(
    a: Array, b: Array, *, adj_x: bool, adj_y: bool, kernels: Kernels
) -> Array:
    def multiply(x: Array, w: Array) -> Array:
        return kernels.matmul(Factor(x), Factor(w), None, unchanged)

    return _batched(multiply, a, b, adj_x, adj_y)


def _batched(
    multiply: Callable[[Any, Any], Array], a: Operand, b: Operand, adj_x: bool, adj_y: bool
) -> Array:
    """Broadcasts a product of `[M, K]` and `[N, K]` over the leading axes."""
    x = rearranged(a, lambda values: values.swapaxes(-1, -2)) if adj_x else a
    w = b if adj_y else rearranged(b, lambda values: values.swapaxes(-1, -2))
    batch = jnp.broadcast_shapes(x.shape[:-2], w.shape[:-2])
    shape = *batch, x.shape[-2], w.shape[-2]
    if all(size == 1 for size in w.shape[:-2]):
        return multiply(_rows(x, x.shape[-1]), _rows(w, w.shape[-1])).reshape(shape)

    def stack(operand: Operand) -> Array:
        values = codes_of(operand)
        spread = namespace(values).broadcast_to(values, (*batch, *values.shape[-2:]))
        return spread.reshape(math.prod(batch), *values.shape[-2:])

    def one(left: Array, right: Array) -> Array:
        return multiply(rearranged(x, lambda _: left), rearranged(w, lambda _: right))

    return for_each(one, stack(x), stack(w)).reshape(shape)
