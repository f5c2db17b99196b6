"""Compares a model with outputs that were recorded elsewhere."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tfl2jax.api.model import Model, plan_of
from tfl2jax.errors import InputError
from tfl2jax.ir import Node
from tfl2jax.model.keys import look_up
from tfl2jax.testing import parity
from tfl2jax.testing.probed import Probed
from tfl2jax.testing.report import Report, Row, Tally
from tfl2jax.testing.running import ONE_BY_ONE, Arrays, Call, in_every_way, in_steps


def with_recorded(model: Model, calls: Sequence[Call], expected: Any) -> Report:
    probed, recorded = Probed(model), _in_order(model, expected)
    results = in_every_way(model, calls)
    tallies, singly, failures = defaultdict[int, Tally](Tally), defaultdict[int, Tally](Tally), []
    for place, (index, whole) in enumerate(zip(probed.outputs, recorded, strict=True)):
        tensor = probed.graph.tensors[index]
        for sample, outputs in enumerate(results[ONE_BY_ONE]):
            like = outputs[place]
            if whole.size != like.size * len(calls):
                raise InputError(
                    f"expected= has {list(whole.shape)} for {model.outputs[place]}, "
                    f"not {len(calls)} samples."
                )
            theirs = _typed(whole.reshape(len(calls), *like.shape)[sample, ...], like.dtype)
            theirs = probed.in_form_of(model, place, theirs) if tensor.is_quantized else theirs
            for way, run in results.items():
                ours = way.shaped(run[sample][place], like)
                ok = probed.agrees(index, ours, theirs)
                for tally in [tallies[index], *[singly[index]] * (way is ONE_BY_ONE)]:
                    tally.add(in_steps(ours, tensor), in_steps(theirs, tensor), ok)
                if not ok:
                    failures.append((sample, way.name))
    return Report(
        against="the recorded outputs",
        samples=len(calls),
        failing_samples=tuple(sorted({sample for sample, _ in failures})),
        rows=_rows(probed, tallies, singly),
        failing_ways=tuple(dict.fromkeys(name for _, name in failures)),
    )


def _typed(recorded: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    """A text file gives 64-bit numbers, whatever the device wrote."""
    if recorded.dtype.kind != "f":
        return recorded
    with np.errstate(all="ignore"):
        cast = recorded.astype(dtype)
    return cast if dtype.kind == "f" or not parity.gap(cast, recorded) else recorded


def _rows(
    probed: Probed, tallies: Mapping[int, Tally], singly: Mapping[int, Tally]
) -> tuple[Row, ...]:
    """In the order of computing. An op stands alone where its operands are known to be right."""
    writers = {index: node for node in probed.graph.nodes for index in node.outputs}

    def stands_alone(node: Node) -> bool:
        computed = [index for index in node.operands if index in probed.writers]
        if probed.is_streaming or not all(i in singly and singly[i].ok for i in computed):
            return False
        return node not in probed.deciders or not any(singly[i].largest for i in computed)

    def row(index: int) -> Row:
        tally, own, node = tallies[index], singly[index], writers.get(index)
        place = (node.op, node.index) if node else ("", -1)
        alone = (own.ok, own.largest, own.snr) if node and stands_alone(node) else (None,) * 3
        return Row(probed.key(index), *place, tally.ok, tally.largest, tally.snr, None, *alone)

    given = [index for index in tallies if index not in writers]
    return tuple(map(row, [*given, *(index for index in writers if index in tallies)]))


def _in_order(model: Model, expected: Any) -> Arrays:
    names, count = plan_of(model).output_names, len(model.outputs)
    if isinstance(expected, Mapping):
        by_place = {look_up(names, name, "output"): x for name, x in expected.items()}
        expected = tuple(by_place[place] for place in sorted(by_place))
    arrays = expected if count > 1 or isinstance(expected, tuple) else [expected]
    if len(arrays) != count:
        raise InputError(f"expected= needs {count} outputs, but has {len(arrays)}.")
    return list(map(np.asarray, arrays))
