"""The ways to run a model on some calls, on codes or on real values."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tfl2jax.api.model import Model, plan_of
from tfl2jax.errors import InputError
from tfl2jax.ir import Tensor
from tfl2jax.model.specs import TensorSpec
from tfl2jax.quant import Encoding
from tfl2jax.testing.parity import as_tuple

Arrays = Sequence[NDArray[Any]]
Call = Sequence[NDArray[Any] | None]


def calls_in(batch: Call) -> list[Call]:
    count = max(len(x) for x in batch if x is not None)
    return [[None if x is None else x[index, ...] for x in batch] for index in range(count)]


def stacked(calls: Sequence[Call]) -> list[Any]:
    columns: list[Any] = list(zip(*calls, strict=True))
    return [None if column[0] is None else np.stack(column) for column in columns]


def unstacked(outputs: Any) -> list[Arrays]:
    arrays = as_tuple(outputs)
    return [[x[index, ...] for x in arrays] for index in range(len(arrays[0]))]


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
    plan = plan_of(model)
    tensors = plan.blueprint.stored.graphs[plan.graph.index].tensors

    def converted(x: NDArray[Any], spec: TensorSpec, is_real_edge: bool) -> NDArray[Any]:
        x = in_form(x, tensors[spec.index], spec.dtype)
        return _near_range(x, spec) if is_real_edge else x

    columns = zip(call, model.inputs, plan.is_real_edge, strict=True)
    return [None if x is None else converted(x, spec, edge) for x, spec, edge in columns]


def _near_range(x: NDArray[Any], spec: TensorSpec) -> NDArray[Any]:
    """The same codes, from values that a call does not take for a slip in scaling."""
    assert spec.real_range and spec.quantization
    (low, high), margin = spec.real_range, 0.75 * float(np.max(spec.quantization.scale))
    return np.asarray(x.clip(low - margin, high + margin))


class Way(NamedTuple):
    """One way to call a model."""

    name: str
    function: Callable[[Model, Sequence[Call]], Sequence[Arrays]]

    def __call__(self, model: Model, calls: Sequence[Call]) -> Sequence[Arrays]:
        """Each call's outputs."""
        return self.function(model, [in_forms_of(model, call) for call in calls])

    def shaped(self, x: NDArray[Any], like: NDArray[Any]) -> NDArray[Any]:
        """Puts back the leading axis of 1 that a result of many calls leaves out."""
        return x[None] if self is not ONE_BY_ONE and like.shape == (1, *x.shape) else x


def _one_by_one(model: Model, calls: Sequence[Call]) -> list[Arrays]:
    if not plan_of(model).is_streaming:
        return [as_tuple(model(*call)) for call in calls]
    state, results = model.init_state(), []
    for call in calls:
        outputs, state = model.step(state, *call)
        results.append(as_tuple(outputs))
    return results


def _batch(model: Model, calls: Sequence[Call]) -> list[Arrays]:
    return unstacked(model(*(None if x is None else x[:, 0] for x in stacked(calls))))


def _predict(model: Model, calls: Sequence[Call]) -> list[Arrays]:
    return unstacked(model.predict(*stacked(calls), progress=False))


def _scan(model: Model, calls: Sequence[Call]) -> list[Arrays]:
    return unstacked(model.scan(model.init_state(), *stacked(calls))[0])


ONE_BY_ONE = Way("single calls", _one_by_one)
BATCH = Way("a batch", _batch)
PREDICT = Way("predict", _predict)
SCAN = Way("scan", _scan)


def in_every_way(model: Model, calls: Sequence[Call]) -> dict[Way, Sequence[Arrays]]:
    """The results of single calls, and of each way to make many at once that takes these."""
    plan, results = plan_of(model), {ONE_BY_ONE: ONE_BY_ONE(model, calls)}
    ways = [SCAN if plan.is_streaming else PREDICT] if model.inputs and model.outputs else []
    # Where the file allows a larger batch, that is one call, and its samples may interact.
    is_fixed = plan.settings.strict_shapes and all(s.shape[:1] == (1,) for s in model.inputs)
    if ways == [PREDICT] and is_fixed and len(calls) > 1:
        ways.append(BATCH)
    for way in ways:
        try:
            results[way] = way(model, calls)
        except InputError:
            continue  # Shapes that depend on the data cannot be stacked.
    return results
