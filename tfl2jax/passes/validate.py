"""Refuses tensors whose description makes no sense."""

import math

import numpy as np

from tfl2jax.errors import FormatError
from tfl2jax.ir import Graph, Tensor, code_range


def validate(stored: Graph, graph: Graph) -> None:
    """Checks, as the file stores them, the tensors that a scheduled graph uses."""
    used = {index for node in graph.nodes for index in (*node.operands, *node.outputs)}
    for index in sorted({*used, *graph.inputs, *graph.outputs} & set(range(len(stored.tensors)))):
        tensor = stored.tensors[index]
        # Kernels never read the scale of a bias or an index, so converters leave anything there.
        fault = quantization_fault(tensor) if tensor.dtype.itemsize <= 2 else None
        if fault := fault or _structure_fault(stored, tensor):
            raise FormatError(f"tensor {tensor.name!r} has {fault}. Export the model again.")


def _structure_fault(graph: Graph, tensor: Tensor) -> str | None:
    if (tensor.sparsity or tensor.block_quantization) and not tensor.is_constant:
        return "sparse or blockwise storage, but no data"
    if blocks := tensor.block_quantization:
        length = blocks.block_shape[-1] if blocks.block_shape else blocks.block_size
        for index in {blocks.scales, blocks.zero_points} - {None}:
            entries = graph.tensors[index or 0]
            if not entries.is_constant or math.prod(entries.shape) * length != math.prod(
                tensor.shape
            ):
                return f"blocks of {length}, which {entries.name!r} does not match"
    return None


def quantization_fault(tensor: Tensor) -> str | None:
    if not tensor.is_quantized or tensor.quantization is None:
        return None
    (scale, zero_point), axis = tensor.quantization, tensor.quantization.axis
    if not np.all(np.isfinite(scale) & (scale >= 0 if tensor.is_constant else scale > 0)):
        return "a scale that is not a positive number"
    lowest, highest = code_range(tensor.dtype)
    if not np.all((lowest <= zero_point) & (zero_point <= highest)):
        return f"a zero point outside the range of {tensor.type}"
    if axis is not None and tensor.shape and tensor.shape[axis : axis + 1] != (len(scale),):
        return f"{len(scale)} scales for axis {axis} of the shape {list(tensor.shape)}"
    return None
