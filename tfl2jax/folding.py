"""Decides whether a node with known operands is computed now, or left to the compiled program."""

import math
from collections import ChainMap
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from tfl2jax import limits
from tfl2jax.arrays import Array, is_text
from tfl2jax.ir import Graph, Node
from tfl2jax.kernels import PORTABLE
from tfl2jax.ops import Rule

_SMALL_BYTES = 2**12


class Budget:
    """How many bytes of results one trace has folded."""

    def __init__(self) -> None:
        self._spent = 0

    def allows(self, rule: Rule, graph: Graph, node: Node, values: dict[int, Array]) -> bool:
        """Raises if the results would be past the limits, before anything is allocated."""
        free = _free_operands(rule, node)
        if not free or rule.keywords.keys() & {"call", "state"} or rule.with_role(node, "shape"):
            return True
        operands = [values[index] for index in node.operands]
        is_plain = rule.symbolic and not rule.with_role(node, "static")
        if is_plain and math.prod(x.size for x in operands) <= _SMALL_BYTES:
            return True

        def apply(*abstract: Array) -> list[Array]:
            services = {"xp": jnp, "kernels": PORTABLE, "require": lambda *_: None}
            unknown = dict(zip(free, abstract, strict=True))
            return rule.apply(graph, node, ChainMap(unknown, values), services)

        results = jax.eval_shape(apply, *(_for_jax(values[index]) for index in free))
        for x in results:
            limits.check_result(x.shape, x.dtype)
        if (size := _bytes(results)) <= _SMALL_BYTES or is_text(*operands):
            return True
        is_allowed = self._spent + size <= limits.FOLDED_BYTES
        self._spent += size * is_allowed
        return is_allowed


def _for_jax(x: Array) -> Any:
    return jax.ShapeDtypeStruct(x.shape, jnp.int32) if is_text(x) else x


def deferred(rule: Rule, node: Node, values: Mapping[int, Array]) -> dict[int, Array]:
    """The operands, in a form that neither NumPy nor the compiler will fold."""
    return {index: lax.optimization_barrier(values[index]) for index in _free_operands(rule, node)}


def check_growth(operands: Sequence[Any], results: Iterable[Any]) -> None:
    operand_bytes = _bytes(operands)
    for x in results:
        if not isinstance(x, str):
            limits.check_result(x.shape, x.dtype, operand_bytes)


def _free_operands(rule: Rule, node: Node) -> list[int]:
    fixed = *rule.with_role(node, "static"), *rule.with_role(node, "data")
    return [index for index in node.operands if index not in fixed]


def _bytes(values: Iterable[Any]) -> int:
    return sum(limits.size_in_bytes(x.shape, x.dtype) for x in values if not isinstance(x, str))
