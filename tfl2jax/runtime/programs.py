"""A traced call, and the programs that are made of it: that one call, and loops of calls.

Kernels pack known weights in NumPy while they are traced. The packed arrays end up as the trace's
constants, which are put on the device once, and are arguments of every program.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tfl2jax import codegen
from tfl2jax.arrays import Array
from tfl2jax.errors import InputError
from tfl2jax.ir import Graph
from tfl2jax.limits import ceil_div
from tfl2jax.model.memo import Memo
from tfl2jax.model.plan import Evaluation, Plan
from tfl2jax.model.static import Input
from tfl2jax.ops.variables import State
from tfl2jax.runtime import buffers
from tfl2jax.runtime.compiler import Compiler
from tfl2jax.runtime.sizing import Sizes

Program = Callable[..., Evaluation]


class Trace:
    """One call of a graph, for one shape of the state and of each input."""

    def __init__(
        self,
        plan: Plan,
        leaves: Sequence[Array],
        graph: Graph,
        state: State | None,
        inputs: Sequence[Input],
    ):
        self.state, self.inputs = state, inputs
        self.backend = backend = plan.settings.backend
        self.faults: list[str] = []
        """The message for each number that an evaluation's `fault` can take."""
        self._compiler, self._needs_64_bits = Compiler.of(plan.blueprint), plan.needs_64_bits
        evaluate = functools.partial(
            plan.evaluate,
            leaves,
            backend.kernels_on(backend.platform),
            graph=graph,
            faults=self.faults,
            new_region=backend.regions(),
        )
        with jax.enable_x64(plan.needs_64_bits), jax.disable_jit(False):
            closed, self.results = jax.make_jaxpr(evaluate, return_shape=True)(state, inputs)
        self.jaxpr = closed.jaxpr
        self.constants = [self._compiler.place(x, backend.device) for x in closed.consts]

    def replay(self, constants: Sequence[Array], state: Any, inputs: Any) -> Evaluation:
        results = jax.core.eval_jaxpr(self.jaxpr, constants, *jax.tree.leaves((state, inputs)))
        evaluation: Evaluation = jax.tree.unflatten(jax.tree.structure(self.results), results)
        return evaluation

    def compile(
        self,
        function: Program,
        arguments: Sequence[Any],
        device: Any,
        *,
        shares_cores: bool = False,
    ) -> Program:
        """Compiles a function whose first parameter takes the constants, and supplies those."""
        constants = self.constants
        if device != self.backend.device:
            constants = [self._compiler.place(x, device) for x in constants]
        options = self.backend.compiler_options(shares_cores=shares_cores)
        with (
            jax.enable_x64(self._needs_64_bits),
            jax.disable_jit(False),
            codegen.sharing_cores(shares_cores),
        ):
            executable = self._compiler.compile(function, (constants, *arguments), device, options)

        def program(*arguments: Any) -> Any:
            if not jax.config.jax_disable_jit:  # Entering a context takes a fifth of a small call.
                return executable(constants, *arguments)
            with jax.disable_jit(False):
                return executable(constants, *arguments)

        return jax.enable_x64(True)(program) if self._needs_64_bits else program

    @functools.cached_property
    def single(self) -> Program:
        """The program of one call, from the state and the inputs."""
        arguments = self.state, self.inputs
        return self.compile(self.replay, arguments, self.backend.device)


class Loop:
    """Up to `capacity` calls, `tile` at a time. Their count is an argument of its one program.

    With a state, even an empty one, each call starts from the state that the one before has left.
    Each tile of an input or a result is one row of a matrix, since XLA copies short axes slowly.
    """

    def __init__(self, trace: Trace, sizes: Sizes):
        self.trace, self._programs = trace, Memo()
        self.tile, self.capacity, self.only_when_full = sizes
        self._rows = self.capacity // self.tile
        self._outputs = trace.results._replace(state=None)
        self.results: Sequence[Any] = trace.results.results
        """The shapes and types of one call's."""
        self._half: Loop | None = None
        """Takes over once the device has run out of memory."""

    def __call__(self, device: Any, count: int, state: State | None, inputs: Any) -> Evaluation:
        """The inputs, the results and the faults are NumPy arrays that hold `count` calls."""
        if self._half is None:
            try:
                return self._run(device, count, state, inputs)
            except jax.errors.JaxRuntimeError as error:
                if "RESOURCE_EXHAUSTED" not in str(error) or self.tile == 1:
                    raise
                self._half = Loop(self.trace, Sizes(self.tile // 2, self.tile // 2))
        size, parts = self._half.capacity, []
        for start in range(0, count, size):
            part = jax.tree.map(operator.itemgetter(slice(start, start + size)), inputs)
            parts.append(self._half(device, min(size, count - start), state, part))
        joined: Evaluation = jax.tree.map(lambda *xs: np.concatenate(xs), *parts)
        return joined

    def report(self, faults: Array | None, first: int) -> None:
        """Raises for the earliest of some calls that failed a check. `first` numbers them."""
        numbers = np.zeros(0, int) if faults is None else jax.device_get(faults)
        for index in np.flatnonzero(numbers)[:1]:
            noun = "sample" if self.trace.state is None else "step"
            message = self.trace.faults[numbers[index] - 1]
            raise InputError(f"For {noun} {first + index}, {message}")

    def _run(self, device: Any, count: int, state: State | None, inputs: Any) -> Evaluation:
        tiles = ceil_div(count, self.tile)
        padded = buffers.staged(inputs, tiles * self.tile, self.capacity)
        rows = jax.tree.map(lambda x: x.reshape(self._rows, x.size // self._rows), padded)
        with jax.transfer_guard("allow"):
            state, outputs = jax.block_until_ready(
                self.program(device)(np.int32(tiles), state, rows)
            )
            outputs = jax.tree.map(np.asarray, outputs)

        def used(matrix: Array, one: Any) -> Array:
            """A view of a few results would keep the room for all of them alive."""
            stack = matrix.reshape(self.capacity, *one.shape)
            return stack if count == self.capacity else stack[:count].copy()

        evaluation: Evaluation = jax.tree.map(used, outputs, self._outputs)
        return evaluation._replace(state=state)

    def program(self, device: Any) -> Callable[..., Any]:
        def compile() -> Program:
            state, inputs = self.trace.state, jax.tree.map(self._matrix_for, self.trace.inputs)
            arguments = np.int32(0), state, inputs
            return self.trace.compile(self._loop, arguments, device, shares_cores=state is None)

        return self._programs.get(device, None, compile)

    def _matrix_for(self, one: Any) -> Any:
        return jax.ShapeDtypeStruct((self._rows, self.tile * one.size), one.dtype)

    def _loop(self, constants: Sequence[Array], tiles: Array, state: Any, inputs: Any) -> Any:
        if self._rows == 1:
            state, outputs = self._tile(constants, state, inputs)
            return state, jax.tree.map(lambda x: x.reshape(1, x.size), outputs)

        def turn(row: Array, carry: Any) -> Any:
            state, outputs = carry
            tile = jax.tree.map(lambda x: lax.dynamic_index_in_dim(x, row), inputs)
            # XLA would fuse the copies with reshapes or with work, and lose their vector code.
            state, new = self._tile(constants, state, lax.optimization_barrier(tile))
            new = lax.optimization_barrier(jax.tree.map(jnp.ravel, new))
            store = functools.partial(lax.dynamic_update_index_in_dim, index=row, axis=0)
            return state, jax.tree.map(store, outputs, new)

        blank = jax.tree.map(lambda x: jnp.zeros_like(self._matrix_for(x)), self._outputs)
        return lax.fori_loop(np.int32(0), tiles, turn, (state, blank))

    def _tile(self, constants: Sequence[Array], state: Any, rows: Any) -> tuple[Any, Evaluation]:
        call = functools.partial(self.trace.replay, constants, state)
        leading: tuple[int, ...] = ()
        if self.tile > 1:  # XLA turns a product with two leading axes of size 1 into a slow kind.
            call, leading = jax.vmap(call, axis_size=self.tile), (self.tile,)
        inputs = jax.tree.map(
            lambda x, one: x.reshape(leading + one.shape), rows, self.trace.inputs
        )
        evaluation = call(inputs)
        return evaluation.state, evaluation._replace(state=None)
