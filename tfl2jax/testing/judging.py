"""Applies the parity rule to what a caller got from some calls."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from numpy.typing import NDArray

from tfl2jax.api.model import Model, plan_of
from tfl2jax.errors import InputError
from tfl2jax.ir import Node
from tfl2jax.testing import probes, ties
from tfl2jax.testing.probed import Probed, Trace
from tfl2jax.testing.running import ONE_BY_ONE, Arrays, Call, Way
from tfl2jax.testing.sides import OtherModel, Runtime

_CONTROL_FLOW = "WHILE", "IF", "STABLEHLO_COMPOSITE"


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
        off = list(map(self._off_alone, self.calls, self.alone, self.theirs))
        if isinstance(self.other, Runtime) and not self.model.stateful:
            for node in self.probed.deciders:
                samples = [n for n, tensors in enumerate(off) if tensors & {*node.outputs}]
                if samples and node.op in _CONTROL_FLOW:
                    for sample in _Inside(self, self.other, node).with_ties(samples):
                        off[sample].difference_update(node.outputs)
        return off

    def _off_alone(self, call: Call, alone: Trace, theirs: Trace) -> set[int]:
        probed, other = self.probed, self.other
        off = {i for i in probed.inner if not probed.agrees(i, alone[i], theirs[i])}
        if not isinstance(other, Runtime) or probed.kind == "integer":
            return off
        if plain := set(filter(other.has_allowance, off)):
            others = list(other.others_alone(call, theirs))
            for index in plain:
                allowance = [trace[index] for trace in others]
                if probed.agrees(index, alone[index], theirs[index], allowance.copy):
                    off.remove(index)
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


class _Inside:
    """The same rule for a node that is off by itself, because its subgraph may hold the tie."""

    def __init__(self, outer: Judge, runtime: Runtime, node: Node):
        self.outer, self.runtime, self.node = outer, runtime, node

    def with_ties(self, samples: Sequence[int]) -> Iterator[int]:
        node, outer = self.node, self.outer
        operands = self.runtime.tensors(list(node.operands), [outer.calls[n] for n in samples])
        starts: dict[int, dict[int, Arrays]] = defaultdict(dict)
        for sample, arrays in zip(samples, operands, strict=True):
            if node.op == "IF":
                starts[[*node.subgraphs][not arrays[0].all()]][sample] = arrays[1:]
            elif node.op != "WHILE" or self._goes_on(arrays):
                starts[[*node.subgraphs][-1]][sample] = arrays
        for index, pending in starts.items():
            module = probes.entered_at(outer.probed.module, index)
            body = Probed(outer.probed.variant(module, outer.probed.arithmetic, 0))
            for shown in reversed(body.choices_of_probes()):
                for sample, results in self._after_ties(body, shown, dict(pending)):
                    own = outer.alone[sample]
                    pairs = zip(node.outputs, results, strict=True)
                    if all(outer.probed.agrees(i, own[i], x) for i, x in pairs if i in own):
                        del pending[sample]
                        yield sample

    def _after_ties(
        self, body: Probed, shown: Sequence[int], theirs: dict[int, Arrays]
    ) -> Iterator[tuple[int, Arrays]]:
        """The results of our ops in a chain, for samples where all agree and one meets a tie.

        The samples go round by round, since each round may need a program of its own.
        """
        runtime = Runtime(body, self.runtime.oracle, self.runtime.kernels)
        ours, tied = dict(theirs), set()
        while theirs:
            judge = Judge(body.model, body, runtime, list(theirs.values()))
            for place, sample in enumerate(list(theirs)):
                given = dict(zip(body.graph.inputs, theirs.pop(sample), strict=True))
                seen = body.traces(ONE_BY_ONE, [ours[sample]], shown)
                trace = next(body.chained([ours[sample]], seen, [judge.alone[place]]), None)
                if trace is None or judge.off_alone[place]:
                    continue
                trace |= dict(zip(body.graph.inputs, ours[sample], strict=True))
                step = trace, given | judge.theirs[place], judge.alone[place]
                if any(ties.near_ties(body, [step])):
                    tied.add(sample)
                outputs = zip(body.outputs, judge.expected[place], strict=True)
                ours[sample] = [trace.get(index, constant) for index, constant in outputs]
                if self._goes_on(judge.expected[place]):
                    theirs[sample] = judge.expected[place]
                elif sample in tied:
                    yield sample, ours[sample]

    def _goes_on(self, operands: Arrays) -> bool:
        if self.node.op != "WHILE":
            return False
        condition = probes.entered_at(self.outer.probed.module, next(self.node.subgraphs))
        return bool(self.runtime.call(condition, operands)[0].all())
