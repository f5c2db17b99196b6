"""What callers are told about a tensor."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tfl2jax.arrays import Array
from tfl2jax.ir import Annotation, Module, Normalization, Quantization, Shape, TensorId
from tfl2jax.model.keys import look_up
from tfl2jax.quant import Encoding


@dataclass(frozen=True)
class TensorSpec:
    name: str
    index: int
    """LiteRT's index of the tensor in its subgraph."""
    shape: Shape
    """`None` is a free size."""
    dtype: np.dtype[Any]
    quantization: Quantization | None
    """As the file stores it, also where the model takes or returns real values."""
    real_range: tuple[float, float] | None
    """The lowest and the highest value that a quantized tensor can stand for."""
    normalization: Normalization | None
    labels: tuple[str, ...] | None = field(repr=False)
    key: str = field(repr=False)
    sample_rate: int | None = field(default=None, repr=False)
    signature_name: str | None = field(default=None, compare=False)
    """What the entry point calls it, for an input or an output."""

    @property
    def type_name(self) -> str:
        return "string" if self.dtype.hasobject else self.dtype.name

    def dequantized(self, values: Array) -> Array:
        """Real values for the codes of one call, or of many along further leading axes."""
        if not self.quantization or "int" not in values.dtype.name:
            return values
        scale, zero_point = self.quantization
        axis = self.quantization.axis
        axis = None if axis is None else axis + values.ndim - len(self.shape)
        return Encoding(self.dtype, scale, zero_point, axis).dequantize(values)

    @property
    def titled(self) -> str:
        """As `str` gives it, after any signature name."""
        is_other = self.signature_name not in (None, self.key)
        return f"{self.signature_name!r} = " * is_other + str(self)

    def __str__(self) -> str:
        return f"{self.key!r}: {self.type_name}{format_shape(self.shape)}"


def format_shape(shape: Shape) -> str:
    return f"[{', '.join('?' if size is None else str(size) for size in shape)}]"


def stored_spec(module: Module, at: TensorId, key: str) -> TensorSpec:
    tensor, real_range = module[at], None
    if tensor.is_quantized:
        encoding = Encoding.of(tensor)
        low, high = (encoding.scale * (float(n) - encoding.zero_point) for n in encoding.limits())
        real_range = float(np.min(low)), float(np.max(high))
    quantization = tensor.quantization if tensor.is_quantized else None
    notes = module.annotations.get(at, Annotation())
    sides = (
        side for s in module.signatures if s.graph == at.graph for side in (s.inputs, s.outputs)
    )
    names = (name for side in sides for name, index in side.items() if index == at.tensor)
    return TensorSpec(
        tensor.name,
        at.tensor,
        tensor.declared_shape,
        tensor.dtype,
        quantization,
        real_range,
        notes.normalization,
        notes.labels,
        key,
        notes.sample_rate,
        next(names, None),
    )


class TensorSpecs(Mapping[str, TensorSpec]):
    """Key to spec. Specs are made on demand, since one may need shape inference."""

    def __init__(self, ids: Mapping[str, TensorId], describe: Callable[[TensorId], TensorSpec]):
        self._ids, self._describe = ids, describe

    def __getitem__(self, key: str) -> TensorSpec:
        return self._describe(look_up(self._ids, key, "tensor"))

    def __contains__(self, key: object) -> bool:
        return key in self._ids

    def __iter__(self) -> Iterator[str]:
        return iter(self._ids)

    def __len__(self) -> int:
        return len(self._ids)

    def __repr__(self) -> str:
        return f"<{len(self)} tensors, by key>"
