"""Makes a quantized graph take and return real values."""

from dataclasses import replace

from tfl2jax.ir import Graph
from tfl2jax.passes.builder import Builder


def with_real_edges(graph: Graph) -> Graph:
    new = Builder(graph)

    def real_input(index: int) -> int:
        if not graph.tensors[index].is_quantized or graph.tensors[index].is_constant:
            return index
        new.quantize(twin := new.float_twin(index), index, at=-1)
        return twin

    inputs = tuple(map(real_input, graph.inputs))
    for node in graph.nodes:
        new.add(node)
    outputs = tuple(
        new.dequantized(i, at=-1) if graph.tensors[i].is_quantized else i for i in graph.outputs
    )
    return replace(new.graph(), inputs=inputs, outputs=outputs)
