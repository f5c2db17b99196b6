"""Compares a model with a runtime or another model, tensor by tensor."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tfl2jax.api.model import Model, plan_of
from tfl2jax.errors import UnsupportedError
from tfl2jax.ir import Node
from tfl2jax.quant import Encoding
from tfl2jax.testing.findings import Findings
from tfl2jax.testing.judging import Judge, Verdict
from tfl2jax.testing.oracle import Oracle
from tfl2jax.testing.parity import NO_TOLERANCE, Tolerance
from tfl2jax.testing.probed import Probed
from tfl2jax.testing.report import NearTie, Report, Row, Tally
from tfl2jax.testing.running import ONE_BY_ONE, Arrays, Call, Way, in_every_way, in_form, in_steps
from tfl2jax.testing.sides import OtherModel, Runtime


class Comparison:
    """Judges a model's outputs, and sums up every tensor's errors."""

    def __init__(
        self, model: Model, other: Oracle | str | Model, tolerance: Tolerance = NO_TOLERANCE
    ):
        if any(isinstance(x, Model) and plan_of(x).settings.carry for x in (model, other)):
            raise UnsupportedError(
                "A comparison of inner tensors needs the file's own inputs. Load the model without "
                "carry=, and pass its state as inputs. For the outputs alone, pass expected=."
            )
        self.model, self.probed = model, Probed(model, tolerance)
        self.other = (
            Runtime(self.probed, other, self.probed.arithmetic)
            if isinstance(other, Oracle)
            else OtherModel(self.probed, other)
        )
        self.findings = Findings(model, tolerance)
        self.near_ties = list[NearTie]()
        self.together, self.alone = defaultdict[int, Tally](Tally), defaultdict[int, Tally](Tally)
        self.saturated = defaultdict[int, list[float]](list)

    def add(self, calls: Sequence[Call]) -> None:
        """Runs the model in every way, with its inner tensors shown, and with each op by itself."""
        judge = Judge(self.model, self.probed, self.other, calls)
        self._tally_inner(judge)
        self._judge(judge, {way: [x] for way, x in in_every_way(self.model, calls).items()})

    def add_results(
        self, calls: Sequence[Call], results: Mapping[Way, Sequence[Sequence[Arrays]]]
    ) -> None:
        """Judges results that the caller has, from any number of runs in each way."""
        judge = Judge(self.model, self.probed, self.other, calls)
        self._judge(judge, results)
        if self.findings.failures:
            self._tally_inner(judge)

    def _judge(self, judge: Judge, results: Mapping[Way, Sequence[Sequence[Arrays]]]) -> None:
        for way, runs in results.items():
            for run in runs:
                cases = judge.verdicts(way, run), judge.shaped(way, run), judge.expected
                for call, case in enumerate(zip(*cases, strict=True)):
                    self._record(way, call, *case)
        self.findings.count += len(judge.calls)

    def _record(
        self, way: Way, call: int, verdict: Verdict, outputs: Arrays, expected: Arrays
    ) -> None:
        for place, index in enumerate(self.probed.outputs):
            ok = place not in verdict.missed
            self._add(self.together[index], index, outputs[place], expected[place], ok)
        sample, indices = self.findings.count + call, self.probed.outputs
        ours, theirs = (dict(zip(indices, side, strict=True)) for side in (outputs, expected))
        off = [] if verdict.ok else [indices[place] for place in verdict.missed]
        self.findings.add(call, way.name, ours, theirs, off)
        for place, node in zip(verdict.missed, verdict.ties, strict=False):
            index, final = self.probed.outputs[place], Tally()
            self._add(final, index, outputs[place], expected[place], False)
            figures = self.probed.key(index), final.largest, final.snr
            self.near_ties.append(NearTie(sample, *self._named(node.outputs[0], node), *figures))

    def _tally_inner(self, judge: Judge) -> None:
        probed = self.probed
        shown = probed.traces(ONE_BY_ONE, judge.calls, probed.inner)
        calls = zip(shown, judge.theirs, judge.alone, judge.off_alone, strict=True)
        for ours, theirs, alone, off_alone in calls:
            for index, x in ours.items():
                wanted, tensor = theirs[index], probed.graph.tensors[index]
                self._add(self.alone[index], index, alone[index], wanted, index not in off_alone)
                if index not in probed.outputs:  # Those count as the caller gets them.
                    ok = probed.agrees(index, x, wanted)
                    self._add(self.together[index], index, x, wanted, ok)
                if tensor.is_quantized and x.size:
                    codes, ends = in_form(x, tensor, tensor.dtype), Encoding.of(tensor).limits()
                    self.saturated[index].append(float(np.isin(codes, ends).mean()))

    def _add(
        self, tally: Tally, index: int, ours: NDArray[Any], theirs: NDArray[Any], ok: bool
    ) -> None:
        tensor = self.probed.graph.tensors[index]
        tally.add(in_steps(ours, tensor), in_steps(theirs, tensor), ok)

    def _named(self, index: int, node: Node) -> tuple[str, str, int]:
        return self.probed.key(index), node.op, node.index

    def _row(self, index: int) -> Row:
        whole, alone = self.together[index], self.alone[index]
        saturation = float(np.mean(self.saturated[index])) if index in self.saturated else None
        figures = whole.ok, whole.largest, whole.snr, saturation, alone.ok, alone.largest, alone.snr
        tensor, op, node = self._named(index, self.probed.writers[index])
        return Row(tensor, op, node, *figures)

    def report(self) -> Report:
        rows = tuple(self._row(index) for index in self.probed.inner if index in self.alone)
        report = self.findings.report(self.other.name, rows)
        worst = {tie.sample: tie for tie in sorted(self.near_ties, key=lambda tie: -tie.snr)}
        ties = tuple(worst[sample] for sample in sorted(worst.keys() - report.failing_samples))
        return replace(report, near_ties=ties, versions={**report.versions, **self.other.versions})
