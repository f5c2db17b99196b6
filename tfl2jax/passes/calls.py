"""Checks how subgraphs call one another, before anything follows those calls."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from tfl2jax import limits
from tfl2jax.errors import FormatError
from tfl2jax.ir import Graph, Module, Node


class _Extent(NamedTuple):
    ops: int
    """With each call written out."""
    depth: int


def check_nesting(module: Module, entries: Iterable[int]) -> None:
    extents: dict[int, _Extent] = {}

    def extent(index: int, callers: tuple[int, ...]) -> _Extent:
        if index in callers:
            raise FormatError(f"subgraph {index} is recursive: it calls itself. Export it again.")
        known = extents.get(index)
        depth = len(callers) + (known.depth if known else 0)
        limits.check(depth, limits.NESTING, "its subgraphs are nested {} deep or more")
        if known is None:
            nodes = module.graphs[index].nodes
            inner = [extent(i, (*callers, index)) for node in nodes for i in node.subgraphs]
            ops = len(nodes) + sum(each.ops for each in inner)
            limits.check(ops, limits.OPS, "with its subgraphs written out it has {} ops or more")
            known = extents[index] = _Extent(ops, max((e.depth + 1 for e in inner), default=0))
        return known

    for index in entries:
        extent(index, ())


def check_types(module: Module, graph: Graph) -> None:
    for node in graph.nodes:
        for index, given, wanted in _passed_types(module, graph, node):
            if given != wanted:
                raise FormatError(
                    f"{graph.locate(node)} and subgraph {index} do not match: one has "
                    f"({', '.join(given)}) where the other has ({', '.join(wanted)}). "
                    "Export the model again."
                )


def _passed_types(
    module: Module, graph: Graph, node: Node
) -> Iterator[tuple[int, Sequence[str], Sequence[str]]]:
    """A subgraph, and the types that it and the node have for what passes between them."""

    def types(owner: Graph, tensors: Iterable[int]) -> list[str]:
        return [owner.tensors[index].type for index in tensors]

    if node.op not in ("IF", "WHILE", "STABLEHLO_CASE", "STABLEHLO_COMPOSITE"):
        return
    operands = types(graph, node.operands)[node.op in ("IF", "STABLEHLO_CASE") :]
    for place, index in enumerate(node.subgraphs):
        inner, is_condition = module.graphs[index], node.op == "WHILE" and place == 0
        results = ["bool"] if is_condition else types(graph, node.outputs)
        yield index, operands, types(inner, inner.inputs)
        yield index, results, types(inner, inner.outputs)
        if node.op == "WHILE" and not is_condition:
            yield index, operands, results
