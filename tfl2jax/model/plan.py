"""One entry point of a model, as a pure function of its weights, state and inputs."""

import functools
import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from tfl2jax.arrays import Array
from tfl2jax.backends import Backend
from tfl2jax.errors import Error, InputError, UnsupportedError
from tfl2jax.interpret import Interpreter
from tfl2jax.ir import Graph, Module, Shape, Signature, Tensor, TensorId
from tfl2jax.kernels import PORTABLE, Kernels
from tfl2jax.model.blueprint import Blueprint
from tfl2jax.model.files import blaming
from tfl2jax.model.keys import look_up
from tfl2jax.model.outputs import Outputs
from tfl2jax.model.specs import TensorSpec, stored_spec
from tfl2jax.model.static import Input, Static
from tfl2jax.ops.control_flow import State
from tfl2jax.passes import schedule, state, statics, support, validate, widths
from tfl2jax.quant import Encoding

OutputNames = str | int | Iterable[str | int]


@dataclass(frozen=True)
class Settings:
    backend: Backend
    signature: str | None = None
    outputs: tuple[int, ...] | None = None
    float_io: bool = False
    strict_shapes: bool = True


class Plan:
    """Everything about a model but its weights. Making one checks that the model can run."""

    def __init__(self, blueprint: Blueprint, settings: Settings):
        self.blueprint, self.settings = blueprint, settings
        self.signature = find_signature(blueprint.stored, settings.signature)
        module = blueprint.computed
        entry = module.graphs[self.signature.graph]
        with blaming(blueprint.name):
            if settings.outputs is not None:
                entry = replace(entry, outputs=settings.outputs)
            self.graph = schedule.schedule(module, entry, keep_all_state=settings.outputs is None)
            self.stateful = state.is_stateful(module, self.graph)
            self.initializers = state.initializers(module) if self.stateful else ()
            self.module, used = schedule.with_subgraphs(module, self.graph, self.initializers)
            self._check([self.graph, *used])
        self.needs_64_bits = any(map(widths.needs_64_bits, [self.graph, *used]))
        static = statics.static_tensors(self.graph)
        self.is_static = tuple(index in static for index in self.graph.inputs)
        self.is_optional = tuple(self.graph.tensors[i].is_constant for i in self.graph.inputs)
        self.input_names = self._names(self.graph.inputs, self.signature.inputs)
        self.output_names = self._names(self.graph.outputs, self.signature.outputs)
        self.inputs = tuple(map(self._edge_spec, self.graph.inputs))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Plan) or self.settings != other.settings:
            return False
        return self.blueprint is other.blueprint or self.blueprint.digest == other.blueprint.digest

    def __hash__(self) -> int:
        return hash((self.settings, self.graph.inputs, len(self.graph.tensors)))

    def __reduce__(self) -> tuple[Any, ...]:
        return Plan, (self.blueprint, self.settings)

    def _check(self, graphs: Sequence[Graph]) -> None:
        for graph in graphs:
            validate.validate(self.blueprint.stored.graphs[graph.index], graph)
        if found := support.report(support.problems(graphs, self.blueprint.profile)):
            raise UnsupportedError(
                f"it needs what tfl2jax does not compute:\n{found}\n"
                "tfl2jax.inspect describes the file; outputs= runs the part before these ops."
            )
        for index in (*self.graph.inputs, *self.graph.outputs):
            if feature := support.tensor_feature(tensor := self.graph.tensors[index]):
                raise UnsupportedError(f"its tensor {tensor.name!r} {feature}.")

    def _names(self, tensors: Sequence[int], aliases: Any) -> dict[str, int]:
        """Each key's and each signature name's position among some tensors."""
        keys = {self.blueprint.keys[TensorId(self.graph.index, i)]: i for i in tensors}
        return {name: tensors.index(i) for name, i in {**keys, **aliases}.items() if i in tensors}

    def evaluate(
        self, leaves: Sequence[Array], kernels: Kernels, variables: State, inputs: Sequence[Input]
    ) -> tuple[list[Array], State]:
        """The outputs of one call, and the state after it."""
        variables, graph = dict(variables), self.graph
        values = [x.value if isinstance(x, Static) else x for x in inputs]
        with jax.enable_x64(self.needs_64_bits):
            values = list(map(self._encode, graph.inputs, values))
            results = self._interpreter(leaves, kernels).run(graph, values, variables)
            return list(map(self._decode, graph.outputs, results)), variables

    def initial_state(self, leaves: Sequence[Array]) -> State:
        variables: State = {}
        with jax.enable_x64(self.needs_64_bits):
            for index in self.initializers:
                self._interpreter(leaves, PORTABLE)(index, (), variables)
        return variables

    def _interpreter(self, leaves: Sequence[Array], kernels: Kernels) -> Interpreter:
        params = dict(zip(self.blueprint.params, leaves, strict=True))
        return Interpreter(self.module, params, self.blueprint.profile, kernels)

    def is_real_edge(self, index: int) -> bool:
        """Whether `float_io` converts this input or output."""
        return self.settings.float_io and self.graph.tensors[index].is_quantized

    def _encode(self, index: int, x: Array | None) -> Array | None:
        tensor = self.graph.tensors[index]
        if x is not None and self.is_real_edge(index):
            return Encoding.of(tensor).quantize(x, saturate=True)
        return None if x is None else x.astype(tensor.dtype)

    def _decode(self, index: int, x: Array) -> Array:
        tensor = self.graph.tensors[index]
        return Encoding.of(tensor).dequantize(x) if self.is_real_edge(index) else x

    def result(self, values: Sequence[Any]) -> Any:
        """One output as it is, and several as `Outputs`."""
        return values[0] if len(values) == 1 else Outputs(tuple(self.output_names.items()), values)

    def spec(self, at: TensorId) -> TensorSpec:
        spec = stored_spec(self.blueprint.stored, at, self.blueprint.keys[at])
        tensor, shape = self.blueprint.computed[at], spec.shape
        is_computed = at.graph == self.graph.index and at.tensor not in self.graph.inputs
        if is_computed and not (shape or tensor.has_rank or tensor.is_constant):
            shape = self._inferred_shapes.get(at.tensor, shape)
        return replace(spec, shape=shape, dtype=tensor.dtype)

    def _edge_spec(self, index: int) -> TensorSpec:
        spec = self.spec(TensorId(self.graph.index, index))
        return replace(spec, dtype=np.dtype(np.float32)) if self.is_real_edge(index) else spec

    @functools.cached_property
    def outputs(self) -> tuple[TensorSpec, ...]:
        return tuple(map(self._edge_spec, self.graph.outputs))

    def shapes(self, tensors: Sequence[int], inputs: Sequence[Input]) -> list[tuple[int, ...]]:
        """The shapes that some tensors take for inputs like these. Nothing is computed."""
        graph = replace(self.graph, outputs=tuple(tensors))

        def trace(leaves: Sequence[Array], inputs: Sequence[Input]) -> list[Array]:
            values = [x.value if isinstance(x, Static) else x for x in inputs]
            values = list(map(self._encode, graph.inputs, values))
            interpreter = self._interpreter(leaves, PORTABLE)
            results = interpreter.run(graph, values, self.initial_state(leaves))
            return [0 if isinstance(result, str) else result for result in results]

        leaves = [jax.ShapeDtypeStruct(*leaf) for leaf in self.blueprint.params.values()]
        with jax.enable_x64(self.needs_64_bits):
            return [result.shape for result in jax.eval_shape(trace, leaves, inputs)]

    @functools.cached_property
    def _inferred_shapes(self) -> dict[int, Shape]:
        """A size is free if it changes when the inputs' free sizes double."""
        computed = [index for node in self.graph.nodes for index in node.outputs]
        stored = [self.graph.tensors[index] for index in self.graph.inputs]

        def like(tensor: Tensor, spec: TensorSpec, factor: int) -> Any:
            shape = [n * factor if i in tensor.free_axes else n for i, n in enumerate(tensor.shape)]
            return None if tensor.is_constant else jax.ShapeDtypeStruct(shape, spec.dtype)

        def shapes_at(factor: int) -> list[tuple[int, ...]] | None:
            inputs = [like(*pair, factor) for pair in zip(stored, self.inputs, strict=True)]
            try:
                return self.shapes(computed, inputs)
            except Error:  # The shapes depend on an input's value, or the graph pins this size.
                return None

        if (plain := shapes_at(1)) is None:
            return {}
        doubled = (any(tensor.free_axes for tensor in stored) and shapes_at(2)) or plain
        return {
            index: tuple(a if a == b else None for a, b in zip(one, other, strict=False))
            for index, one, other in zip(computed, plain, doubled, strict=True)
        }


def find_signature(module: Module, name: str | None) -> Signature:
    """By default the first subgraph, under the names that a signature may give to its tensors."""
    if name is not None:
        return look_up({entry.name: entry for entry in module.signatures}, name, "signature")
    first = (signature for signature in module.signatures if signature.graph == 0)
    return next(first, Signature("", 0, {}, {}))


def find_outputs(
    blueprint: Blueprint, signature: str | None, names: OutputNames
) -> tuple[int, ...]:
    """The tensors that some keys, signature names or indices stand for."""
    entry = find_signature(blueprint.stored, signature)
    own = {key: at.tensor for key, at in blueprint.ids.items() if at.graph == entry.graph}

    def find(name: str | int) -> int:
        if isinstance(name, str) or not hasattr(name, "__index__"):
            return look_up(
                {**own, **entry.outputs}, name, f"tensor in subgraph {entry.graph} named"
            )
        if not 0 <= name < len(own):
            raise InputError(f"There is no tensor {name}: the indices go up to {len(own) - 1}.")
        return operator.index(name)

    listed = list(names) if isinstance(names, Iterable) and not isinstance(names, str) else [names]
    if not (found := tuple(map(find, listed))):
        raise InputError("outputs= is empty. Name at least one tensor, or leave it out.")
    return found
