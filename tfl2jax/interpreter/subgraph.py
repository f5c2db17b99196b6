"""The tensors of one subgraph, as buffers that last from one call to the next."""

import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tfl2jax import limits
from tfl2jax.api.model import Model
from tfl2jax.calling.arguments import as_strings
from tfl2jax.errors import Error, InputError
from tfl2jax.evaluate import NodeError
from tfl2jax.interpreter import details, invoking
from tfl2jax.interpreter.errors import UsageError, raising
from tfl2jax.interpreter.file import File
from tfl2jax.ir import DTYPES, Tensor, TensorId
from tfl2jax.ops.variables import State, variable_key

_MOST_ALLOCATIONS = 32


class _Call(NamedTuple):
    state: State
    inputs: list[NDArray[Any]]
    samples: int | None


class Subgraph:
    def __init__(self, file: File, index: int, *, keeps_all_tensors: bool):
        self.file, self.graph = file, file.module.graphs[index]
        self._keeps_all_tensors = keeps_all_tensors
        self._input_shapes = {i: self.graph.tensors[i].shape for i in self.graph.inputs}
        self._is_resized = False
        self._inputs: dict[int, NDArray[Any]] = {}
        self._variables: dict[int, NDArray[Any]] = {}
        """Those that the caller has seen since the last call, and so may have written to."""
        self._results: dict[int, NDArray[Any]] = {}
        self._last_call: _Call | None = None

    @functools.cached_property
    def _model(self) -> Model:
        return self.file.entry_point(self.graph.index)

    @functools.cached_property
    def _select(self) -> Callable[[tuple[int, ...]], Model]:
        return functools.cache(self._model.select)

    @functools.cached_property
    def _allocate(self) -> Callable[[invoking.Shapes], invoking.Allocation]:
        allocate = functools.partial(invoking.allocate, self._model)
        return functools.lru_cache(_MOST_ALLOCATIONS)(allocate)

    @property
    def _shapes(self) -> invoking.Shapes:
        return tuple(self._input_shapes[index] for index in self.graph.inputs)

    def tensor(self, index: int) -> Tensor:
        if not 0 <= operator.index(index) < len(self.graph.tensors):
            raise UsageError(f"There is no tensor {index}: there are {len(self.graph.tensors)}.")
        return self.graph.tensors[index]

    def resize(self, index: int, sizes: Any, *, strict: bool = False) -> None:
        vector = np.array(sizes, np.int32)
        if vector.ndim != 1:
            raise UsageError(f"A shape is a list of sizes, not {sizes!r}.")
        index, shape = operator.index(index), tuple(vector.tolist())
        with raising(RuntimeError):
            self._check_resize(index, shape, strict=strict)
        if shape != self._input_shapes[index]:
            self._input_shapes[index] = shape
            stored = self.graph.tensors
            self._is_resized = any(x != stored[i].shape for i, x in self._input_shapes.items())
            self._inputs.pop(index, None)
            self._results, self._last_call = {}, None
            self.reset_variables()

    def _check_resize(self, index: int, shape: tuple[int, ...], *, strict: bool) -> None:
        tensor = self.tensor(index)
        refusal = f"The tensor {tensor.name!r} cannot take the shape {list(shape)}"
        if index not in self._input_shapes:
            raise UsageError(f"{refusal}: it is not an input.")
        if min(shape, default=0) < 0:
            raise UsageError(f"{refusal}. Give the actual size in place of a negative one.")
        limits.check_result(shape, tensor.dtype)
        present = self._input_shapes[index]
        is_allowed = len(shape) == len(present) and all(
            size == present[axis] or axis in tensor.free_axes for axis, size in enumerate(shape)
        )
        if strict and not is_allowed:
            raise UsageError(f"{refusal}: under strict=True, only a size declared as -1 changes.")

    def allocate(self) -> int | None:
        """Checks that the graph runs at the present sizes. Gives the allocation's `samples`."""
        with raising(RuntimeError):
            return self._samples()

    def _samples(self) -> int | None:
        allocate = self._allocate
        return allocate(self._shapes).samples if self._is_resized else None

    def reset_variables(self) -> None:
        """Like LiteRT, this leaves resource variables alone."""
        self._variables = {}
        self.file.reset_variables(self.graph.index)

    def invoke(self) -> None:
        with raising(RuntimeError):
            samples = self._samples()
            call = _Call(self._state(), self._arguments(), samples)
            try:
                self._results, self.file.state = self._run(self._model, call)
            except NodeError:
                # Where values set a shape, allocating could not tell that the batch is pinned.
                if samples or not (samples := invoking.batch_size(self._model, self._shapes)):
                    raise
                call = call._replace(samples=samples)
                self._results, self.file.state = self._run(self._model, call)
        self._last_call, self._variables = call, {}

    def _arguments(self) -> list[NDArray[Any]]:
        return [details.own_array(self.graph.tensors[i], self.read(i)) for i in self.graph.inputs]

    def _state(self) -> State:
        return self.file.state | {
            variable_key(self.graph, index): details.own_array(self.graph.tensors[index], value)
            for index, value in self._variables.items()
        }

    def _run(self, model: Model, call: _Call) -> tuple[dict[int, NDArray[Any]], State]:
        results, state = invoking.run(model, *call)
        return {i: details.shown_array(self.graph.tensors[i], x) for i, x in results.items()}, state

    def write(self, index: int, value: Any) -> None:
        tensor = self.tensor(index)
        if tensor.is_constant and operator.index(index) not in self._input_shapes:
            raise UsageError(f"The tensor {tensor.name!r} is a constant. See Model.replace.")
        try:
            is_text = tensor.type == "string"
            given = np.asarray(as_strings(value, repr(tensor.name)) if is_text else value)
        except (ValueError, InputError) as error:
            raise UsageError(f"The value for {tensor.name!r} is not an array: {error}") from None
        if given.dtype == tensor.dtype != details.held_type(tensor):
            given = details.shown_array(tensor, given)
        buffer = self.read(index)
        if (given.dtype.newbyteorder("="), given.shape) != (buffer.dtype, buffer.shape):
            raise UsageError(
                f"The tensor {tensor.name!r} is {buffer.dtype}{list(buffer.shape)}, but got "
                f"{given.dtype}{list(given.shape)}. Convert it, or call resize_tensor_input."
            )
        buffer[...] = given

    def read(self, index: int) -> NDArray[Any]:
        """The tensor's own buffer. Only a constant's is read-only."""
        if (index := operator.index(index)) in self._inputs:
            return self._inputs[index]
        tensor = self.tensor(index)
        if tensor.type not in DTYPES and tensor.type != "string":
            raise UsageError(f"The tensor {tensor.name!r} holds a {tensor.type}, not numbers.")
        if index in self._input_shapes:
            return self._inputs.setdefault(index, self._initial_input(index))
        if tensor.is_constant:
            constant = self._constant(index)
            constant.flags.writeable = False
            return constant
        if index in self._results and not tensor.is_variable:
            return self._results[index]
        with raising(ValueError):
            return self._variable(index) if tensor.is_variable else self._result(index)

    def _initial_input(self, index: int) -> NDArray[Any]:
        tensor, shape = self.graph.tensors[index], self._input_shapes[index]
        if tensor.is_constant and shape == tensor.shape:
            return self._constant(index)
        return details.blank(tensor, shape)

    def _constant(self, index: int) -> NDArray[Any]:
        value = self.file.constant(TensorId(self.graph.index, index))
        return details.shown_array(self.graph.tensors[index], value)

    def _variable(self, index: int) -> NDArray[Any]:
        if index not in self._variables:
            value = self.file.state[variable_key(self.graph, index)]
            self._variables[index] = details.shown_array(self.graph.tensors[index], value)
        return self._variables[index]

    def _result(self, index: int) -> NDArray[Any]:
        """An inner tensor is computed when it is asked for, by running the last call again."""
        computed = invoking.computed_tensors(self._model)
        if self._last_call and any(index in node.outputs for node in self.graph.nodes):
            wanted = computed if self._keeps_all_tensors and index in computed else [index]
            found, _ = self._run(self._select(tuple(wanted)), self._last_call)
            self._results = found | self._results
        else:
            self._results[index] = details.blank(self.graph.tensors[index], self.shape(index))
        return self._results[index]

    def shape(self, index: int) -> tuple[int, ...]:
        """As it is for the inputs' present shapes."""
        tensor = self.tensor(index)
        if index in self._input_shapes:
            return self._input_shapes[index]
        if index in self._results:
            return tuple(self._results[index].shape)
        # An old file leaves out the shapes of computed tensors.
        may_differ = self._is_resized or not (tensor.shape or tensor.has_rank or tensor.is_constant)
        return self._inferred_shapes().get(index, tensor.shape) if may_differ else tensor.shape

    def _inferred_shapes(self) -> dict[int, tuple[int, ...]]:
        """Describing never fails: between two resizes, the inputs may well not fit each other."""
        try:
            return self._allocate(self._shapes).shapes
        except Error:
            return {}
