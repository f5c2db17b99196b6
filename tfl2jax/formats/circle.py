"""The ways in which only Circle stores weights: GGML's blocks, and shuffled rows."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tfl2jax.errors import FormatError
from tfl2jax.ir import DTYPES, BlockQuantization, Graph, Tensor, frozen

_BLOCK = 32
_GGML_TYPES = {"ggml_q4_0": ("int4", 16), "ggml_q8_0": ("int8", 32)}
"""The type of the codes, and how many bytes a block of them takes."""


def _block_layout(size: int) -> np.dtype[Any]:
    return np.dtype([("scale", "<f2"), ("codes", np.uint8, size)])


def with_plain_blocks(graph: Graph) -> Graph:
    """Each GGML tensor becomes codes, with its scales in a new tensor at the end of the graph."""
    tensors = list(graph.tensors)
    for index, tensor in enumerate(graph.tensors):
        if tensor.type not in _GGML_TYPES or tensor.data is None:
            continue
        kind, size = _GGML_TYPES[tensor.type]
        count, layout = math.prod(tensor.shape) // _BLOCK, _block_layout(size)
        if (
            not tensor.shape
            or tensor.shape[-1] % _BLOCK
            or tensor.data.size != count * layout.itemsize
        ):
            raise FormatError(f"tensor {tensor.name!r} does not hold whole {tensor.type} blocks.")
        blocks = tensor.data.view(layout)
        codes = blocks["codes"].view(np.int8)
        if kind == "int4":
            codes = np.concatenate([codes & 15, (codes >> 4) & 15], axis=1) - 8
        scales = frozen(blocks["scale"].reshape(*tensor.shape[:-1], -1))
        tensors[index] = replace(
            tensor,
            type=kind,
            data=frozen(codes.reshape(tensor.shape), DTYPES[kind]),
            quantization=None,
            block_quantization=BlockQuantization(len(tensors), None, _BLOCK, is_ggml=True),
        )
        tensors.append(Tensor(f"{tensor.name}/scales", "float16", scales.shape, data=scales))
    return replace(graph, tensors=tuple(tensors))


def with_ggml_blocks(graph: Graph) -> Graph:
    """The inverse of `with_plain_blocks`."""
    tensors, added = list(graph.tensors), 0
    for index, tensor in enumerate(graph.tensors):
        if (quantization := tensor.block_quantization) and quantization.is_ggml:
            name, size = next(
                (n, size) for n, (kind, size) in _GGML_TYPES.items() if kind == tensor.type
            )
            codes: NDArray[Any] = np.asarray(tensor.data, np.int8).reshape(-1, _BLOCK)
            if tensor.type == "int4":
                codes = (codes[:, :16] + 8) | (codes[:, 16:] + 8) << 4
            blocks = np.empty(len(codes), _block_layout(size))
            blocks["scale"] = np.asarray(tensors[quantization.scales].data).ravel()
            blocks["codes"] = codes.view(np.uint8)
            tensors[index] = replace(
                tensor, type=name, data=blocks.view(np.uint8), block_quantization=None
            )
            added += 1
    return replace(graph, tensors=tuple(tensors[: len(tensors) - added]))


def unshuffled(graph: Graph) -> Graph:
    """A shuffled matrix says `[O, I]`, but its values are ordered `[O / 16, I, 16]`."""
    tensors, nodes = list(graph.tensors), list(graph.nodes)
    for place, index, w in _shuffled(graph, [node.options for node in nodes]):
        rows = w.reshape(len(w) // 16, -1, 16).swapaxes(1, 2)
        tensors[index] = replace(tensors[index], data=frozen(rows.reshape(w.shape)))
        options = {**nodes[place].options, "weights_format": "DEFAULT"}
        nodes[place] = replace(nodes[place], options=options)
    return replace(graph, tensors=tuple(tensors), nodes=tuple(nodes))


def reshuffled(graph: Graph, stored_options: Sequence[Mapping[str, Any]]) -> Graph:
    """The inverse of `unshuffled` for the tensors, given the options that the file has."""
    tensors = list(graph.tensors)
    for _, index, w in _shuffled(graph, stored_options):
        columns = w.reshape(len(w) // 16, 16, -1).swapaxes(1, 2)
        tensors[index] = replace(tensors[index], data=frozen(columns.reshape(w.shape)))
    return replace(graph, tensors=tuple(tensors))


def _shuffled(
    graph: Graph, options: Sequence[Mapping[str, Any]]
) -> Iterator[tuple[int, int, NDArray[Any]]]:
    """The place of each node with a shuffled matrix, the matrix's index, and its values."""
    for place, (node, own) in enumerate(zip(graph.nodes, options, strict=True)):
        index = node.inputs[1] if len(node.inputs) > 1 else None
        if own.get("weights_format") == "SHUFFLED16x1FLOAT32" and index is not None:
            w = graph.tensors[index].data
            if w is not None and w.ndim == 2 and len(w) % 16 == 0:
                yield place, index, w
