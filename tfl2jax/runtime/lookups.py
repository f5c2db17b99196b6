"""Looks up a whole batch's strings at once, so that the rest of a text model runs as any other."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tfl2jax.calling.datasets import Batch
from tfl2jax.ir import Graph, Node
from tfl2jax.kernels import PORTABLE
from tfl2jax.model.plan import Plan
from tfl2jax.ops import find_rule
from tfl2jax.passes import schedule
from tfl2jax.runtime.runner import Runner


class LookUps(NamedTuple):
    plan: Plan
    graph: Graph
    """From the plan's inputs to those of `rest`."""
    rest: Runner

    def __call__(self, batch: Batch) -> Batch:
        evaluation = self.plan.evaluate(self.rest.leaves, PORTABLE, None, batch, self.graph)
        return list(map(np.asarray, evaluation.results))


def in_front_of(runner: Runner) -> LookUps | None:
    """Nothing unless all that happens to strings is elementwise, and comes first."""
    return runner.direct.memo.get(in_front_of, None, lambda: _split(runner))


def _split(runner: Runner) -> LookUps | None:
    plan, tensors = runner.plan, runner.plan.graph.tensors
    ids = [i for node in plan.on_host for i in node.outputs if tensors[i].type != "string"]
    if not ids or plan.stateful or any(plan.is_real_edge) or any(plan.is_optional):
        return None
    front = schedule.narrowed(plan.module, plan.graph, ids)
    if not all(_takes_any_batch(front, node) for node in front.nodes):
        return None
    rest = Plan(plan.blueprint, replace(plan.settings, inputs=(*ids, *_numeric_inputs(plan))))
    if rest.has_strings or any(rest.is_real_edge):
        return None
    return LookUps(plan, replace(front, outputs=rest.graph.inputs), Runner(rest, runner.leaves))


def _numeric_inputs(plan: Plan) -> list[int]:
    return [i for i in plan.graph.inputs if plan.graph.tensors[i].type != "string"]


def _takes_any_batch(graph: Graph, node: Node) -> bool:
    """A handle, or an elementwise node with one operand that varies, beside single values."""
    rule, operands = find_rule(graph, node), [graph.tensors[index] for index in node.operands]
    varying = [x for x in operands if not x.is_constant and x.type != "resource"]
    are_single = all(x.shape in ((), (1,)) for x in operands if x.is_constant)
    return not operands or bool(
        rule and rule.facts.is_pointwise and are_single and len(varying) == 1
    )
