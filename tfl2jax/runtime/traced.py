"""Calls inside the caller's own `jit`, `vmap`, `grad` or `shard_map`.

Known weights are packed while tracing, and traced ones in the graph.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax

from tfl2jax import extension
from tfl2jax.arrays import Array, is_traced, varying_like
from tfl2jax.calling import batching, binding
from tfl2jax.calling.binding import Call, Mode
from tfl2jax.model import weights
from tfl2jax.model.plan import Evaluation, Plan
from tfl2jax.model.static import Input, Static
from tfl2jax.ops.variables import State
from tfl2jax.passes import widths
from tfl2jax.passes.statics import may_be_static

Once = Callable[[State | None, Sequence[Input]], Evaluation]


class Traced:
    def __init__(self, plan: Plan, leaves: Sequence[Array]):
        plan.check_traceable()
        self._plan = plan
        self._arguments = leaves if is_traced(*leaves) else ()
        has_wide_leaves = any(x.dtype == np.int64 for x in self._arguments)
        self._needs_64_bits = plan.needs_64_bits or has_wide_leaves
        self._function = _for_traced_leaves(plan) if self._arguments else _jitted(plan, leaves)

    def __call__(self, call: Call) -> Evaluation:
        plan, inputs = self._plan, call.inputs
        if call.mode is Mode.ONCE:
            inputs = list(map(_known_if_small, inputs))
        elif call.mode is Mode.SCANNED:
            inputs = binding.with_shared_statics(plan, inputs)
        inputs = jax.tree.map(weights.snapshot, inputs)
        with jax.enable_x64(self._needs_64_bits):
            results, state, _ = self._function(call.mode, self._arguments, call.state, inputs)
        if call.lacks_batch_axis:
            results = batching.drop_batch_axes(plan, batching.one_of(call.inputs), results)
        return Evaluation(_narrowed(plan, results), state, None)


def _for_traced_leaves(plan: Plan) -> Callable[..., Evaluation]:
    """Each transformation makes a new model, and all of those share the plan's one function.

    JAX keeps what a trace refers to until the function goes, so that is a twin of the plan.
    """
    return plan.memo.get(_jitted, None, lambda: _jitted(Plan(plan.blueprint, plan.settings), None))


def _jitted(plan: Plan, known: Sequence[Array] | None) -> Callable[..., Evaluation]:
    """From a mode, the leaves unless they are `known`, the state and the inputs."""
    backend = plan.settings.backend

    def using(platform: str, regions: Any, leaves: Sequence[Array]) -> Once:
        return functools.partial(
            plan.evaluate,
            leaves if known is None else known,
            backend.kernels_on(platform),
            limits_loops=False,
            new_region=regions,
        )

    def generated(mode: Mode, leaves: Any, state: Any, inputs: Any) -> Evaluation:
        once = using("cpu", backend.regions(), leaves)
        mode = Mode.MAPPED if mode is Mode.SPLITTABLE else mode
        return _in_mode(plan, once, mode, state, inputs, leaves)

    def portable(mode: Mode, leaves: Any, state: Any, inputs: Any) -> Evaluation:
        def on(platform: str) -> Evaluation:
            return _in_mode(plan, using(platform, None, leaves), mode, state, inputs, leaves)

        mode = Mode.ONCE if mode is Mode.SPLITTABLE else mode
        # This may be traced late, while the caller's program is lowered for some platform.
        with jax.enable_x64(plan.needs_64_bits):
            evaluation: Evaluation = lax.platform_dependent(
                cpu=functools.partial(on, "cpu"), default=functools.partial(on, "other")
            )
        return evaluation

    def tfl2jax_model(mode: Mode, *arguments: Any) -> Evaluation:
        if not backend.regions():
            return portable(mode, *arguments)
        ways = functools.partial(generated, mode), functools.partial(portable, mode)
        return extension.on_one_cpu(*ways, *arguments)

    return jax.jit(tfl2jax_model, static_argnums=0)


def _in_mode(
    plan: Plan, once: Once, mode: Mode, state: State | None, inputs: Sequence[Input], leaves: Any
) -> Evaluation:
    if mode is Mode.ONCE:
        return once(state, inputs)
    if mode is Mode.SCANNED:

        def step(state: State | None, inputs: Sequence[Input]) -> Any:
            evaluation = once(state, inputs)
            return evaluation.state, evaluation.results

        last, results = lax.scan(step, varying_like(state, state, inputs, leaves), inputs)
        return Evaluation(results, last, None)
    calls = jax.tree.map(lambda x: x[:, None], inputs)
    results = jax.vmap(functools.partial(once, None))(calls).results
    return Evaluation(batching.drop_batch_axes(plan, batching.one_of(calls), results), None, None)


def _known_if_small(x: Input) -> Input:
    """A concrete count or switch may steer a loop or a branch, and the trace fixes it anyway."""
    if x is None or isinstance(x, Static) or is_traced(x) or x.dtype.kind not in "ib":
        return x
    return Static(x) if x.size == 1 and may_be_static(x.shape, x.dtype) else x


def _narrowed(plan: Plan, results: Sequence[Array]) -> list[Array]:
    """A traced integer that might not fit keeps its 64 bits, since nothing could raise."""
    fitting = widths.fits_32_bits(plan.graph) if plan.needs_64_bits else ()
    return [
        x.astype(jax.dtypes.canonicalize_dtype(x.dtype))
        if index in fitting or x.dtype.kind in "fc"
        else x
        for index, x in zip(plan.graph.outputs, results, strict=True)
    ]
