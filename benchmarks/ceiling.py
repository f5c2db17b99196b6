"""How much of a model's work is products, and how fast this machine multiplies at best."""

import math
from collections import Counter

import jax
import numpy as np

from benchmarks.timing import race
from tfl2jax.api.model import plan_of

_SIZE = 1024


def ceilings():
    """Operations a second in one large product, by the type of its operands."""
    product = jax.jit(jax.lax.dot, static_argnames="preferred_element_type")

    def runner(operands, sums):
        x = jax.device_put(np.ones((_SIZE, _SIZE), operands))
        return lambda: [
            product(x, x, preferred_element_type=sums).block_until_ready() for _ in "1234"
        ]

    runs = {"int8": runner(np.int8, np.int32), "float32": runner(np.float32, np.float32)}
    times = race({name: (run, 4) for name, run in runs.items()})
    return {name: 2 * _SIZE**3 / seconds for name, seconds in times.items()}


def operations(model):
    """The multiplications and additions in the first subgraph's layers, by the weights' type."""
    graph, totals = plan_of(model).graph, Counter()
    shapes = {i: tensor.shape for i, tensor in enumerate(graph.tensors)} | plan_of(
        model
    ).inferred_shapes

    def size(index):
        return math.prod(n or 1 for n in shapes[index])

    for node in graph.nodes:
        if node.op in ("CONV_2D", "FULLY_CONNECTED", "DEPTHWISE_CONV_2D", "BATCH_MATMUL"):
            terms = size(node.inputs[1]) // (shapes[node.outputs[0]][-1] or 1)
            if node.op == "BATCH_MATMUL":
                terms = shapes[node.inputs[0]][-1 - node.options["adj_x"]] or 1
            count = size(node.outputs[0]) * terms
        elif node.op == "TRANSPOSE_CONV":
            count = size(node.inputs[2]) * math.prod(shapes[node.inputs[1]][:-1])
        else:
            continue
        totals["int8" if graph.tensors[node.inputs[1]].is_quantized else "float32"] += 2 * count
    return totals
