"""Applies the parity rule to what a caller got from some calls."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from numpy.typing import NDArray

from tfl2jax.errors import InputError
from tfl2jax.ir import Node
from tfl2jax.model.model import Model, plan_of
from tfl2jax.testing import probes, ties
from tfl2jax.testing.probed import Probed, Trace
from tfl2jax.testing.running import ONE_BY_ONE, Arrays, Call, Way
from tfl2jax.testing.sides import OtherModel, Runtime


class Verdict(NamedTuple):
    """For one call."""

    missed: Sequence[int]
    """The places of the outputs that are outside the tolerance."""
    ties: Sequence[Node] = ()
    """The near-tie that excuses each of them, if all are excused."""

    @property
    def ok(self) -> bool:
        return len(self.ties) == len(self.missed)


class Judge:
    """Holds the evidence on some calls. Inner tensors are fetched only when they are needed."""

    def __init__(
        self, model: Model, probed: Probed, other: Runtime | OtherModel, calls: Sequence[Call]
    ):
        self.model, self.probed, self.other, self.calls = model, probed, other, calls
        self.expected = [self._as_returned(outputs) for outputs in other.outputs(calls)]

    def _as_returned(self, outputs: Arrays) -> Arrays:
        return [self.probed.in_form_of(self.model, *pair) for pair in enumerate(outputs)]

    @functools.cached_property
    def theirs(self) -> list[Trace]:
        results = self.other.tensors(self.probed.inner, self.calls)
        return [dict(zip(self.probed.inner, arrays, strict=True)) for arrays in results]

    @functools.cached_property
    def alone(self) -> list[Trace]:
        """What our ops make of the other side's own operands."""
        return list(self.probed.alone(self.calls, self.theirs))

    @functools.cached_property
    def off_alone(self) -> list[set[int]]:
        """For each call, the tensors whose op is off by itself."""
        return list(map(self._off_alone, self.calls, self.alone, self.theirs))

    def _off_alone(self, call: Call, alone: Trace, theirs: Trace) -> set[int]:
        probed, other = self.probed, self.other
        off = {i for i in probed.inner if not probed.agrees(i, alone[i], theirs[i])}
        if not off or probed.kind == "integer" or not isinstance(other, Runtime):
            return off
        others = list(other.others_alone(call, theirs))
        for index in list(off):
            allowance = [trace[index] for trace in others if index in trace]
            if probed.agrees(index, alone[index], theirs[index], allowance.copy):
                off.remove(index)
        for node in {probed.writers[index] for index in off}:
            if _has_tie_inside(probed, other, node, call, alone):
                off.difference_update(node.outputs)
        return off

    @functools.cached_property
    def _other_outputs(self) -> list[Sequence[Arrays]]:
        return list(self.other.other_outputs(self.calls)) if isinstance(self.other, Runtime) else []

    def shaped(self, way: Way, results: Sequence[Arrays]) -> list[Arrays]:
        pairs = zip(results, self.expected, strict=True)
        return [list(map(way.shaped, outputs, expected)) for outputs, expected in pairs]

    def verdicts(self, way: Way, results: Sequence[Arrays]) -> list[Verdict]:
        """On the results that `way` gave for the calls, without any probe."""
        results = self.shaped(way, results)
        verdicts = [Verdict(self._missed(*pair)) for pair in enumerate(results)]
        if all(verdict.ok for verdict in verdicts) or not self._may_tie:
            return verdicts
        for shown in self.probed.choices_of_probes():
            pending = [n for n, v in enumerate(verdicts) if not v.ok and self._ops_agree(n)]
            for sample, trace, found in self._chains(way, shown, pending):
                missed = verdicts[sample].missed
                causes = [found.get(self.probed.outputs[place]) for place in missed]
                if all(causes) and self._reproduces(sample, trace, results[sample]):
                    verdicts[sample] = Verdict(missed, list(filter(None, causes)))
        return verdicts

    def _missed(self, sample: int, outputs: Arrays) -> list[int]:
        def agrees(place: int) -> bool:
            def others() -> list[NDArray[Any]]:
                return [results[sample][place] for results in self._other_outputs]

            index = self.probed.outputs[place]
            return self.probed.agrees(index, outputs[place], self.expected[sample][place], others)

        return [place for place in range(len(outputs)) if not agrees(place)]

    @property
    def _may_tie(self) -> bool:
        """Arithmetic without rounding is apart from the rest by design, not by chance."""
        is_real = isinstance(self.other, OtherModel) and self.other.is_real
        is_real |= plan_of(self.model).blueprint.is_real
        return self.probed.kind != "integer" and not is_real

    def _ops_agree(self, sample: int) -> bool:
        first = 0 if self.probed.is_streaming else sample
        return not any(self.off_alone[first : sample + 1])

    def _chains(
        self, way: Way, shown: Sequence[int], samples: Sequence[int]
    ) -> Iterator[tuple[int, Trace, dict[int | str, Node]]]:
        """Some samples through our own ops, with the near-ties between those and theirs."""
        if not samples:
            return
        try:
            seen = self.probed.traces(way, self.calls, shown)
        except InputError:
            return  # Inner shapes that depend on the data cannot be stacked.
        seen = [
            {index: way.shaped(x, theirs[index]) for index, x in trace.items()}
            for trace, theirs in zip(seen, self.theirs, strict=True)
        ]
        starts = [0] if self.probed.is_streaming else samples
        for start in starts:
            run = slice(start, 1 + (samples[-1] if self.probed.is_streaming else start))
            traces = list(self.probed.chained(self.calls[run], seen[run], self.alone[run]))
            steps = zip(traces, self.theirs[run], self.alone[run], strict=False)
            found = ties.near_ties(self.probed, steps)
            chains = zip(itertools.count(start), traces, found)
            yield from (chain for chain in chains if chain[0] in samples)

    def _reproduces(self, sample: int, trace: Trace, outputs: Arrays) -> bool:
        """An output that no op writes is an input or a constant, and so is as they have it."""
        pairs = zip(self.probed.outputs, self.expected[sample], strict=True)
        chained = self._as_returned([trace.get(index, theirs) for index, theirs in pairs])
        return all(map(self.probed.agrees, self.probed.outputs, outputs, chained))


def _has_tie_inside(probed: Probed, other: Runtime, node: Node, call: Call, alone: Trace) -> bool:
    """The same rule, for a node whose subgraph holds the near-tie. `alone` has its results."""
    is_control_flow = node.op in ("WHILE", "IF", "STABLEHLO_COMPOSITE")
    if not is_control_flow or node not in probed.deciders or probed.model.stateful:
        return False

    def ask(index: int, operands: Arrays) -> Arrays:
        return other.call(probes.entered_at(probed.module, index), operands)

    (operands,) = other.tensors(list(node.operands), [call])
    index, calls = _inner_calls(node, operands, ask)
    if not calls:
        return False
    model = probed.variant(probes.entered_at(probed.module, index), probed.arithmetic, 0)
    body = Probed(model)
    judge = Judge(model, body, Runtime(body, other.oracle, other.kernels), calls)
    if any(judge.off_alone):
        return False
    theirs = [
        dict(zip(body.graph.inputs, inputs, strict=True)) | trace
        for inputs, trace in zip(calls, judge.theirs, strict=True)
    ]
    for shown in body.choices_of_probes():
        traces = list(_iterated(judge, shown, calls[0]))
        if len(traces) < len(calls):
            continue
        results = zip(node.outputs, body.outputs, strict=True)
        if all(probed.agrees(i, alone[i], traces[-1][j]) for i, j in results if i in alone):
            return any(ties.near_ties(body, zip(traces, theirs, judge.alone, strict=True)))
    return False


def _iterated(judge: Judge, shown: Sequence[int], operands: Arrays) -> Iterator[Trace]:
    """A subgraph through our own ops, as often as they ran it, each time on its last results."""
    body = judge.probed
    for guess, expected in zip(judge.alone, judge.expected, strict=True):
        seen = body.traces(ONE_BY_ONE, [operands], shown)
        trace = next(body.chained([operands], seen, [guess]), None)
        if trace is None:
            return
        constants = dict(zip(body.outputs, expected, strict=True))
        trace = constants | dict(zip(body.graph.inputs, operands, strict=True)) | trace
        yield trace
        operands = [trace[index] for index in body.outputs]


def _inner_calls(
    node: Node, operands: Arrays, ask: Callable[[int, Arrays], Arrays]
) -> tuple[int, list[Arrays]]:
    """The subgraph that a node runs, and its inputs each time."""
    subgraphs = list(node.subgraphs)
    if node.op == "IF":
        return subgraphs[not operands[0].all()], [operands[1:]]
    if node.op != "WHILE":
        return subgraphs[0], [operands]
    (condition, body), calls = subgraphs, []
    while ask(condition, operands)[0].all():
        calls.append(operands)
        operands = ask(body, operands)
    return body, calls
