"""Compares a model with another runtime, another arithmetic, or recorded outputs."""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from tfl2jax import formats
from tfl2jax.errors import InputError
from tfl2jax.ir import Module, Tensor, TensorId
from tfl2jax.model import arguments, blueprint
from tfl2jax.model.datasets import Samples
from tfl2jax.model.files import Source
from tfl2jax.model.keys import look_up
from tfl2jax.model.load import load
from tfl2jax.model.model import Model
from tfl2jax.model.plan import Plan
from tfl2jax.quant import Encoding
from tfl2jax.testing import parity, probes, samples
from tfl2jax.testing.oracle import Oracle, OracleError
from tfl2jax.testing.report import Report, Row, Tally

Arrays = Sequence[NDArray[Any]]
Call = Sequence[NDArray[Any] | None]

_RUNTIMES = {
    "reference": "LiteRT's reference kernels",
    "optimized": "LiteRT's optimized kernels",
    "xnnpack": "LiteRT with XNNPACK",
    "micro": "TFLite Micro",
}
_CALLS_AT_A_TIME = 8


def compare(
    model_or_source: Model | Source,
    *inputs: Any,
    expected: Any = None,
    against: str | Model | None = None,
    **load_options: Any,
) -> Report:
    """Compares the outputs, by the parity rule, and every inner tensor that the other side shows.

    Args:
        model_or_source: A model, or what `load` takes, with `load_options`.
        inputs: Samples along axis 0, as for `predict`, or steps for a streaming model. By default,
            seeded ones.
        expected: Outputs that were recorded elsewhere. No runtime is needed then.
        against: Another arithmetic of tfl2jax's own, or another model with the same graph. By
            default, the runtime that matches the model's arithmetic, in a child process.
    """
    if isinstance(model_or_source, Model) and load_options:
        raise InputError(f"The model is loaded already, so {list(load_options)} cannot apply.")
    model = (
        model_or_source
        if isinstance(model_or_source, Model)
        else load(model_or_source, **load_options)
    )
    plan = model._plan
    if expected is not None and not inputs:
        raise InputError("expected= needs the inputs for which those outputs were recorded.")
    inputs = inputs or tuple(samples.seeded(model.inputs, 20 if plan.is_streaming else 4))
    data = Samples(plan, arguments.bind(plan, inputs, {}))
    if not data.count:
        raise InputError("There are no samples to compare.")
    if expected is not None:
        return _with_recorded(model, data.read(0, data.count), expected)
    with Oracle() as oracle:
        comparison = _Comparison(
            model, against or ("reference" if plan.blueprint.is_real else oracle)
        )
        size = data.count if plan.is_streaming else _CALLS_AT_A_TIME
        for start in range(0, data.count, size):
            comparison.add(_calls(data.read(start, start + size)))
    return comparison.report()


def assert_parity(model_or_source: Model | Source, *inputs: Any, **options: Any) -> Report:
    """`compare`, but a mismatch raises `AssertionError`."""
    if not (report := compare(model_or_source, *inputs, **options)).ok:
        raise AssertionError(repr(report))
    return report


def _calls(batch: Call) -> list[Call]:
    count = max(len(x) for x in batch if x is not None)
    return [[None if x is None else x[index, ...] for x in batch] for index in range(count)]


def _in_form(value: NDArray[Any], tensor: Tensor, dtype: np.dtype[Any]) -> NDArray[Any]:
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


def _in_steps(value: NDArray[Any], tensor: Tensor) -> NDArray[Any]:
    if not tensor.is_quantized:
        return value
    encoding = Encoding.of(tensor)
    if value.dtype.kind == "f":
        return np.asarray(value / encoding.along(encoding.scale, value, np.float64))
    return np.asarray(value - encoding.along(encoding.zero_point, value, np.int64))


def _run(model: Model, calls: Sequence[Call]) -> Iterator[Arrays]:
    """Each call's outputs. Inputs may be codes or real values, and are never taken for a batch."""
    plan = model._plan
    state = model.init_state() if plan.is_streaming else None
    tensors = plan.blueprint.stored.graphs[plan.graph.index].tensors
    for call in calls:
        values = [
            x if x is None else _in_form(x, tensors[s.index], s.dtype)
            for x, s in zip(call, plan.inputs, strict=True)
        ]
        with jax.enable_x64(True):
            results, state, _ = model._runner.call(
                state, arguments.inputs_of_call(plan, values, {})
            )
        yield list(map(np.asarray, results))


def _with_recorded(model: Model, batch: Call, expected: Any) -> Report:
    calls, specs, plan = _calls(batch), model.outputs, model._plan
    if isinstance(expected, Mapping):
        by_place = {look_up(plan.output_names, name, "output"): x for name, x in expected.items()}
        expected = [by_place[place] for place in sorted(by_place)]
    recorded = list(
        map(np.asarray, expected if len(specs) > 1 or isinstance(expected, tuple) else [expected])
    )
    if len(recorded) != len(specs):
        raise InputError(f"expected= needs {len(specs)} outputs, but has {len(recorded)}.")
    graph, is_exact = (
        plan.blueprint.stored.graphs[plan.graph.index],
        probes.kind_of(model) == "integer",
    )
    tallies, failing = [Tally() for _ in specs], set()
    for sample, results in enumerate(_run(model, calls)):
        for spec, tally, ours, whole in zip(specs, tallies, results, recorded, strict=True):
            if whole.size != ours.size * len(calls):
                raise InputError(
                    f"expected= has {list(whole.shape)} for {spec}, not {len(calls)} samples."
                )
            theirs = whole.reshape(len(calls), *ours.shape)[sample, ...]
            theirs = (
                theirs.astype(ours.dtype) if theirs.dtype.kind == ours.dtype.kind == "f" else theirs
            )
            ok = parity.gap(ours, theirs) == 0 if is_exact else parity.agrees(ours, theirs)
            tensor = graph.tensors[spec.index]
            tally.add(_in_steps(ours, tensor), _in_steps(theirs, tensor), ok)
            failing |= set() if ok else {sample}
    writers = {index: (node.op, node.index) for node in graph.nodes for index in node.outputs}
    rows = (
        Row(
            spec.key,
            *writers.get(spec.index, ("", -1)),
            t.ok,
            t.largest,
            t.snr,
            None,
            None,
            None,
            None,
        )
        for spec, t in zip(specs, tallies, strict=True)
    )
    return Report("the recorded outputs", len(calls), tuple(sorted(failing)), tuple(rows))


class _Comparison:
    def __init__(self, model: Model, other: Oracle | str | Model):
        plan = model._plan
        self.module, self.entry = model._stored_module(), plan.graph.index
        self.stored, self.arithmetic = self.module.graphs[self.entry], plan.blueprint.arithmetic
        self.model, self.other = model._sibling(float_io=False), other
        running = {node.index for node in self.model._plan.graph.nodes}
        self.writers = {
            i: n for i, n in probes.observable(self.stored).items() if n.index in running
        }
        self.inner, self.outputs = list(self.writers), [spec.index for spec in model.outputs]
        self.kind = probes.kind_of(self.model)
        self.whole = self.model.select([*self.inner, *self.outputs])
        self.alone = self._variant(
            probes.isolated(self.module, self.entry, self.inner), self.arithmetic
        )
        self.tallies: dict[tuple[int, bool], Tally] = defaultdict(Tally)
        self.saturated: dict[int, list[float]] = defaultdict(list)
        self.runtime, self.count, self.failing = self.arithmetic, 0, list[int]()
        if isinstance(other, str):
            self.other = self._variant(self.module, other)
        if isinstance(self.other, Model):
            self.other = self.other._sibling(float_io=False).select([*self.inner, *self.outputs])

    def _variant(self, module: Module, arithmetic: str) -> Model:
        plan = self.model._plan
        shared, weights = blueprint.split(
            plan.blueprint.name, module, arithmetic, plan.blueprint.custom_ops
        )
        outputs = tuple(
            module.graphs[self.entry].outputs if module is not self.module else self.outputs
        )
        return Model(
            Plan(shared, replace(plan.settings, outputs=outputs, strict_shapes=False)), weights
        )

    def _ask(self, runtime: str, tensors: Sequence[int], calls: Sequence[Call]) -> list[Arrays]:
        assert isinstance(self.other, Oracle)
        plan = self.model._plan
        if self.module.dialect != "tflite":
            raise OracleError(
                "LiteRT does not run Circle. Pass expected=, or against='fake_quant'."
            )
        coded = [
            [
                x if x is None else _in_form(x, self.stored.tensors[s.index], s.dtype)
                for x, s in zip(call, plan.inputs, strict=True)
            ]
            for call in calls
        ]
        file = formats.write(probes.exposed(self.module, self.entry, tensors))
        signature = plan.signature.name if self.entry else None
        return list(
            self.other.run(
                file, coded, runtime=runtime, signature=signature, keep_state=plan.is_streaming
            )
        )

    def _theirs(self, calls: Sequence[Call]) -> list[Arrays]:
        """For each call, the inner tensors and then the outputs."""
        if isinstance(self.other, Model):
            return list(_run(self.other, calls))
        # Where the reference kernels refuse a file, the oracle is the kernel set that runs it.
        candidates = (
            ["reference", "optimized", "xnnpack"] if self.runtime == "reference" else [self.runtime]
        )
        errors = []
        for self.runtime in candidates:
            try:
                outputs = self._ask(self.runtime, self.outputs, calls)
            except OracleError as error:
                errors.append(error)
            else:
                inner = (
                    self._ask(self.runtime, self.inner, calls) if self.inner else [[]] * len(calls)
                )
                return [[*a, *b] for a, b in zip(inner, outputs, strict=True)]
        raise errors[0]

    def add(self, calls: Sequence[Call]) -> None:
        @functools.cache
        def other_kernel_sets() -> list[list[Arrays]]:
            found = []
            for runtime in (
                ("optimized", "xnnpack")
                if isinstance(self.other, Oracle) and self.kind == "float"
                else ()
            ):
                with contextlib.suppress(OracleError):
                    found.append(self._ask(runtime, self.outputs, calls))
            return found

        theirs, split = self._theirs(calls), len(self.inner)
        fed = [[*call, *tensors[:split]] for call, tensors in zip(calls, theirs, strict=True)]
        runs = zip(
            theirs,
            _run(self.model, calls),
            _run(self.whole, calls),
            _run(self.alone, fed),
            strict=True,
        )
        for call, (expected, outputs, inner, alone) in enumerate(runs):
            self._tally(inner, expected, is_alone=False)
            each_op_agrees = self._tally(alone, expected, is_alone=True)
            agrees = all(
                self._agrees(
                    index,
                    ours,
                    wanted,
                    lambda p=place, c=call: [o[c][p] for o in other_kernel_sets()],
                )
                for place, (index, ours, wanted) in enumerate(
                    zip(self.outputs, outputs, expected[split:], strict=True)
                )
            )
            if not (agrees or (self.kind == "mixed" and each_op_agrees)):
                self.failing.append(self.count + call)
        self.count += len(calls)

    def _agrees(
        self, index: int, ours: NDArray[Any], theirs: NDArray[Any], others: Any = tuple
    ) -> bool:
        tensor = self.stored.tensors[index]
        if ours.dtype != theirs.dtype and tensor.is_quantized:  # One side is real, the other codes.
            return parity.gap(_in_steps(ours, tensor), _in_steps(theirs, tensor)) <= 0.501
        return (
            parity.gap(ours, theirs) == 0
            if self.kind == "integer"
            else parity.agrees(ours, theirs, others)
        )

    def _tally(self, actual: Arrays, expected: Arrays, *, is_alone: bool) -> bool:
        verdicts = []
        for index, ours, theirs in zip(self.inner, actual, expected, strict=False):
            tensor = self.stored.tensors[index]
            verdicts.append(ok := self._agrees(index, ours, theirs))
            self.tallies[index, is_alone].add(
                _in_steps(ours, tensor), _in_steps(theirs, tensor), ok
            )
            if tensor.is_quantized and ours.size and not is_alone:
                codes = _in_form(ours, tensor, tensor.dtype)
                self.saturated[index].append(
                    float(np.isin(codes, Encoding.of(tensor).limits()).mean())
                )
        return all(verdicts)

    def report(self) -> Report:
        def row(index: int) -> Row:
            key, node = (
                self.model._plan.blueprint.keys[TensorId(self.entry, index)],
                self.writers[index],
            )
            whole, alone = self.tallies[index, False], self.tallies[index, True]
            saturation = float(np.mean(self.saturated[index])) if index in self.saturated else None
            return Row(
                key,
                node.op,
                node.index,
                whole.ok,
                whole.largest,
                whole.snr,
                saturation,
                alone.ok,
                alone.largest,
                alone.snr,
            )

        other = self.other
        against = (
            f"{other._plan.blueprint.arithmetic!r} arithmetic"
            if isinstance(other, Model)
            else _RUNTIMES[self.runtime]
        )
        return Report(against, self.count, tuple(self.failing), tuple(map(row, self.inner)))
