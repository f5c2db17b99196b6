"""LiteRT's `Interpreter` class over a `Model`, so that a script moves over by its import."""

import contextlib
import enum
import functools
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from tfl2jax.errors import InputError, OptionError, ValueNeededError, listing
from tfl2jax.ir import TensorId
from tfl2jax.model import arguments, batching
from tfl2jax.model.load import load
from tfl2jax.model.model import Model
from tfl2jax.model.plan import find_signature
from tfl2jax.model.static import Static
from tfl2jax.ops.variables import State, variable_key

Details = dict[str, Any]


class OpResolverType(enum.Enum):
    AUTO = 0
    BUILTIN = 1
    BUILTIN_REF = 2
    BUILTIN_WITHOUT_DEFAULT_DELEGATES = 3


_ARITHMETICS = {0: "xnnpack", 1: "xnnpack", 2: "reference", 3: "optimized"}


class UsageError(InputError, ValueError):
    """Also what LiteRT raises, which a script may catch."""


class _Subgraph:
    """The tensors of one entry point. Inputs are buffers that the caller may write to."""

    def __init__(self, model: Model, state: State):
        self.model, self.state = model, state
        self.graph = model._plan.blueprint.stored.graphs[model._plan.graph.index]
        stored = {spec.index: self.graph.tensors[spec.index] for spec in model.inputs}
        self.inputs = {
            i: np.array(self.constant(i)) if t.is_constant else np.zeros(t.shape, t.dtype)
            for i, t in stored.items()
        }
        self.results: dict[int, NDArray[Any]] = {}
        self.last_call: tuple[State, list[Any]] | None = None
        self.select = functools.cache(model.select)

    def tensor(self, index: int) -> Any:
        if not 0 <= index < len(self.graph.tensors):
            raise UsageError(f"There is no tensor {index}: there are {len(self.graph.tensors)}.")
        return self.graph.tensors[index]

    def resize(self, index: int, shape: Sequence[int], strict: bool = False) -> None:
        tensor, shape = self.tensor(index), tuple(map(int, shape))
        if index not in self.inputs or (strict and not batching.fits(shape, tensor.declared_shape)):
            raise UsageError(f"The tensor {tensor.name!r} cannot take the shape {list(shape)}.")
        if shape != self.inputs[index].shape:
            self.inputs[index], self.results = np.zeros(shape, tensor.dtype), {}
            self.last_call = None
            self.reset_variables()

    def write(self, index: int, value: Any) -> None:
        name, given = self.tensor(index).name, np.asarray(value)
        if (buffer := self.inputs.get(index)) is None:
            raise UsageError(f"The tensor {name!r} is not an input. Model.replace changes weights.")
        if (given.dtype, given.shape) != (buffer.dtype, buffer.shape):
            raise UsageError(
                f"The input {name!r} is {buffer.dtype}{list(buffer.shape)}, but got "
                f"{given.dtype}{list(given.shape)}. Convert it, or call resize_tensor_input."
            )
        buffer[...] = given

    def reset_variables(self) -> None:
        """Like LiteRT, this leaves resource variables alone."""
        keys = (
            variable_key(self.graph, i) for i, t in enumerate(self.graph.tensors) if t.is_variable
        )
        self.state.update({key: self.model._plan.blank_state[key] for key in keys})

    def invoke(self) -> None:
        self.last_call = dict(self.state), [self.inputs[s.index].copy() for s in self.model.inputs]
        self.results, after = self._run(self.model, *self.last_call)
        self.state.update(after)

    @staticmethod
    def _run(model: Model, state: State, values: list[Any]) -> tuple[dict[int, Any], State]:
        """Always one call, and with all 64 bits, as in LiteRT."""
        inputs = arguments.inputs_of_call(model._plan, values, {})
        with jax.enable_x64(model._plan.needs_64_bits):
            results, after, _ = model._runner.call(state if model.stateful else None, inputs)
        return {
            s.index: np.asarray(x) for s, x in zip(model.outputs, results, strict=True)
        }, after or {}

    def constant(self, index: int) -> NDArray[Any]:
        key = self.model._plan.blueprint.keys[TensorId(self.graph.index, index)]
        return np.asarray(self.model.params.get(key, self.tensor(index).data))

    def read(self, index: int) -> NDArray[Any]:
        tensor = self.tensor(index)
        if index in self.inputs:
            return self.inputs[index]
        if tensor.is_constant:
            return self.constant(index)
        if tensor.is_variable:
            return np.asarray(self.state[variable_key(self.graph, index)])
        if self.last_call is None:
            return np.zeros(self.shapes([index])[0], tensor.dtype)
        if index not in self.results:
            self.results |= self._run(self.select(index), *self.last_call)[0]
        return self.results[index]

    def shapes(self, indices: Sequence[int]) -> list[tuple[int, ...]]:
        """As they are for the inputs' present shapes."""
        known = {index: x.shape for index, x in (self.results | self.inputs).items()}
        plan, is_resized = (
            self.model._plan,
            any(known[i] != self.tensor(i).shape for i in self.inputs),
        )
        written = {index for node in plan.graph.nodes for index in node.outputs}
        wanted = [
            i
            for i in indices
            if i in written
            and i not in known
            and self.tensor(i).type != "resource"
            and (is_resized or not self.tensor(i).shape)
        ]
        if wanted:
            inputs = arguments.inputs_of_call(plan, [self.inputs[s.index] for s in plan.inputs], {})
            # Before the first call, an input that sets a shape has no value yet.
            if self.last_call or not any(isinstance(x, Static) for x in inputs):
                with contextlib.suppress(ValueNeededError):
                    known |= zip(wanted, plan.shapes(wanted, inputs), strict=True)
        return [known.get(index, self.tensor(index).shape) for index in indices]

    def details(self, indices: Sequence[int]) -> list[Details]:
        return list(map(self._details, indices, self.shapes(indices)))

    def _details(self, index: int, shape: Sequence[int]) -> Details:
        tensor = self.tensor(index)
        stored, declared = (
            tensor.quantization,
            [-1 if n is None else n for n in tensor.declared_shape],
        )
        scales, zero_points = map(np.ravel, stored or ((), ()))
        return {
            "name": tensor.name,
            "index": index,
            "shape": np.array(shape, np.int32),
            "shape_signature": np.array(declared if tensor.free_axes else shape, np.int32),
            "dtype": tensor.dtype.type,
            "quantization": tuple(stored) if stored and stored.axis is None else (0.0, 0),
            "quantization_parameters": {
                "scales": scales.astype(np.float32),
                "zero_points": zero_points.astype(np.int32),
                "quantized_dimension": (stored and stored.axis) or 0,
                "block_size": tensor.block_quantization.block_size
                if tensor.block_quantization
                else 0,
            },
            "sparsity_parameters": {},
        }


class SignatureRunner:
    """Takes a signature's inputs by name, and returns its outputs by name."""

    def __init__(self, subgraph: _Subgraph, inputs: Mapping[str, int], outputs: Mapping[str, int]):
        self._subgraph, self._inputs, self._outputs = subgraph, inputs, outputs

    def __call__(self, /, **inputs: Any) -> dict[str, NDArray[Any]]:
        if inputs.keys() != self._inputs.keys():
            raise UsageError(f"The signature takes {list(self._inputs)}, but got {list(inputs)}.")
        for name, value in inputs.items():
            self._subgraph.resize(self._inputs[name], np.shape(value))
            self._subgraph.write(self._inputs[name], value)
        self._subgraph.invoke()
        return {name: self._subgraph.read(index).copy() for name, index in self._outputs.items()}

    def get_input_details(self) -> dict[str, Details]:
        return self._details(self._inputs)

    def get_output_details(self) -> dict[str, Details]:
        return self._details(self._outputs)

    def _details(self, names: Mapping[str, int]) -> dict[str, Details]:
        return dict(zip(names, self._subgraph.details(list(names.values())), strict=True))


class Interpreter:
    """Like LiteRT's, it has XNNPACK's arithmetic by default, and carries state between calls.

    Every tensor can be read after `invoke`, so `experimental_preserve_all_tensors` is always on.
    """

    def __init__(
        self,
        model_path: str | os.PathLike[str] | None = None,
        model_content: bytes | None = None,
        experimental_delegates: Sequence[Any] | None = None,
        num_threads: int | None = None,
        experimental_op_resolver_type: enum.Enum = OpResolverType.AUTO,
        experimental_preserve_all_tensors: bool = False,
    ):
        if (source := model_path or model_content) is None or (model_path and model_content):
            raise UsageError("Pass either model_path or model_content.")
        if experimental_delegates:
            raise OptionError("tfl2jax runs no delegates. tfl2jax.load takes backends= instead.")
        resolver = getattr(experimental_op_resolver_type, "value", None)
        if resolver not in _ARITHMETICS:
            raise UsageError(f"{experimental_op_resolver_type!r} is not an OpResolverType.")
        # LiteRT leaves XNNPACK out when it has to keep every tensor.
        arithmetic = _ARITHMETICS[
            3 if experimental_preserve_all_tensors and resolver == 0 else resolver
        ]
        options = {"number-of-threads": min(max(num_threads or 0, 0), 64)}
        model = load(source, arithmetic=arithmetic, options=options, strict_shapes=False)
        self._main = _Subgraph(model, model.init_state())
        self._subgraphs = {0: self._main}

    def allocate_tensors(self) -> None:
        """Nothing is left to do: a program is compiled for each new shape when it is invoked."""

    def get_input_details(self) -> list[Details]:
        return self._main.details(self._main.graph.inputs)

    def get_output_details(self) -> list[Details]:
        return self._main.details(self._main.graph.outputs)

    def get_tensor_details(self) -> list[Details]:
        return self._main.details(range(len(self._main.graph.tensors)))

    def resize_tensor_input(
        self, input_index: int, tensor_size: Sequence[int], strict: bool = False
    ) -> None:
        self._main.resize(input_index, tensor_size, strict)

    def set_tensor(self, tensor_index: int, value: Any) -> None:
        self._main.write(tensor_index, value)

    def invoke(self) -> None:
        self._main.invoke()

    def get_tensor(self, tensor_index: int) -> NDArray[Any]:
        return self._main.read(tensor_index).copy()

    def tensor(self, tensor_index: int) -> Callable[[], NDArray[Any]]:
        """A function that gives the tensor's present array. An input's may be written to."""
        return functools.partial(self._main.read, tensor_index)

    def reset_all_variables(self) -> None:
        self._main.reset_variables()

    def get_signature_list(self) -> dict[str, dict[str, list[str]]]:
        return {
            entry.name: {"inputs": sorted(entry.inputs), "outputs": sorted(entry.outputs)}
            for entry in self._main.model._plan.blueprint.stored.signatures
        }

    def get_signature_runner(self, signature_key: str | None = None) -> SignatureRunner:
        model = self._main.model
        if signature_key is None and len(model.signatures) == 1:
            (signature_key,) = model.signatures
        if signature_key not in model.signatures:
            raise UsageError(f"Name one of the model's signatures: {listing(model.signatures)}.")
        entry = find_signature(model._plan.blueprint.stored, signature_key)
        if entry.graph not in self._subgraphs:
            self._subgraphs[entry.graph] = _Subgraph(model.signature(entry.name), self._main.state)
        return SignatureRunner(self._subgraphs[entry.graph], entry.inputs, entry.outputs)
