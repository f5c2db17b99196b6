"""The immutable description of a model that every other layer works on."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import ArrayLike, NDArray

from tfl2jax.errors import printable

Shape = tuple[int | None, ...]
"""`None` is a free size."""

DTYPES: Mapping[str, np.dtype[Any]] = {
    name: np.dtype(getattr(ml_dtypes, name, name))
    for name in (
        *("float16", "float32", "float64", "bfloat16", "float8_e4m3fn", "float8_e5m2"),
        *("int2", "int4", "int8", "int16", "int32", "int64"),
        *("uint4", "uint8", "uint16", "uint32", "uint64"),
        *("bool", "complex64", "complex128"),
    )
}
"""The tensor types that hold numbers. The others are string, resource and variant."""
HALVES = "float16", "bfloat16"
_OBJECT = np.dtype(object)


def code_range(dtype: np.dtype[Any]) -> tuple[int, int]:
    """The lowest and the highest value of an integer type, sub-byte ones included."""
    info = ml_dtypes.iinfo(dtype)
    return int(info.min), int(info.max)


def bits_of(dtype: np.dtype[Any]) -> int:
    """Of an integer type, sub-byte ones included."""
    return int(ml_dtypes.iinfo(dtype).bits)


def frozen(values: ArrayLike, dtype: Any = None) -> NDArray[Any]:
    """A read-only copy."""
    array = np.array(values, dtype)
    array.flags.writeable = False
    return array


@dataclass(frozen=True, eq=False, init=False)
class Quantization:
    """`real = scale * (code - zero_point)`. Unpacks and compares as `(scale, zero_point)`.

    The two are numbers, or vectors along `axis` where each channel has its own.
    """

    scale: Any
    zero_point: Any
    axis: int | None

    def __init__(self, scale: ArrayLike, zero_point: ArrayLike = 0, axis: int | None = None):
        scales = frozen(scale, np.float32)
        zero_points = frozen(np.broadcast_to(zero_point, scales.shape), np.int64)
        per_channel = scales.size > 1
        object.__setattr__(self, "scale", scales if per_channel else scales.item())
        object.__setattr__(self, "zero_point", zero_points if per_channel else zero_points.item())
        object.__setattr__(self, "axis", (axis or 0) if per_channel else None)

    def __iter__(self) -> Iterator[Any]:
        return iter((self.scale, self.zero_point))

    def __eq__(self, other: object) -> bool:
        if isinstance(other, tuple) and len(other) == 2:
            other = Quantization(*other, self.axis)
        if not isinstance(other, Quantization):
            return NotImplemented
        return self.axis == other.axis and all(map(np.array_equal, self, other))

    def __hash__(self) -> int:
        return hash(np.asarray(self.scale).tobytes())

    def __repr__(self) -> str:
        if self.axis is None:
            return f"Quantization(scale={self.scale:.9g}, zero_point={self.zero_point})"
        return f"Quantization(<{len(self.scale)} channels>, axis={self.axis})"


@dataclass(frozen=True)
class BlockQuantization:
    """Scales, and perhaps zero points, that are tensors of their own, one entry a block."""

    scales: int
    zero_points: int | None
    block_size: int
    block_shape: tuple[int, ...] = ()
    is_ggml: bool = False
    """The file keeps each block's scale in front of its codes."""


class SparseLevel(NamedTuple):
    """One level of a sparse tensor's traversal: dense, or compressed rows."""

    dense_size: int
    segments: NDArray[Any] | None = None
    indices: NDArray[Any] | None = None


@dataclass(frozen=True, eq=False)
class Sparsity:
    traversal_order: tuple[int, ...]
    block_map: tuple[int, ...]
    levels: tuple[SparseLevel, ...]


class Normalization(NamedTuple):
    """The model expects `(raw - mean) / std`, with one value for all channels or one each."""

    mean: tuple[float, ...]
    std: tuple[float, ...]


@dataclass(frozen=True, eq=False)
class Tensor:
    name: str
    type: str
    shape: tuple[int, ...] = ()
    free_axes: tuple[int, ...] = ()
    has_rank: bool = False
    """Tells a scalar from a missing shape. Old files never set it."""
    data: NDArray[Any] | None = None
    """A constant's value; the stored values alone if sparse, and `bytes` objects for strings."""
    is_param: bool = False
    """A constant whose value a model holds apart from the graph."""
    quantization: Quantization | None = None
    block_quantization: BlockQuantization | None = None
    sparsity: Sparsity | None = None
    is_variable: bool = False
    unknown_feature: str | None = None
    """Something in the file that changes this tensor's meaning, and that is not modelled."""

    @property
    def dtype(self) -> np.dtype[Any]:
        return DTYPES.get(self.type, _OBJECT)

    @property
    def is_constant(self) -> bool:
        return self.is_param or self.data is not None

    @property
    def is_quantized(self) -> bool:
        """A float may carry scales too, from calibration; they mean nothing."""
        return self.quantization is not None and "int" in self.type

    @property
    def declared_shape(self) -> Shape:
        return tuple(None if axis in self.free_axes else n for axis, n in enumerate(self.shape))


@dataclass(frozen=True, eq=False)
class Node:
    op: str
    """A builtin's name, or `CUSTOM:` and the custom code."""
    inputs: tuple[int | None, ...]
    outputs: tuple[int, ...]
    options: Mapping[str, Any] = field(default_factory=dict)
    intermediates: tuple[int, ...] = ()
    custom_options: bytes = b""
    version: int = 1
    index: int = 0
    """The position in the file, which passes keep so that messages can point at it."""
    lacks_option_table: bool = False
    """The file has no option table for this builtin, so `options` holds the schema's defaults.

    LiteRT starts from zeroed parameters then, which are not always those defaults.
    """

    @property
    def operands(self) -> Iterator[int]:
        """The inputs that are present."""
        return (tensor for tensor in self.inputs if tensor is not None)

    @property
    def subgraphs(self) -> Iterator[int]:
        """The subgraphs that this node may run."""
        for name, value in () if self.op.startswith("CUSTOM") else self.options.items():
            if name.endswith(("_subgraph_index", "_subgraph_indices")) and value is not None:
                yield from value if isinstance(value, tuple) else (value,)


@dataclass(frozen=True, eq=False)
class Graph:
    tensors: tuple[Tensor, ...]
    nodes: tuple[Node, ...]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    name: str = ""
    index: int = 0

    def tensors_of(self, node: Node) -> tuple[list[Tensor | None], list[Tensor]]:
        """A node's inputs and outputs."""
        inputs = [None if index is None else self.tensors[index] for index in node.inputs]
        return inputs, [self.tensors[index] for index in node.outputs]

    def touches_strings(self, node: Node) -> bool:
        return any(self.tensors[i].type == "string" for i in (*node.operands, *node.outputs))

    def locate(self, node: Node) -> str:
        """Names a node for a message."""
        result = f", output {self.tensors[node.outputs[0]].name!r}" if node.outputs else ""
        return f"{printable(node.op)} (subgraph {self.index}, node {node.index}{result})"


@dataclass(frozen=True)
class Signature:
    name: str
    graph: int
    inputs: Mapping[str, int]
    outputs: Mapping[str, int]


class TensorId(NamedTuple):
    graph: int
    tensor: int


class Annotation(NamedTuple):
    """What a file's metadata says about an input or output."""

    normalization: Normalization | None = None
    labels: tuple[str, ...] | None = None
    sample_rate: int | None = None


@dataclass(frozen=True, eq=False)
class Module:
    """A whole model file."""

    graphs: tuple[Graph, ...]
    signatures: tuple[Signature, ...] = ()
    dialect: str = "tflite"
    description: str = ""
    metadata: Mapping[str, bytes] = field(default_factory=dict)
    associated_files: Mapping[str, bytes] = field(default_factory=dict)
    annotations: Mapping[TensorId, Annotation] = field(default_factory=dict)

    def __getitem__(self, tensor: TensorId) -> Tensor:
        return self.graphs[tensor.graph].tensors[tensor.tensor]

    def tensors(self) -> Iterator[tuple[TensorId, Tensor]]:
        for graph_index, graph in enumerate(self.graphs):
            for index, tensor in enumerate(graph.tensors):
                yield TensorId(graph_index, index), tensor

    def mapped(self, change: Callable[[Graph], Graph]) -> "Module":
        return replace(self, graphs=tuple(map(change, self.graphs)))

    def reachable(self, nodes: Iterable[Node]) -> list[Graph]:
        """The subgraphs that these nodes may run, directly or not."""
        found: dict[int, Graph] = {}
        pending = list(nodes)
        while pending:
            for index in set(pending.pop().subgraphs) - found.keys():
                found[index] = self.graphs[index]
                pending += found[index].nodes
        return list(found.values())
