"""Refuses tensors and nodes whose description makes no sense, or asks for too much."""

import math
from dataclasses import replace

import numpy as np

from tfl2jax import limits
from tfl2jax.errors import FormatError
from tfl2jax.ir import Graph, Module, Tensor, code_range
from tfl2jax.ops import find_rule, rules_for
from tfl2jax.quant import sparse


def check_storage(module: Module) -> None:
    """Checks what will be unpacked or allocated, whichever outputs are asked for."""
    tensors = [tensor for _, tensor in module.tensors()]
    size = sum(
        limits.size_in_bytes(t.shape, t.dtype) for t in tensors if t.sparsity or t.is_variable
    )
    limits.check(size, limits.UNSTORED_BYTES, "its sparse tensors and variables take {} bytes")
    for graph in module.graphs:
        for tensor in graph.tensors:
            if not tensor.unknown_feature:
                _refuse(tensor, _structure_fault(graph, tensor))


def check_tensors(stored: Graph, graph: Graph) -> None:
    """Checks, as the file stores them, the tensors that a scheduled graph uses."""
    used = {i for n in graph.nodes for i in (*n.operands, *n.outputs, *n.intermediates)}
    for index in sorted({*used, *graph.inputs, *graph.outputs} & set(range(len(stored.tensors)))):
        tensor = stored.tensors[index]
        # Old converters write a scale of zero for "none".
        if tensor.quantization == (0, 0) and not any(
            _reads_scale(g, index) for g in (stored, graph)
        ):
            tensor = replace(tensor, quantization=None)
        check_tensor(tensor, index)


def _reads_scale(graph: Graph, index: int) -> bool:
    users = (node for node in graph.nodes if index in (*node.inputs, *node.outputs))
    return any(not (rule := find_rule(graph, node)) or not rule.raw for node in users)


def check_tensor(tensor: Tensor, index: int) -> None:
    # Kernels never read the scale of a bias or an index, so converters leave anything there.
    _refuse(tensor, quantization_fault(tensor) if tensor.dtype.itemsize <= 2 else None)
    if not tensor.is_constant:
        size = limits.size_in_bytes(tensor.shape, tensor.dtype)
        limits.check(size, limits.TENSOR_BYTES, f"tensor {index} declares {{}} bytes")


def check_nodes(graph: Graph) -> None:
    written = {i for i, tensor in enumerate(graph.tensors) if tensor.is_constant} | {*graph.inputs}
    for node in graph.nodes:
        rules = () if node.op.startswith("CUSTOM") else rules_for(node)
        if rules and not any(rule.fits_count(node) for rule in rules):
            raise FormatError(
                f"{graph.locate(node)} cannot have {len(list(node.operands))} operands and "
                f"{len(node.outputs)} outputs. Export the model again."
            )
        for index in node.outputs:
            if index in written:
                _refuse(
                    graph.tensors[index], f"a value already when {graph.locate(node)} writes it"
                )
            written.add(index)


def _refuse(tensor: Tensor, fault: str | None) -> None:
    if fault:
        raise FormatError(f"tensor {tensor.name!r} has {fault}. Export the model again.")


def _structure_fault(graph: Graph, tensor: Tensor) -> str | None:
    if tensor.type == "resource" and (tensor.is_variable or tensor.is_constant):
        return "a value, although it is a handle"
    if (tensor.sparsity or tensor.block_quantization) and tensor.data is None:
        return "sparse or blockwise storage, but no data"
    if tensor.sparsity and tensor.data is not None:
        try:
            if len(sparse.positions(tensor)) != tensor.data.size:
                return "more or fewer sparse values than indices"
        except (ValueError, LookupError, TypeError) as error:
            return f"a sparse structure that is unsound: {error}"
    if blocks := tensor.block_quantization:
        length = blocks.block_shape[-1] if blocks.block_shape else blocks.block_size
        if length < 1 or not tensor.shape or tensor.shape[-1] % length:
            return f"blocks of {length}, which do not divide its rows"
        for index in {blocks.scales, blocks.zero_points} - {None}:
            entries = graph.tensors[index or 0]
            if entries.data is None or entries.data.size * length != math.prod(tensor.shape):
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
