"""What a rule declares about its results, so that no pass has to know an op by its name.

A rule that declares nothing may mix its samples, and is left as it is.
"""

import math
from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass, replace
from typing import Any

from tfl2jax.ir import Graph, Node, Tensor

HiddenState = list[tuple[str, tuple[int, ...]]]
"""The type and the shape of each variable."""


@dataclass(frozen=True)
class Batching:
    """How a batch reaches a node, all of whose results lead with that batch."""

    graph: Graph
    node: Node
    batched: Set[int]
    """The tensors that lead with the batch."""
    sized: Set[int]
    """The other tensors whose values change with the number of samples."""
    shapes: Mapping[int, Sequence[int]]
    """Of the computed tensors, for one sample."""


@dataclass(frozen=True)
class Facts:
    per_sample: Callable[[Batching], bool] = lambda _: False
    """Whether each sample's results are those that it would get by itself."""
    elementwise: bool = False
    """Each result is a function of the operands' values at its own place, after broadcasting."""
    lanes: int = 1
    """The function is another for the values after the tensor's last whole vector of this many."""
    tabulated: bool = False
    """On 8-bit codes, one lookup is the cheapest way to compute it."""
    reshapes: bool = False
    """The result is the first operand's values, in the same order."""
    multiplies_bytes: bool = False
    """It reads an int16 operand once for each of its bytes."""
    has_fixed_scale: bool = False
    """Kernels assume one quantization of its result."""
    needs_64_bits: bool = False
    """It moves 64-bit values about inside, for which a local 64-bit mode does not do."""
    hands_on: bool = False
    """It moves a value into or out of the state, and does not look at it."""
    inlines: bool = False
    """It runs its one subgraph once, whatever its operands hold."""
    hidden_state: Callable[[Tensor, Mapping[str, Any]], HiddenState] | None = None
    """From the first operand and the options, the `state` operands that the file does not list."""

    @property
    def is_pointwise(self) -> bool:
        """Whether equal values give equal results, wherever they lie."""
        return self.elementwise and self.lanes == 1


def _ignores_count(batch: Batching) -> bool:
    return batch.sized.isdisjoint(batch.node.operands)


MIXES_SAMPLES = Facts()
PER_SAMPLE = Facts(_ignores_count)
"""It cannot mix the entries of axis 0 without that showing in a shape."""
SIZED_PER_SAMPLE = Facts(lambda _: True)
"""The same, and its static operands only set the result's shape."""
PER_ROW = Facts(lambda batch: len(batch.shapes[batch.node.outputs[0]]) > 1)
"""It mixes the entries of the last axis."""
RESHAPES = replace(SIZED_PER_SAMPLE, reshapes=True)
PRODUCT = replace(SIZED_PER_SAMPLE, multiplies_bytes=True)
ELEMENTWISE = replace(PER_SAMPLE, elementwise=True)
TABULATED = replace(ELEMENTWISE, tabulated=True)
HANDS_ON = Facts(hands_on=True)


def with_fixed_scale(facts: Facts) -> Facts:
    return replace(facts, has_fixed_scale=True)


def by_position(lanes: int) -> Facts:
    """Elementwise, in a kernel that rounds what is left over after its vectors in another way."""

    def fills_vectors(batch: Batching) -> bool:
        return math.prod(batch.shapes[batch.node.outputs[0]]) % lanes == 0

    return replace(ELEMENTWISE, per_sample=fills_vectors, lanes=lanes)
