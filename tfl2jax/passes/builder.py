"""Helps a pass to write a graph's nodes anew, with further tensors."""

from dataclasses import replace

from tfl2jax.ir import Graph, Node, Tensor


class Builder:
    def __init__(self, original: Graph):
        self.original = original
        self._tensors = list(original.tensors)
        self._nodes: list[Node] = []

    def float_twin(self, index: int) -> int:
        """A new float32 tensor with another's name and shape."""
        like = self._tensors[index]
        self._tensors.append(
            Tensor(like.name, "float32", like.shape, like.free_axes, like.has_rank)
        )
        return len(self._tensors) - 1

    def add(self, node: Node) -> None:
        self._nodes.append(node)

    def dequantized(self, index: int, at: int) -> int:
        """A tensor's real values. `at` is the node in the file that the new one serves."""
        self.add(Node("DEQUANTIZE", (index,), (twin := self.float_twin(index),), index=at))
        return twin

    def quantize(self, real: int, index: int, at: int) -> None:
        self.add(Node("QUANTIZE", (real,), (index,), {"saturate": True}, index=at))

    def graph(self) -> Graph:
        return replace(self.original, tensors=tuple(self._tensors), nodes=tuple(self._nodes))
