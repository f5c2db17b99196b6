"""Gives a node without an option table the options that LiteRT runs it with."""

from dataclasses import replace

from tfl2jax.ir import Node


def with_zeroed_options(node: Node) -> Node:
    """LiteRT zeroes an op's parameters, and applies the schema's defaults only within a table."""
    if not node.lacks_option_table:
        return node
    numbers = {name: x for name, x in node.options.items() if isinstance(x, int | float)}
    zeros = {name: type(x)(0) for name, x in numbers.items()}
    return replace(node, options={**node.options, **zeros})
