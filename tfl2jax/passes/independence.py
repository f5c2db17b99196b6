"""Finds out how a graph with a free batch treats its samples."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from tfl2jax.ir import Graph
from tfl2jax.ops.facts import Batching
from tfl2jax.profiles import Profile

Values = Mapping[int, Any]
"""Each input and computed tensor: a NumPy array if shapes alone decide it, or else its shape."""

MANY = 8210
"""An unusual size for an axis. It follows a prime, so none of its remainders is that of 1."""


def are_independent(graph: Graph, profile: Profile, of_one: Values, of_many: Values) -> bool:
    """Whether `MANY` samples, and so any number, get what each would get by itself."""
    shapes = {index: x.shape for index, x in of_one.items()}

    def leads_with_batch(index: int) -> bool:
        return bool(
            shapes[index][:1] == (1,) and of_many[index].shape == (MANY, *shapes[index][1:])
        )

    def is_unchanged(index: int) -> bool:
        one, many = of_one[index], of_many[index]
        return isinstance(one, np.ndarray) and np.array_equal(one, many)

    if any(len(shapes[index]) < 2 for index in graph.inputs):
        return False  # A vector is one signal, and too cheap to cut up.
    batched, sized = set(graph.inputs), set[int]()
    for node in graph.nodes:
        rule = profile.rule_for(graph, node)
        assert rule, "the support pass has seen this node"
        values = set(node.operands).difference(rule.with_role(node, "shape"))
        if not values & batched:
            if set(node.operands) & (batched | sized):
                sized.update(index for index in node.outputs if not is_unchanged(index))
            continue
        if (values & sized).difference(rule.with_role(node, "static")):
            return False
        if not rule.facts.per_sample(Batching(graph, node, batched, sized, shapes)):
            return False
        batched.update(node.outputs)
    return batched >= set(graph.outputs) and all(map(leads_with_batch, batched))


def folds_batch(graph: Graph, profile: Profile, of_one: Values, of_many: Values) -> bool:
    """Whether a reshape to a constant takes the samples of a batch for parts of a single one."""
    for node in graph.nodes:
        rule = profile.rule_for(graph, node)
        if not (rule and rule.facts.reshapes) or (x := next(node.operands)) not in of_one:
            continue
        is_constant = all(graph.tensors[i].is_constant for i in rule.with_role(node, "static"))
        before, after = of_many[x].shape, of_many[node.outputs[0]].shape
        has_batch = of_one[x].shape[:1] == (1,) and before[:1] != (1,)
        if is_constant and has_batch and after[:1] == (1,) and after[1:] != before:
            return True
    return False
