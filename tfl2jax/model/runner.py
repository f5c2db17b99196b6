"""Runs a plan on concrete arrays, and keeps the programs that it has built for its weights."""

import functools
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import cachetools
import jax
import numpy as np

from tfl2jax.arrays import Array, is_traced
from tfl2jax.errors import InputError, ValueNeededError
from tfl2jax.kernels import PORTABLE
from tfl2jax.model import batching
from tfl2jax.model.loops import Loop, Stream
from tfl2jax.model.plan import Evaluation, Plan
from tfl2jax.model.programs import MOST_PROGRAMS, Single, Trace, put, without_collecting
from tfl2jax.model.stages import Stages
from tfl2jax.model.static import Input, Static
from tfl2jax.ops.variables import State
from tfl2jax.passes import segments
from tfl2jax.passes.segments import Segment
from tfl2jax.passes.statics import may_be_static

R = TypeVar("R")


def abstract(tree: Any) -> Any:
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), tree)


def _per_shapes(method: Callable[..., R]) -> Callable[..., R]:
    """Caches a method by the shapes, types and static values of its arguments."""

    @functools.wraps(method)
    def cached(self: "Runner", *arguments: Any) -> R:
        leaves, structure = jax.tree.flatten(arguments)
        key = method, structure, *[(x.shape, x.dtype) for x in leaves]
        with self._lock:
            if key not in self._built:
                with (
                    jax.enable_x64(self.plan.needs_64_bits),
                    jax.disable_jit(False),
                    without_collecting(),
                ):
                    self._built[key] = method(self, *abstract(arguments))
            built: R = self._built[key]
        return built

    return cached


class Runner:
    def __init__(self, plan: Plan, leaves: Sequence[Array]):
        self.plan, self.leaves = plan, leaves
        self.has_traced_leaves = is_traced(*leaves)
        self.device = plan.settings.backend.device
        self.devices = plan.settings.backend.devices
        self.workers = plan.settings.backend.workers
        self._lock = threading.RLock()
        self._built = cachetools.LRUCache[Any, Any](3 * MOST_PROGRAMS)
        self._whole = Segment(plan.graph)
        self._cuts: segments.Cuts = {}
        self._segments: list[Segment] = []

    @_per_shapes
    def is_mapped(self, inputs: Sequence[Input]) -> bool:
        return batching.is_mapped(self.plan, inputs)

    def is_batch(self, inputs: Sequence[Input]) -> bool:
        """Whether a direct call can go the way of `predict`, which is faster and compiles less."""
        leading = {() if x is None else x.shape[:1] for x in inputs}
        is_stack = len(leading) == 1 and not leading & {(), (1,)}
        is_free = is_stack and batching.has_free_batch(self.plan)
        return (is_free and self._may_be_split(batching.first_of(inputs))) or self.is_mapped(inputs)

    @_per_shapes
    def _may_be_split(self, one: Sequence[Input]) -> bool:
        return not batching.is_mapped(self.plan, one) and batching.may_be_split(self.plan, one)

    def shortcut(self, inputs: Sequence[Input]) -> Callable[..., Evaluation] | None:
        """The program of a call that has just run, if later ones like it need nothing but that."""
        if self._cuts or self.plan.needs_64_bits:
            return None
        program = self._single(self._whole, None, inputs)
        return None if program.faults else program.bare

    def can_call_directly(self, values: Any) -> bool:
        """Otherwise the caller's transformation, or the placement of their arrays, decides."""
        return not self.has_traced_leaves and all(
            not isinstance(x, jax.Array)
            or (not is_traced(x) and (not x.committed or x.devices() == {self.device}))
            for x in jax.tree.leaves(values)
        )

    def to_device(self, x: Array) -> Array:
        return put(x, self.device)

    def call(self, state: State | None, inputs: Sequence[Input]) -> Evaluation:
        """One call. The graph is cut wherever a trace finds that it needs a value."""
        while True:
            cuts = self._cuts
            try:
                evaluation = (
                    self._call_in_segments(state, inputs)
                    if cuts
                    else self._run(self._whole, state, inputs)
                )
                break
            except ValueNeededError as error:
                if (
                    cuts.get(error.node)
                    or self.plan.settings.options["disable-tflite-runtime-fallback"]
                ):
                    raise
                with self._lock:
                    cuts = (
                        segments.with_cut(self.plan.graph, cuts, error.node)
                        if cuts is self._cuts
                        else self._cuts
                    )
                    self._segments, self._cuts = segments.split(self.plan.graph, cuts), cuts
        if not (self.plan.needs_64_bits or cuts):
            return evaluation
        results = (narrowed(self.plan, *result) for result in enumerate(evaluation.results))
        return evaluation._replace(results=list(map(self.to_device, results)))

    def _call_in_segments(self, state: State | None, inputs: Sequence[Input]) -> Evaluation:
        graph = self.plan.graph
        current = self.plan.initial_state(self.leaves) if state is None else state
        values: dict[int, Any] = dict(zip(graph.inputs, inputs, strict=True))
        for segment in self._segments:
            operands = [_fetched(segment, i, values[i]) for i in segment.graph.inputs]
            results, after, _ = self._run(segment, current, operands)
            current = after or {}
            values.update(zip(segment.graph.outputs, results, strict=True))
        results = [getattr(values[index], "value", values[index]) for index in graph.outputs]
        return Evaluation(results, None if state is None else current, None)

    def _run(self, segment: Segment, state: State | None, inputs: Sequence[Input]) -> Evaluation:
        if segment.on_host:
            faults: list[str] = []
            state, inputs = jax.tree.map(np.asarray, (state, inputs))
            evaluation = self.plan.evaluate(
                self.leaves, PORTABLE, state, inputs, segment.graph, faults
            )
        else:
            program = self._single(segment, state, inputs)
            evaluation, faults = program(state, inputs), program.faults
        if evaluation.fault is not None and (number := int(jax.device_get(evaluation.fault))):
            raise InputError(faults[number - 1])
        return evaluation

    @_per_shapes
    def _single(self, segment: Segment, state: State | None, inputs: Sequence[Input]) -> Single:
        return Single(self._trace(segment, state, inputs))

    @_per_shapes
    def loop(self, sample: Sequence[Input]) -> Loop | None:
        """`None` where shapes depend on data, so that the calls have to go one by one."""
        try:
            return Loop(self._trace(self._whole, None, sample, is_tiled=True))
        except ValueNeededError:
            return None

    @_per_shapes
    def stream(self, state: State, sample: Sequence[Input]) -> Stream | None:
        """`None` where shapes depend on data, or where a step changes those of the state."""
        try:
            trace = self._trace(self._whole, state, sample)
        except ValueNeededError:
            return None
        if abstract(trace.results.state) != state:
            return None
        if not Stages(trace).are_worthwhile():
            return Stream(trace, None)
        trace = self._trace(self._whole, state, sample, is_tiled=True)
        return Stream(trace, Stages(trace))

    def _trace(
        self,
        segment: Segment,
        state: State | None,
        inputs: Sequence[Input],
        *,
        is_tiled: bool = False,
    ) -> Trace:
        plan, backend = self.plan, self.plan.settings.backend
        kernels = replace(backend.kernels_on(backend.platform), sees_all_axes=not is_tiled)
        regions = backend.regions(shares_cores=is_tiled)
        evaluate = functools.partial(
            plan.evaluate, self.leaves, kernels, graph=segment.graph, new_region=regions
        )
        return Trace(evaluate, (state, inputs), backend, plan.blueprint.compiler)


def _fetched(segment: Segment, index: int, value: Any) -> Input:
    if value is None or isinstance(value, Static):
        return value
    return (
        Static(value)
        if index in segment.wants and may_be_static(value.shape, value.dtype)
        else value
    )


def narrowed(plan: Plan, place: int, result: Array) -> Array:
    """A concrete result in the type that JAX's 64-bit mode allows, provided that it fits."""
    dtype = jax.dtypes.canonicalize_dtype(result.dtype)
    if dtype == result.dtype:
        return result
    host = np.asarray(result)
    if dtype.kind in "iu" and (host.astype(dtype) != host).any():
        raise InputError(
            f"The output {plan.outputs[place]} has values that do not fit {dtype}. Turn on JAX's "
            "64-bit mode, with jax.config.update('jax_enable_x64', True), to receive them."
        )
    return host.astype(dtype)
