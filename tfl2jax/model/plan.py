"""One entry point of a model, as a pure function of its weights, state and inputs."""

import contextlib
import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import numpy as np

from tfl2jax.arrays import Array
from tfl2jax.backends import Backend, note_process
from tfl2jax.codegen import Region
from tfl2jax.errors import FormatError, InputError, UnsupportedError, ValueNeededError
from tfl2jax.evaluate import Evaluator
from tfl2jax.ir import Graph, Module, Shape, Signature, TensorId
from tfl2jax.kernels import PORTABLE, Kernels
from tfl2jax.model import pairing
from tfl2jax.model.blueprint import Blueprint
from tfl2jax.model.files import naming_file
from tfl2jax.model.keys import look_up, look_up_part
from tfl2jax.model.memo import Memo
from tfl2jax.model.outputs import Outputs
from tfl2jax.model.specs import TensorSpec, stored_spec
from tfl2jax.model.static import Input, Static
from tfl2jax.ops.variables import FAULT, State
from tfl2jax.options import Options
from tfl2jax.passes import (
    calls,
    carry,
    edges,
    inference,
    schedule,
    segments,
    state,
    statics,
    support,
    validate,
    widths,
)
from tfl2jax.passes.carry import Carried

TensorNames = str | int | Iterable[str | int]


@dataclass(frozen=True)
class Settings:
    backend: Backend
    options: Options
    signature: str | None = None
    outputs: tuple[int, ...] | None = None
    float_io: bool = False
    strict_shapes: bool = True
    carry: tuple[Carried, ...] = ()
    inputs: tuple[int, ...] | None = None

    @property
    def is_whole(self) -> bool:
        """Otherwise only that state is kept up which the chosen tensors need."""
        return self.inputs is None and self.outputs is None


class Evaluation(NamedTuple):
    results: list[Array]
    state: State | None
    fault: Array | None
    """Numbers the first failed check from 1. `None` if nothing was checked."""


class Plan:
    """Everything about a model but its weights. Making one checks that the model can run."""

    def __init__(self, blueprint: Blueprint, settings: Settings):
        note_process()
        self.blueprint, self.settings, self.memo = blueprint, settings, Memo()
        self.signature = find_signature(blueprint.stored, settings.signature)
        module = blueprint.computed
        entry = carry.as_variables(
            module.graphs[self.signature.graph], self.signature, settings.carry
        )
        if settings.outputs is not None:
            entry = replace(entry, outputs=settings.outputs)
        with naming_file(blueprint.name):
            pairing.check(blueprint, settings.carry, strict_shapes=settings.strict_shapes)
            self.initializers = state.initializers(module)
            calls.check_nesting(module, (entry.index, *self.initializers))
            if settings.inputs:
                entry = schedule.starting_at(module, entry, settings.inputs)
            graph = schedule.schedule(module, entry, keep_all_state=settings.is_whole)
            self.graph = edges.with_real_edges(graph) if settings.float_io else graph
            holders = state.stateful_nodes(module, graph)
            self.module, used = schedule.with_subgraphs(module, graph, self.initializers)
            if not holders and any(support.problems(used, blueprint.profile)):
                self.initializers = ()  # They only serve other entry points.
                self.module, used = schedule.with_subgraphs(module, graph, ())
            self._check(self.graph, used)
            self.stateful = bool(holders)
            self.is_streaming = not all(
                state.takes_whole_sequences(graph, n) or state.only_reads_variables(graph, n)
                for n in holders
            )
            if not (graph.outputs or self.is_streaming):
                raise FormatError("it has no outputs. Export it again, or name some in outputs=.")
        self.on_host = segments.on_strings(self.module, self.graph)
        ends = (self.graph.tensors[index] for index in (*graph.inputs, *graph.outputs))
        self.has_strings = bool(self.on_host) or any(x.type == "string" for x in ends)
        self.needs_64_bits = any(map(widths.needs_64_bits, [graph, *used]))
        self.indices = widths.indices(self.graph)
        static, inputs = (
            statics.static_tensors(self.graph),
            [self.graph.tensors[i] for i in self.graph.inputs],
        )
        self.is_static = tuple(
            index in static and statics.may_be_static(tensor.shape, tensor.dtype)
            for index, tensor in zip(self.graph.inputs, inputs, strict=True)
        )
        self.is_optional = tuple(tensor.is_constant for tensor in inputs)
        self.is_real_edge = tuple(map(operator.ne, graph.inputs, self.graph.inputs))
        self.input_names = self._names(graph.inputs, self.signature.inputs)
        self.output_names = self._names(graph.outputs, self.signature.outputs)
        last_names = {place: name for name, place in self.output_names.items()}
        self.output_keys = tuple(last_names[graph.outputs.index(i)] for i in graph.outputs)
        """For each output, its signature name or else its key."""
        self._own_outputs = graph.outputs
        self.inputs = tuple(map(self._edge_spec, graph.inputs, self.graph.inputs))
        self._check_carried_shapes()

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Plan) or self.settings != other.settings:
            return False
        return (
            self.blueprint is other.blueprint or self.blueprint.identity == other.blueprint.identity
        )

    def __hash__(self) -> int:
        return hash((self.settings, self.graph.inputs, len(self.graph.tensors)))

    def __deepcopy__(self, _: Any) -> "Plan":
        return self

    def _check(self, entry: Graph, subgraphs: Sequence[Graph]) -> None:
        graphs = [entry, *subgraphs]
        for graph in graphs:
            validate.check_tensors(self.blueprint.stored.graphs[graph.index], graph)
            validate.check_nodes(graph)
            calls.check_types(self.blueprint.computed, graph)
        if found := support.report(support.problems(graphs, self.blueprint.profile)):
            raise UnsupportedError(
                f"it needs what tfl2jax does not compute:\n{found}\n{support.advice(graphs)}"
            )
        for index in (*entry.inputs, *entry.outputs):
            if feature := support.tensor_feature(tensor := entry.tensors[index]):
                raise UnsupportedError(f"its tensor {tensor.name!r} {feature}.")
            if tensor.type == "resource":
                raise UnsupportedError(f"it takes or returns the variable handle {tensor.name!r}.")

    def _check_carried_shapes(self) -> None:
        """An output's shape may be missing from the file, and only known from the graph."""
        strict = self.settings.strict_shapes
        for entry in self.settings.carry:
            for output, input in itertools.product(entry.outputs, entry.inputs):
                is_missing = output.graph == self.graph.index and not self.module[output].shape
                if is_missing and (shape := self.inferred_shapes.get(output.tensor)) is not None:
                    pairing.check_pair(self.blueprint, output, shape, input, strict_shapes=strict)

    def check_traceable(self) -> None:
        if self.has_strings:
            raise ValueNeededError(self._about_strings())

    def _about_strings(self) -> str:
        graph, keys = self.graph, self.blueprint.keys
        made = [TensorId(graph.index, index) for node in self.on_host for index in node.outputs]
        numbers = [keys[at] for at in made if at in keys and self.module[at].type != "string"]
        example = f"inputs=[{numbers[-1]!r}]" if numbers else "inputs="
        return (
            "This model computes with strings, which JAX cannot trace. Call it directly, or load "
            f"the part without them: start after them with {example}, or end before with outputs=."
        )

    def _names(self, tensors: Sequence[int], aliases: Any) -> dict[str, int]:
        """Each key's and each signature name's position among some tensors."""
        keys = {self.blueprint.keys[TensorId(self.graph.index, i)]: i for i in tensors}
        return {name: tensors.index(i) for name, i in {**keys, **aliases}.items() if i in tensors}

    def evaluate(
        self,
        leaves: Sequence[Array],
        kernels: Kernels,
        variables: State | None,
        inputs: Sequence[Input],
        graph: Graph | None = None,
        faults: list[str] | None = None,
        *,
        limits_loops: bool = True,
        new_region: Callable[[], Region] | None = None,
    ) -> Evaluation:
        """One call of the graph, or of a part of it. Without `variables` it starts fresh."""
        values = [x.value if isinstance(x, Static) else x for x in inputs]
        graph = graph or self.graph
        with self._tracing():
            current = dict(
                self.initial_state(leaves)
                if variables is None and self.stateful
                else variables or {}
            )
            if faults is not None:
                current[FAULT] = np.int32(0)
            # A caller's own jit will have narrowed a 64-bit input.
            values = [
                x if x is None else x.astype(graph.tensors[i].dtype)
                for i, x in zip(graph.inputs, values, strict=True)
            ]
            evaluator = replace(self._evaluator(leaves, kernels, faults), limits_loops=limits_loops)
            if not evaluator.prints_results:
                evaluator = replace(evaluator, new_region=new_region)
            results = evaluator(graph, values, current)
        fault = current.pop(FAULT, None)
        return Evaluation(
            results, None if variables is None else current, fault if faults else None
        )

    @functools.cached_property
    def blank_state(self) -> State:
        return state.blank_state(self.module) | carry.blank_state(self.module, self.settings.carry)

    @functools.cached_property
    def state_shapes(self) -> dict[str, list[Shape]]:
        """The shapes that each entry may have, the initial one first."""
        with jax.enable_x64(True):
            initial = jax.eval_shape(self.initial_state, self._abstract_leaves())
        shapes: dict[str, list[Shape]] = {key: [x.shape] for key, x in initial.items()}
        computed = {self.graph.tensors[i].name: s for i, s in self.inferred_shapes.items()}
        has_free_batch = any(spec.shape[:1] == (None,) for spec in self.inputs)
        for key, tensor in state.holders(self.module):
            after = computed.get(tensor.name, tensor.declared_shape)
            if after != shapes[key][0] or tensor.free_axes:  # It may change with every step.
                shapes[key].append((None,) * len(after))
            if has_free_batch and tensor.is_variable:
                shapes[key].append((None, *after[1:]))
        for entry in self.settings.carry:
            shapes[entry.key].append(entry.shape(self.module))
        return shapes

    def _abstract_leaves(self) -> list[Any]:
        return [jax.ShapeDtypeStruct(*leaf) for leaf in self.blueprint.params.values()]

    def initial_state(self, leaves: Sequence[Array]) -> State:
        variables = dict(self.blank_state)
        with self._tracing():
            for index in self.initializers:
                self._evaluator(leaves, PORTABLE)(self.module.graphs[index], (), variables)
        return variables

    @contextlib.contextmanager
    def _tracing(self) -> Iterator[None]:
        """What is folded while tracing is no transfer of the caller's."""
        with jax.enable_x64(self.needs_64_bits), jax.transfer_guard("allow"):
            yield

    def _evaluator(
        self, leaves: Sequence[Array], kernels: Kernels, faults: list[str] | None = None
    ) -> Evaluator:
        params = self.blueprint.by_tensor(leaves)
        prints = self.settings.options["debug-data"]
        return Evaluator(self.module, params, self.blueprint.profile, kernels, faults, prints)

    def result(self, values: Sequence[Any]) -> Any:
        """One output as it is, and several as `Outputs`."""
        return values[0] if len(values) == 1 else Outputs(tuple(self.output_names.items()), values)

    def spec(self, at: TensorId) -> TensorSpec:
        spec = stored_spec(self.blueprint.stored, at, self.blueprint.keys[at])
        tensor, shape = self.blueprint.computed[at], spec.shape
        own_inputs = *self.module.graphs[self.graph.index].inputs, *(self.settings.inputs or ())
        is_computed = at.graph == self.graph.index and at.tensor not in own_inputs
        if is_computed and not (shape or tensor.has_rank or tensor.is_constant):
            shape = self.inferred_shapes.get(at.tensor, shape)
        return replace(spec, shape=shape, dtype=tensor.dtype)

    def _edge_spec(self, own: int, edge: int) -> TensorSpec:
        spec = self.spec(TensorId(self.graph.index, own))
        return replace(spec, dtype=self.graph.tensors[edge].dtype)

    @functools.cached_property
    def outputs(self) -> tuple[TensorSpec, ...]:
        return tuple(map(self._edge_spec, self._own_outputs, self.graph.outputs))

    def shapes(self, tensors: Sequence[int], inputs: Sequence[Input]) -> list[tuple[int, ...]]:
        """The shapes that some tensors take for inputs like these. Nothing is computed."""
        values = self.abstract_values(inputs, tensors)
        return [values[index].shape for index in tensors]

    def abstract_values(
        self, inputs: Sequence[Input], tensors: Sequence[int] = ()
    ) -> dict[int, Any]:
        """Some tensors, or all that are not stored: each one's value if known, else its shape."""
        self.check_traceable()
        graph = self.graph
        written = (index for node in graph.nodes for index in node.outputs)
        every = (*graph.inputs, *graph.outputs, *written)
        tensors = tensors or [i for i in every if graph.tensors[i].type != "resource"]
        graph = replace(graph, outputs=tuple(tensors))
        known: dict[int, Array] = {}

        def trace(leaves: Sequence[Array], inputs: Sequence[Input]) -> dict[int, Array]:
            results = self.evaluate(leaves, PORTABLE, None, inputs, graph).results
            values = dict(zip(tensors, results, strict=True))
            known.update((i, x) for i, x in values.items() if isinstance(x, np.ndarray))
            return values

        with jax.enable_x64(True):
            return dict(jax.eval_shape(trace, self._abstract_leaves(), inputs)) | known

    @functools.cached_property
    def inferred_shapes(self) -> dict[int, Shape]:
        return inference.infer_shapes(self.graph, self.shapes)


def find_signature(module: Module, name: str | None) -> Signature:
    """By default the first subgraph, under the names that a signature may give to its tensors."""
    if name is not None:
        return look_up({entry.name: entry for entry in module.signatures}, name, "signature")
    first = (signature for signature in module.signatures if signature.graph == 0)
    return next(first, Signature("", 0, {}, {}))


def find_tensors(
    blueprint: Blueprint, signature: str | None, names: TensorNames, side: str
) -> tuple[int, ...]:
    """The tensors that some keys, signature names or indices stand for."""
    entry = find_signature(blueprint.stored, signature)
    own = {key: at.tensor for key, at in blueprint.ids.items() if at.graph == entry.graph}

    def find(name: str | int) -> int:
        if isinstance(name, str) or not hasattr(name, "__index__"):
            named: dict[str, int] = {**own, **getattr(entry, side)}
            return look_up_part(named, name, f"tensor in subgraph {entry.graph} named")
        if not 0 <= name < len(own):
            raise InputError(f"There is no tensor {name}: the indices go up to {len(own) - 1}.")
        return operator.index(name)

    listed = list(names) if isinstance(names, Iterable) and not isinstance(names, str) else [names]
    if not (found := tuple(map(find, listed))):
        raise InputError(f"{side}= is empty. Name at least one tensor, or leave it out.")
    return found
