"""Compares a model with a runtime or another model, tensor by tensor."""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tfl2jax import formats
from tfl2jax.ir import Module, Node, TensorId
from tfl2jax.model import blueprint
from tfl2jax.model.model import Model
from tfl2jax.model.plan import Plan
from tfl2jax.quant import Encoding
from tfl2jax.testing import parity, probes
from tfl2jax.testing.oracle import Oracle, OracleError
from tfl2jax.testing.report import Report, Row, Tally
from tfl2jax.testing.running import Arrays, Call, in_form, in_forms_of, in_steps, run

_RUNTIMES = {
    "reference": "LiteRT's reference kernels",
    "optimized": "LiteRT's optimized kernels",
    "xnnpack": "LiteRT with XNNPACK",
    "micro": "TFLite Micro",
}
_OTHER_KERNEL_SETS = "optimized", "xnnpack"


class Comparison:
    """Runs the model as it is, with its inner tensors shown, and with each op by itself."""

    def __init__(self, model: Model, other: Oracle | str | Model):
        plan = model._plan
        self.module, self.entry = model._stored_module(), plan.graph.index
        self.stored, self.runtime = self.module.graphs[self.entry], plan.blueprint.arithmetic
        self.model = model._sibling(float_io=False)
        running = {node.index for node in self.model._plan.graph.nodes}
        observable = probes.observable(self.stored)
        self.writers = {i: node for i, node in observable.items() if node.index in running}
        self.inner, self.outputs = list(self.writers), [spec.index for spec in model.outputs]
        self.kind = probes.kind_of(self.model)
        self.whole = self.model.select([*self.inner, *self.outputs])
        self.alone = self._variant(
            probes.isolated(self.module, self.entry, self.inner), self.runtime, self.entry
        )
        self.tallies: dict[tuple[int, bool], Tally] = defaultdict(Tally)
        self.saturated: dict[int, list[float]] = defaultdict(list)
        self.count, self.failing = 0, list[int]()
        if isinstance(other, str):
            other = self._variant(
                probes.exposed(self.module, self.entry, self.outputs), other, self.entry
            )
        if isinstance(other, Model):
            other = other._sibling(float_io=False).select([*self.inner, *self.outputs])
        self.other = other

    def _variant(self, module: Module, arithmetic: str, entry: int) -> Model:
        own, settings = self.model._plan.blueprint, self.model._plan.settings
        shared, weights = blueprint.split(own.name, module, arithmetic, own.custom_ops)
        signature, outputs = settings.signature if entry else None, module.graphs[entry].outputs
        settings = replace(settings, signature=signature, outputs=outputs, strict_shapes=False)
        return Model(Plan(shared, settings), weights)

    def _ask(self, runtime: str, tensors: Sequence[int], calls: Sequence[Call]) -> Sequence[Arrays]:
        assert isinstance(self.other, Oracle)
        if self.module.dialect != "tflite":
            raise OracleError("LiteRT does not run Circle. Pass expected= or against='fake_quant'.")
        if not tensors:
            return [[]] * len(calls)
        plan = self.model._plan
        return self.other.run(
            formats.write(probes.exposed(self.module, self.entry, tensors)),
            [in_forms_of(self.model, call) for call in calls],
            runtime=runtime,
            signature=plan.signature.name if self.entry else None,
            keep_state=plan.is_streaming,
        )

    def _theirs(self, calls: Sequence[Call]) -> list[Arrays]:
        """For each call, the inner tensors and then the outputs."""
        if isinstance(self.other, Model):
            return list(run(self.other, calls))
        # Where the reference kernels refuse a file, the oracle is the kernel set that runs it.
        errors, fallbacks = [], _OTHER_KERNEL_SETS if self.runtime == "reference" else ()
        for runtime in (self.runtime, *fallbacks):
            try:
                outputs = self._ask(runtime, self.outputs, calls)
            except OracleError as error:
                errors.append(error)
            else:
                self.runtime, inner = runtime, self._ask(runtime, self.inner, calls)
                return [[*a, *b] for a, b in zip(inner, outputs, strict=True)]
        raise errors[0]

    def _others(self, calls: Sequence[Call], index: int) -> Iterator[NDArray[Any]]:
        """An output by LiteRT's other kernel sets, whose gap is the allowance of a float graph."""
        if isinstance(self.other, Oracle) and self.kind == "float":
            for runtime in _OTHER_KERNEL_SETS:
                with contextlib.suppress(OracleError):
                    yield self._ask(runtime, [index], calls)[-1][0]

    def add(self, calls: Sequence[Call]) -> None:
        theirs, split = self._theirs(calls), len(self.inner)
        fed = [[*call, *tensors[:split]] for call, tensors in zip(calls, theirs, strict=True)]
        runs = run(self.model, calls), run(self.whole, calls), run(self.alone, fed)
        for place, (expected, outputs, inner, alone) in enumerate(zip(theirs, *runs, strict=True)):
            so_far = calls[0 if self.model._plan.is_streaming else place : place + 1]
            self._tally(inner, expected)
            each_op_agrees = self._tally_alone(alone, expected, calls[place])
            agrees = all(
                self._agrees(index, ours, wanted, functools.partial(self._others, so_far, index))
                for index, ours, wanted in zip(self.outputs, outputs, expected[split:], strict=True)
            )
            if not (agrees or (self.kind == "mixed" and each_op_agrees)):
                self.failing.append(self.count + place)
        self.count += len(calls)

    def _agrees(
        self, index: int, ours: NDArray[Any], theirs: NDArray[Any], others: Any = tuple
    ) -> bool:
        tensor = self.stored.tensors[index]
        if ours.dtype != theirs.dtype and tensor.is_quantized:  # One side is real, the other codes.
            return parity.gap(in_steps(ours, tensor), in_steps(theirs, tensor)) <= 0.501
        if self.kind == "integer":
            return parity.gap(ours, theirs) == 0
        return parity.agrees(ours, theirs, others)

    def _tally(self, actual: Arrays, expected: Arrays) -> None:
        for index, ours, theirs in zip(self.inner, actual, expected, strict=False):
            tensor, ok = self.stored.tensors[index], self._agrees(index, ours, theirs)
            self.tallies[index, False].add(in_steps(ours, tensor), in_steps(theirs, tensor), ok)
            if tensor.is_quantized and ours.size:
                codes, ends = in_form(ours, tensor, tensor.dtype), Encoding.of(tensor).limits()
                self.saturated[index].append(float(np.isin(codes, ends).mean()))

    def _tally_alone(self, actual: Arrays, expected: Arrays, call: Call) -> bool:
        agrees_inside = functools.cache(functools.partial(self._agrees_inside, call))
        others = functools.cache(functools.partial(self._others_alone, call, expected))
        verdicts = []
        for place, (index, ours) in enumerate(zip(self.inner, actual, strict=True)):
            theirs = expected[place]
            tensor = self.stored.tensors[index]
            may_be_a_tie = ours.dtype.kind == "f" and ours.shape == theirs.shape
            ok = self._agrees(index, ours, theirs, lambda at=place: [x[at] for x in others()])
            ok = ok or (may_be_a_tie and agrees_inside(self.writers[index]))
            self.tallies[index, True].add(in_steps(ours, tensor), in_steps(theirs, tensor), ok)
            verdicts.append(ok)
        return all(verdicts)

    def _others_alone(self, call: Call, tensors: Arrays) -> list[Arrays]:
        """Each op by itself in LiteRT's other kernel sets, whose gap is a float op's allowance."""
        if not isinstance(self.other, Oracle) or self.entry or self.model.stateful:
            return []
        found = list[Arrays]()
        file = formats.write(probes.isolated(self.module, self.entry, self.inner))
        fed = [*in_forms_of(self.model, call), *tensors[: len(self.inner)]]
        for runtime in _OTHER_KERNEL_SETS:
            with contextlib.suppress(OracleError):
                found += self.other.run(file, [fed], runtime=runtime)
        writers = self.writers.values()
        # Hybrid ops round otherwise in each set, which is no allowance for a float's last bits.
        is_float = [
            not any(t and t.is_quantized for t in self.stored.tensors_of(n)[0]) for n in writers
        ]
        return [
            [x if plain else own for x, own, plain in zip(results, tensors, is_float, strict=False)]
            for results in found
        ]

    def _agrees_inside(self, call: Call, node: Node) -> bool:
        """A near-tie may also fall inside a subgraph, whose ops then have to agree one by one."""
        oracle = self.other
        if self.kind != "mixed" or self.model.stateful or not isinstance(oracle, Oracle):
            return False
        if node.op not in ("WHILE", "IF", "STABLEHLO_COMPOSITE"):
            return False

        def ask(index: int, operands: Arrays) -> Arrays:
            file = formats.write(probes.entered_at(self.module, index))
            return oracle.run(file, [operands], runtime=self.runtime)[0]

        (operands,) = self._ask(self.runtime, list(node.operands), [call])
        index, calls = _inner_calls(node, operands, ask)
        part = self._variant(probes.entered_at(self.module, index), self.runtime, 0)
        (comparison := Comparison(part, oracle)).add(calls)
        return bool(calls) and not comparison.failing

    def _row(self, index: int) -> Row:
        key, node = (
            self.model._plan.blueprint.keys[TensorId(self.entry, index)],
            self.writers[index],
        )
        whole, alone = self.tallies[index, False], self.tallies[index, True]
        saturation = float(np.mean(self.saturated[index])) if index in self.saturated else None
        figures = whole.ok, whole.largest, whole.snr, saturation, alone.ok, alone.largest, alone.snr
        return Row(key, node.op, node.index, *figures)

    def report(self) -> Report:
        if isinstance(self.other, Model):
            against = f"{self.other._plan.blueprint.arithmetic!r} arithmetic"
        else:
            against = _RUNTIMES[self.runtime]
        return Report(against, self.count, tuple(self.failing), tuple(map(self._row, self.inner)))


def _inner_calls(
    node: Node, operands: Arrays, ask: Callable[[int, Arrays], Arrays]
) -> tuple[int, list[Call]]:
    """The subgraph that a node runs, and its inputs each time."""
    subgraphs = list(node.subgraphs)
    if node.op == "IF":
        return subgraphs[not operands[0].all()], [operands[1:]]
    if node.op != "WHILE":
        return subgraphs[0], [operands]
    (condition, body), calls = subgraphs, list[Call]()
    while ask(condition, operands)[0].all():
        calls.append(operands)
        operands = ask(body, operands)
    return body, calls
