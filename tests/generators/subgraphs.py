"""Ops that run subgraphs."""

import numpy as np
from building import Net

from generators.drawing import Case, Operand, constant, generates


def applying(op, like, shape):
    net = Net()
    a, b = (net.input(like.type, shape, like.q) for _ in range(2))
    return net.returning(net.add(op, a, b, shape=shape, q=like.q) if op else b)


@generates("IF STABLEHLO_CASE STABLEHLO_COMPOSITE", "float32 int32 qint8")
def branches(d):
    a = d.tensor(d.shape())
    operands, subgraphs = (
        [a, d.filled(a, a.shape)],
        [applying(op, a, a.shape) for op in ("ADD", "MUL", "SUB")],
    )
    if d.op == "IF":
        operands, options = (
            [d.tensor([1], "bool"), *operands],
            {"then_subgraph_index": 1, "else_subgraph_index": 2},
        )
    elif d.op == "STABLEHLO_CASE":
        index = Operand("int32", None, np.int32([d.integer(-1, 3)]))
        operands, options = [index, *operands], {"branch_subgraph_indices": [1, 2, 3]}
    else:
        options = {
            "name": "some.op",
            "decomposition_subgraph_index": d.integer(1, 3),
            "composite_attributes": b"\0",
        }
    return Case(operands, a.like(), subgraphs=subgraphs, **options)


@generates("WHILE", "float32 int32 qint8")
def loop(d):
    x, grows, condition, body = d.tensor([3]), d.flag(), Net(), Net()
    for net in (condition, body):
        i, n, value = (
            net.input("int32", [1]),
            net.input("int32", [1]),
            net.input(x.type, [None], x.q),
        )
    condition.returning(condition.add("LESS", i, n, type="bool", shape=[1]))
    new = body.add("CONCATENATION" if grows else "ADD", value, value, q=x.q)
    body.returning(body.add("ADD", i, body.constant([1], "int32"), shape=[1]), n, new)
    operands = [constant([0]), d.maybe_constant(d.indices([1], 5)), x]
    outputs = [Operand("int32"), Operand("int32"), x.like()]
    return Case(
        operands, outputs, subgraphs=[condition, body], cond_subgraph_index=1, body_subgraph_index=2
    )


@generates("STABLEHLO_REDUCE_WINDOW", "float32 int32")
def reduce_window(d):
    x, op = d.tensor((8, 9)), d.choice("STABLEHLO_ADD", "STABLEHLO_MAXIMUM", "STABLEHLO_MINIMUM")
    names = "window_dimensions", "window_strides", "base_dilations", "window_dilations"
    options = {name: d.shape(2, 2, 3) for name in names} | {"padding": d.random.randint(0, 3, 4)}
    return Case(
        [x, constant(d.choice(0, 3), x.type)],
        x.like(),
        subgraphs=[applying(op, x, ())],
        body_subgraph_index=1,
        **options,
    )


@generates("STABLEHLO_SCATTER", "float32 int32")
def scatter_windows(d):
    x, op = (
        d.tensor((6, 4)),
        d.choice(None, *(f"STABLEHLO_{n}" for n in ("ADD", "MULTIPLY", "MAXIMUM"))),
    )
    indices = Operand("int32", None, np.int32(d.random.permutation(6)[:3, None]))
    options = {
        "update_window_dims": [1],
        "inserted_window_dims": [0],
        "scatter_dims_to_operand_dims": [0],
    }
    options |= {"index_vector_dim": 1, "update_computation_subgraph_index": 1}
    return Case(
        [x, indices, d.tensor((3, 4))], x.like(), subgraphs=[applying(op, x, ())], **options
    )


@generates("STABLEHLO_SCATTER", "float32")
def scatter_over_the_edge(d):
    x, op = d.tensor((5, 6)), d.choice("STABLEHLO_ADD", "STABLEHLO_MINIMUM", None)
    starts = Operand("int32", None, d.random.randint(-2, 7, (4, 2)).astype(np.int32))
    options = {"update_window_dims": [0, 2], "scatter_dims_to_operand_dims": [1, 0]}
    options |= {"inserted_window_dims": [], "index_vector_dim": 1}
    return Case(
        [x, starts, d.tensor((2, 4, 3))],
        x.like(),
        subgraphs=[applying(op, x, ())],
        update_computation_subgraph_index=1,
        **options,
    )
