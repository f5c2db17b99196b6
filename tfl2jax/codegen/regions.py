"""Gathers the traced rules of some nodes, and makes one program of them."""

from collections import Counter, defaultdict
from collections.abc import Callable, Container, Hashable, Sequence
from typing import Any

import jax
import numpy as np

from tfl2jax.arrays import Array
from tfl2jax.codegen import calls, equations, lowering, schedule, shortcuts
from tfl2jax.codegen.equations import Equation, Value
from tfl2jax.codegen.expressions import INT32, WORD_BITS
from tfl2jax.codegen.lowering import Lowering
from tfl2jax.codegen.programs import Program
from tfl2jax.codegen.schedule import Tensor
from tfl2jax.codegen.strategies import GeneratedKernels
from tfl2jax.codegen.targets import Target
from tfl2jax.codegen.views import Access, Buffer, View
from tfl2jax.ir import bits_of

FEWEST_VALUES = 16
"""A node that touches no more does not start a region."""


class Region:
    """Until it is run, the results of its nodes are `Value`s."""

    def __init__(self, target: Target, threads: int):
        self._target, self._threads = target, threads
        self.kernels = GeneratedKernels(
            lanes=target.lanes, has_byte_dot=bool(target.dot_bytes), dot_offset=target.dot_offset
        )
        self._inputs: dict[int, tuple[Array, Value]] = {}
        self._traces: dict[Hashable, Any] = {}
        self._nodes: list[tuple[Sequence[Value], list[Equation]]] = []

    def take(
        self, function: Callable[..., Any], operands: Sequence[Array | Value], key: Hashable = None
    ) -> list[Value] | None:
        """The function's results, or `None` if generated code does not cover it.

        Functions with one `key` are the same, and so are traced once.
        """
        if not all(isinstance(size, int) for x in operands for size in x.shape):
            return None
        inputs: dict[int, tuple[Array, Value]] = {}

        def as_input(x: Array) -> Value:
            entry = self._inputs.get(id(x)) or (x, Value(x.shape, x.dtype))
            return inputs.setdefault(id(x), entry)[1]

        values = [x if isinstance(x, Value) else as_input(x) for x in operands]
        if key is None or (traced := self._traces.get(key)) is None:
            shapes = (jax.ShapeDtypeStruct(x.shape, x.dtype) for x in values)
            traced = self._traces[key] = jax.make_jaxpr(function)(*shapes)
        if traced.effects or not traced.out_avals:
            return None
        results = equations.flatten(traced, values, own := list[Equation](), as_input)
        own = equations.needed(own, results)
        if not (all(map(lowering.is_covered, own)) and all(map(lowering.can_hold, results))):
            return None
        if not any(isinstance(x, Value) for x in operands) and not _is_worthwhile(own):
            return None
        read = {x for equation in own for x in equation.operands}.union(results)
        self._inputs |= {at: entry for at, entry in inputs.items() if entry[1] in read}
        self._nodes.append((values, own))
        return results

    def run(self, outputs: Sequence[Value]) -> Sequence[Array]:
        """Calls the program that computes these, and starts afresh."""
        arrays = [array for array, _ in self._inputs.values()]
        results = (
            calls.call(self.program(outputs), arrays, outputs, self._threads) if outputs else []
        )
        self._inputs, self._nodes = {}, []
        return results

    def program(self, outputs: Sequence[Value]) -> Program:
        listed = [equation for _, own in self._nodes for equation in own]
        inputs = {value: _edge("input", value) for _, value in self._inputs.values()}
        updated = _updated_in_place(listed, inputs, outputs)
        to = Lowering(self._target, {x: inputs[x] for x in updated.values()})
        tensors: dict[Value, Tensor] = {}
        for value, access in inputs.items():
            dtype = INT32 if value.dtype in lowering.SUB_BYTE else value.dtype
            tensors[value] = Tensor(access.view.shape, dtype, schedule.loaded(access, dtype))

        def tensor(value: Value) -> Tensor:
            return tensors[value] if value.data is None else Tensor.of(value.data)

        kernels = _kernels_of(listed, outputs)
        for operands, own in self._nodes:
            # Here the operands are still codes, which take the least room.
            if all(map(lowering.is_fused, own)):
                to.keep_one_product([tensors[x] for x in operands if x in tensors])
            for equation in own:
                if (result := equation.results[0]) in kernels:
                    tensors[result] = to(equation, list(map(tensor, equation.operands)))
                    tensors[result].is_shared = len(kernels[result]) > 1
        destinations = [inputs[updated[x]] if x in updated else _edge("output", x) for x in outputs]
        for value, destination in zip(outputs, destinations, strict=True):
            if value not in updated:
                to.write(to.lazy(tensor(value)), destination)
        steps = [shortcuts.cheapest(step, self._target) for step in to.steps]
        reads, writes = ([x.buffer for x in side] for side in (inputs.values(), destinations))
        return Program(steps, reads, writes, self._target)


def _edge(role: Any, value: Value) -> Access:
    if value.dtype in lowering.SUB_BYTE:
        words = value.size * bits_of(value.dtype) // WORD_BITS
        return Access(Buffer(role, INT32, words), View.dense([words]))
    dtype = np.dtype(np.uint8) if value.dtype == np.bool_ else value.dtype
    return Access(Buffer(role, dtype, value.size), View.dense(value.shape))


def _updated_in_place(
    listed: Sequence[Equation], inputs: Container[Value], outputs: Sequence[Value]
) -> dict[Value, Value]:
    """For outputs such as a KV cache, the input that only serves to be updated into them."""
    uses, returned = Counter(x for e in listed for x in e.operands), Counter(outputs)
    updates = (
        (e.results[0], e.operands[0]) for e in listed if e.primitive == "dynamic_update_slice"
    )
    return {y: x for y, x in updates if x in inputs and uses[x] + returned[x] == returned[y] == 1}


def _is_worthwhile(own: Sequence[Equation]) -> bool:
    working = (e for e in own if e.primitive not in lowering.RESHAPES)
    return any(x.size > FEWEST_VALUES for e in working for x in (*e.operands, *e.results))


def _kernels_of(listed: Sequence[Equation], outputs: Sequence[Value]) -> dict[Value, set[Hashable]]:
    """For each value that is needed, the kernels that would compute it unless it were stored."""
    kernels: dict[Value, set[Hashable]] = defaultdict(set)
    for place, value in enumerate(outputs):
        kernels[value].add(place)
    for equation in reversed(listed):
        if (result := equation.results[0]) in kernels:
            is_inlined = lowering.is_fused(equation) and len(kernels[result]) == 1
            for operand in equation.operands:
                kernels[operand] |= kernels[result] if is_inlined else {result}
    return dict(kernels)
