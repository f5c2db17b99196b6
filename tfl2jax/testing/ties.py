"""Finds the near-ties between two runs, and the tensors that lie after them."""

from collections.abc import Iterable, Iterator

from tfl2jax.ir import Node
from tfl2jax.passes import state
from tfl2jax.testing import parity
from tfl2jax.testing.probed import Probed, Trace

_LEAST_GAIN = 16
"""How much an op has to amplify last bits, to be more than one step of a slow drift."""


def near_ties(
    probed: Probed, steps: Iterable[tuple[Trace, Trace, Trace]]
) -> Iterator[dict[int | str, Node]]:
    """For each call, the first near-tie on which a tensor or a variable that is off depends.

    A call comes as our tensors, theirs, and what our ops make of theirs.
    """
    access = state.accesses(probed.module, probed.graph)
    ties: dict[int | str, Node] = {}
    for ours, theirs, alone in steps:
        ties = {key: tie for key, tie in ties.items() if isinstance(key, str)}
        for node in probed.graph.nodes:
            read: list[int | str] = [*node.operands, *access[node].reads]
            if earlier := [ties[key] for key in read if key in ties]:
                tie = min(earlier, key=lambda node: node.index)
            elif _is_near_tie(probed, node, ours, theirs, alone):
                tie = node
            else:
                continue
            off = [i for i in node.outputs if i not in ours or parity.gap(ours[i], theirs[i])]
            ties.update(dict.fromkeys([*off, *access[node].writes], tie))
        yield ties


def _is_near_tie(probed: Probed, node: Node, ours: Trace, theirs: Trace, alone: Trace) -> bool:
    before = _largest_gap(node.operands, ours, theirs)
    if node in probed.deciders:
        after = _largest_gap(node.outputs, ours, theirs)
        return before <= probed.tolerance and after > parity.LAST_BITS
    # Our own op on both sides' operands shows what those cause, without any error of its own.
    after = _largest_gap(node.outputs, ours, alone)
    return 0 < before <= parity.LAST_BITS < after and after > _LEAST_GAIN * before


def _largest_gap(tensors: Iterable[int], ours: Trace, theirs: Trace) -> float:
    known = (index for index in tensors if index in ours and index in theirs)
    return max((parity.relative_gap(ours[i], theirs[i]) for i in known), default=0)
