"""Runs one call on concrete arrays, and keeps the programs that it has built for its weights."""

import threading
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from tfl2jax.arrays import Array, is_text
from tfl2jax.errors import InputError, ValueNeededError
from tfl2jax.ir import Node
from tfl2jax.kernels import PORTABLE
from tfl2jax.model.memo import Memo, abstract, per_shapes
from tfl2jax.model.plan import Evaluation, Plan
from tfl2jax.model.static import Input, Static
from tfl2jax.ops.variables import State
from tfl2jax.passes import segments
from tfl2jax.passes.segments import Segment
from tfl2jax.passes.statics import may_be_static
from tfl2jax.runtime import buffers, sizing
from tfl2jax.runtime.programs import Loop, Program, Trace


class Direct:
    def __init__(self, plan: Plan, leaves: Sequence[Array]):
        self.plan, self._leaves, self.memo = plan, leaves, Memo()
        backend = plan.settings.backend
        self.device, self.devices, self.workers = backend.device, backend.devices, backend.workers
        self._whole = Segment(plan.graph)
        self._cutting = threading.Lock()
        self._cuts: segments.Cuts = dict.fromkeys(plan.on_host, True)
        self._segments = segments.split(plan.graph, self._cuts) if plan.has_strings else []

    def call(self, state: State | None, inputs: Sequence[Input]) -> Evaluation:
        """The graph is cut wherever a trace finds that it needs a value."""
        while True:
            cuts = self._cuts
            try:
                if cuts or self.plan.has_strings:
                    return self._call_in_segments(state, inputs)
                return self._call(self._whole, state, inputs)
            except ValueNeededError as error:
                is_forbidden = self.plan.settings.options["disable-tflite-runtime-fallback"]
                if is_forbidden or cuts.get(error.node):
                    raise
                self._cut(cuts, error.node)

    def on_device(self, results: Sequence[Array]) -> list[Array]:
        """Results as the caller gets them."""
        return [
            x if isinstance(x, jax.Array) or is_text(x) else buffers.put(x, self.device)
            for x in buffers.narrowed(self.plan, results)
        ]

    def shortcut(self, state: State | None, inputs: Sequence[Input]) -> Program | None:
        """The program of a call that has just run, if later ones like it need nothing but that."""
        if self._cuts or self.plan.has_strings or self.plan.needs_64_bits:
            return None
        trace = self._trace(self._whole, state, inputs)
        if not trace.faults:
            return trace.single
        return lambda *arguments: _unless_faulty(trace.single(*arguments), trace.faults)

    @per_shapes
    def loops(self, state: State | None, sample: Sequence[Input]) -> Sequence[Loop]:
        """Larger tiles come first. There is none where shapes depend on data, or keep changing."""
        try:
            self.plan.check_traceable()
            trace = self._trace(self._whole, state, sample)
        except ValueNeededError:
            return ()
        edges = sample, trace.results.results
        if state is None:
            sizes = sizing.for_samples(trace.jaxpr, edges, self.device)
        else:
            sizes = sizing.for_steps(edges) if abstract(trace.results.state) == state else []
        return [Loop(trace, each) for each in sizes]

    @per_shapes
    def _trace(self, segment: Segment, state: State | None, inputs: Sequence[Input]) -> Trace:
        return Trace(self.plan, self._leaves, segment.graph, state, inputs)

    def _cut(self, tried: segments.Cuts, node: Node) -> None:
        with self._cutting:
            if tried is self._cuts:  # Otherwise another thread has just cut.
                cuts = segments.with_cut(self.plan.graph, tried, node)
                self._segments = segments.split(self.plan.graph, cuts)
                self._cuts = cuts

    def _call_in_segments(self, state: State | None, inputs: Sequence[Input]) -> Evaluation:
        graph = self.plan.graph
        is_fresh = state is None and self.plan.stateful
        current = self.plan.initial_state(self._leaves) if is_fresh else state or {}
        values: dict[int, Any] = dict(zip(graph.inputs, inputs, strict=True))
        for segment in self._segments:
            operands = [_fetched(segment, i, values[i]) for i in segment.graph.inputs]
            results, after, _ = self._call(segment, current, operands)
            current = after or {}
            values.update(zip(segment.graph.outputs, results, strict=True))
        outputs = (values[index] for index in graph.outputs)
        results = [x.value if isinstance(x, Static) else x for x in outputs]
        return Evaluation(results, None if state is None else current, None)

    def _call(self, segment: Segment, state: State | None, inputs: Sequence[Input]) -> Evaluation:
        if segment.on_host:
            faults: list[str] = []
            state, inputs = jax.tree.map(np.asarray, (state, inputs))
            evaluation = self.plan.evaluate(
                self._leaves, PORTABLE, state, inputs, segment.graph, faults
            )
        else:
            trace = self._trace(segment, state, inputs)
            evaluation, faults = trace.single(state, inputs), trace.faults
        return _unless_faulty(evaluation, faults)


def _unless_faulty(evaluation: Evaluation, faults: Sequence[str]) -> Evaluation:
    if evaluation.fault is not None and (number := int(jax.device_get(evaluation.fault))):
        raise InputError(faults[number - 1])
    return evaluation


def _fetched(segment: Segment, index: int, value: Any) -> Input:
    if value is None or isinstance(value, Static):
        return value
    is_wanted = index in segment.wants and may_be_static(value.shape, value.dtype)
    return Static(value) if is_wanted else value
