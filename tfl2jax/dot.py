"""A graph in Graphviz's language."""

from collections.abc import Iterator

from tfl2jax.ir import Graph, Tensor


def to_dot(graph: Graph) -> str:
    return "\n".join(["digraph model {", "  node [shape=box];", *_lines(graph), "}", ""])


def _lines(graph: Graph) -> Iterator[str]:
    sources = {index: f"input{place}" for place, index in enumerate(graph.inputs)}
    sources |= {
        index: f"node{place}" for place, node in enumerate(graph.nodes) for index in node.outputs
    }
    readers = [
        (f"node{place}", node.op, "", list(node.operands)) for place, node in enumerate(graph.nodes)
    ]
    for side, edge in (("input", graph.inputs), ("output", graph.outputs)):
        for place, index in enumerate(edge):
            readers.append(
                (
                    f"{side}{place}",
                    graph.tensors[index].name,
                    ", shape=ellipse",
                    [index] * (side == "output"),
                )
            )
    for name, label, style, operands in readers:
        yield f"  {name} [label={_quoted(label)}{style}];"
        for index in filter(sources.__contains__, operands):
            yield f"  {sources[index]} -> {name} [label={_quoted(_typed(graph.tensors[index]))}];"


def _typed(tensor: Tensor) -> str:
    return f"{tensor.type}{list(tensor.declared_shape)}".replace("None", "?")


def _quoted(text: str) -> str:
    """Graphviz would read a backslash as an escape, and an ampersand as an entity."""
    printable = repr(text)[1:-1].replace("\\'", "'")
    return '"' + printable.replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;") + '"'
