"""Compares a model with tensors that were recorded elsewhere."""

import contextlib
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tfl2jax.api.model import Model, plan_of
from tfl2jax.errors import InputError
from tfl2jax.ir import Node
from tfl2jax.model.specs import TensorSpec
from tfl2jax.testing import dumps, parity
from tfl2jax.testing.findings import Findings
from tfl2jax.testing.probed import Probed, Trace
from tfl2jax.testing.recordings import as_path
from tfl2jax.testing.report import Report, Row, Tally
from tfl2jax.testing.running import ONE_BY_ONE, Arrays, Call, in_every_way, in_form, in_steps


class Recorded:
    """The model's outputs are the recorded tensors."""

    def __init__(self, model: Model, findings: Findings, tolerance: parity.Tolerance):
        self.model, self.findings = model, findings
        self.probed = Probed(model, tolerance, only_outputs=True)
        self.together, self.alone = defaultdict[int, Tally](Tally), defaultdict[int, Tally](Tally)

    def shaped(self, call: Call, count: int, values: Mapping[int, Any]) -> list[Trace]:
        """So many calls' tensors, from arrays or files that hold them one after another."""
        (shown,) = ONE_BY_ONE(self.model, [call])
        columns = {}
        for spec, like in zip(self.model.outputs, shown, strict=True):
            stored = plan_of(self.probed.model).outputs[self.probed.outputs.index(spec.index)]
            path = as_path(values[spec.index], may_be_text=spec.dtype.hasobject)
            given = values[spec.index]
            whole = dumps.read_dump(path, stored, like.size) if path else np.asarray(given)
            if whole.size != like.size * count:
                raise InputError(
                    f"{repr(str(path)) if path else 'expected='} has "
                    f"{dumps.counted(whole.size, stored)}, but {count} samples of {stored} have "
                    f"{dumps.counted(like.size * count, stored)}."
                )
            columns[spec.index] = _typed(whole, like.dtype, stored).reshape(count, *like.shape)
        return [{index: x[n, ...] for index, x in columns.items()} for n in range(count)]

    def add(
        self, calls: Sequence[Call], theirs: Sequence[Trace], judged: Collection[int] | None = None
    ) -> None:
        """Only the tensors that are `judged`, by default all, can make a sample fail."""
        results, is_any_off = in_every_way(self.model, calls), False
        for way, run in results.items():
            for n, (outputs, singly) in enumerate(zip(run, results[ONE_BY_ONE], strict=True)):
                ours = dict(zip(self.probed.outputs, map(way.shaped, outputs, singly), strict=True))
                missed = self._tally(self.together, ours, theirs[n])
                is_any_off |= bool(missed)
                failed = [index for index in missed if judged is None or index in judged]
                self.findings.add(n, way.name, ours, theirs[n], failed)
        self.findings.count += len(calls)
        if not is_any_off:
            self._tally_if_right(results[ONE_BY_ONE], theirs)
        elif any(map(self._has_recorded_operands, self.probed.writers.values())):
            with contextlib.suppress(InputError):  # A device may dump what no op can take.
                for ours, wanted in zip(self.probed.alone(calls, theirs), theirs, strict=True):
                    self._tally(self.alone, ours, wanted)

    def _tally_if_right(self, results: Sequence[Arrays], theirs: Sequence[Trace]) -> None:
        """Where all agree, our operands stand for theirs."""
        for outputs, wanted in zip(results, theirs, strict=True):
            self._tally(self.alone, dict(zip(self.probed.outputs, outputs, strict=True)), wanted)

    def agrees(self, calls: Sequence[Call], theirs: Sequence[Trace]) -> bool:
        """By single calls alone, and only until the first miss."""
        size = len(calls) if self.probed.is_streaming else 1
        for start in range(0, len(calls), size):
            for n, outputs in enumerate(ONE_BY_ONE(self.model, calls[start : start + size]), start):
                ours = dict(zip(self.probed.outputs, outputs, strict=True))
                if self._tally(defaultdict(Tally), ours, theirs[n]):
                    return False
        return True

    def _tally(self, tallies: Mapping[int, Tally], ours: Trace, theirs: Trace) -> list[int]:
        """The tensors that are off."""
        missed = []
        for index, x in ours.items():
            tensor, wanted = self.probed.graph.tensors[index], theirs[index]
            if tensor.is_quantized and x.dtype.kind == "f":
                wanted = in_form(wanted, tensor, x.dtype)
            ok = self.probed.agrees(index, x, wanted)
            tallies[index].add(in_steps(x, tensor), in_steps(wanted, tensor), ok)
            missed += [index] * (not ok)
        return missed

    def _has_recorded_operands(self, node: Node) -> bool:
        computed = self.probed.writers.keys() & node.operands
        is_recorded = {*computed, node.outputs[0]} <= {*self.probed.outputs}
        return is_recorded and not self.probed.is_streaming

    def report(self, against: str) -> Report:
        """In the order of computing."""
        writers = {index: node for node in self.probed.graph.nodes for index in node.outputs}

        def row(index: int) -> Row:
            tally, own, node = self.together[index], self.alone.get(index), writers.get(index)
            op, number = (node.op, node.index) if node else ("", -1)
            is_known = node and self._has_recorded_operands(node)
            alone = (own.ok, own.largest, own.snr) if own and is_known else (None,) * 3
            figures = tally.ok, tally.largest, tally.snr, None
            return Row(self.probed.key(index), op, number, *figures, *alone)

        given = [index for index in self.together if index not in writers]
        rows = map(row, [*given, *(index for index in writers if index in self.together)])
        return self.findings.report(against, tuple(rows))


def _typed(recorded: NDArray[Any], dtype: np.dtype[Any], stored: TensorSpec) -> NDArray[Any]:
    """A text file gives 64-bit numbers, whatever the device wrote."""
    if recorded.dtype.kind != "f" and (stored.quantization or dtype.kind != "f"):
        return recorded
    with np.errstate(all="ignore"):
        cast = recorded.astype(dtype)
    return cast if dtype.kind == "f" or not parity.gap(cast, recorded) else recorded
