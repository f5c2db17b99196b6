"""Runs a model call by call, on codes or on real values."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from tfl2jax.ir import Tensor
from tfl2jax.model import arguments
from tfl2jax.model.model import Model
from tfl2jax.quant import Encoding

Arrays = Sequence[NDArray[Any]]
Call = Sequence[NDArray[Any] | None]


def calls_in(batch: Call) -> list[Call]:
    count = max(len(x) for x in batch if x is not None)
    return [[None if x is None else x[index, ...] for x in batch] for index in range(count)]


def in_form(value: NDArray[Any], tensor: Tensor, dtype: np.dtype[Any]) -> NDArray[Any]:
    """Codes or real values, whichever the type asks for."""
    if tensor.is_quantized and (value.dtype.kind == "f") != (dtype.kind == "f"):
        encoding = Encoding.of(tensor)
        convert = (
            encoding.dequantize
            if dtype.kind == "f"
            else functools.partial(encoding.quantize, saturate=True)
        )
        return np.asarray(convert(value))
    return value


def in_steps(value: NDArray[Any], tensor: Tensor) -> NDArray[Any]:
    if not tensor.is_quantized:
        return value
    encoding = Encoding.of(tensor)
    if value.dtype.kind == "f":
        return np.asarray(value / encoding.along(encoding.scale, value, np.float64))
    return np.asarray(value - encoding.along(encoding.zero_point, value, np.int64))


def in_forms_of(model: Model, call: Call) -> Call:
    """A call's inputs, as codes or real values, whichever the model takes."""
    tensors = model._plan.blueprint.stored.graphs[model._plan.graph.index].tensors
    pairs = zip(call, model.inputs, strict=True)
    return [x if x is None else in_form(x, tensors[spec.index], spec.dtype) for x, spec in pairs]


def run(model: Model, calls: Sequence[Call]) -> Iterator[Arrays]:
    """Each call's outputs. Its inputs are never taken for a batch."""
    state = model.init_state() if model._plan.is_streaming else None
    for call in calls:
        with jax.enable_x64(True):
            inputs = arguments.inputs_of_call(model._plan, in_forms_of(model, call), {})
            results, state, _ = model._runner.call(state, inputs)
        yield list(map(np.asarray, results))
