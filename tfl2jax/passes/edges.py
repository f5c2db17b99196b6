"""Makes a quantized graph take and return real values."""

from dataclasses import replace

from tfl2jax.ir import Graph, Node, Tensor


def with_real_edges(graph: Graph) -> Graph:
    tensors, before, after = list(graph.tensors), [], []

    def real_twin(index: int) -> int:
        tensor = graph.tensors[index]
        tensors.append(
            Tensor(tensor.name, "float32", tensor.shape, tensor.free_axes, tensor.has_rank)
        )
        return len(tensors) - 1

    def real_input(index: int) -> int:
        if not graph.tensors[index].is_quantized or graph.tensors[index].is_constant:
            return index
        before.append(
            Node("QUANTIZE", (twin := real_twin(index),), (index,), {"saturate": True}, index=-1)
        )
        return twin

    def real_output(index: int) -> int:
        if not graph.tensors[index].is_quantized:
            return index
        after.append(Node("DEQUANTIZE", (index,), (twin := real_twin(index),), index=-1))
        return twin

    inputs, outputs = tuple(map(real_input, graph.inputs)), tuple(map(real_output, graph.outputs))
    nodes = (*before, *graph.nodes, *after)
    return replace(graph, tensors=tuple(tensors), nodes=nodes, inputs=inputs, outputs=outputs)
