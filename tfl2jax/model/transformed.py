"""Calls inside the caller's own `jit`, `vmap` or `grad`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal

import jax
import numpy as np
from jax import lax

from tfl2jax import extension
from tfl2jax.arrays import Array, is_traced, varying_like
from tfl2jax.model import batching, tiling, weights
from tfl2jax.model.plan import Evaluation, Plan
from tfl2jax.model.static import Input, Static
from tfl2jax.ops.variables import State
from tfl2jax.passes import widths
from tfl2jax.passes.statics import may_be_static

Mode = Literal["once", "mapped", "scanned"]
Transformed = Callable[[Mode, State | None, Sequence[Input]], Evaluation]


def jitted(plan: Plan, leaves: Sequence[Array], *, has_traced_leaves: bool) -> Transformed:
    """Known weights are packed while tracing. Traced ones are packed in the graph."""

    def tfl2jax_model(mode: Mode, state: State | None, inputs: Sequence[Input]) -> Evaluation:
        return _evaluate(plan, leaves, mode, state, inputs)

    function: Transformed = jax.jit(tfl2jax_model, static_argnums=0)
    if has_traced_leaves:
        function = functools.partial(_with_traced_leaves(plan), leaves)
    has_wide_leaves = has_traced_leaves and any(x.dtype == np.int64 for x in leaves)

    def call(mode: Mode, state: State | None, inputs: Sequence[Input]) -> Evaluation:
        with jax.enable_x64(plan.needs_64_bits or has_wide_leaves):
            evaluation = function(mode, state, jax.tree.map(weights.unchanging, inputs))
        return evaluation._replace(results=_narrowed(plan, evaluation.results))

    return call


def known_if_small(x: Input) -> Input:
    """A concrete count or switch may steer a loop or a branch, and the trace fixes it anyway."""
    if x is None or isinstance(x, Static) or is_traced(x) or x.dtype.kind not in "ib":
        return x
    return Static(x) if x.size == 1 and may_be_static(x.shape, x.dtype) else x


def _evaluate(
    plan: Plan, leaves: Sequence[Array], mode: Mode, state: State | None, inputs: Sequence[Input]
) -> Evaluation:
    backend = plan.settings.backend
    own = [x if is_traced(x) else None for x in leaves]

    def using(
        platform: str, regions: Any, given: Any, state: State | None, inputs: Sequence[Input]
    ) -> Evaluation:
        weights = [leaf if x is None else x for x, leaf in zip(given, known, strict=True)]
        kernels = backend.kernels_on(platform)
        once = functools.partial(
            plan.evaluate, weights, kernels, limits_loops=False, new_region=regions
        )

        def plain(inputs: Sequence[Input]) -> list[Array]:
            return once(None, inputs).results

        # With several devices the caller may have sharded the batch, which a loop would undo.
        is_one_cpu = platform == "cpu" and jax.device_count() == 1 and not regions
        may_tile = is_one_cpu and not (is_traced(*weights) or plan.needs_64_bits)
        fresh = tiling.tiled_under_vmap(plain, plan.graph) if may_tile else plain
        if mode == "once":
            return Evaluation(fresh(inputs), None, None) if state is None else once(state, inputs)
        if mode == "scanned":
            start = varying_like(state, state, inputs, weights)
            last, results = lax.scan(lambda state, x: once(state, x)[1::-1], start, inputs)
            return Evaluation(results, last, None)
        samples = jax.tree.map(lambda x: x[:, None], inputs)
        results = jax.vmap(fresh)(samples)
        one = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), samples)
        return Evaluation(batching.drop_batch_axes(plan, one, results), None, None)

    def portable(*arguments: Any) -> Evaluation:
        # The platform is only known when the caller's program is lowered.
        with jax.enable_x64(plan.needs_64_bits):
            evaluation: Evaluation = lax.platform_dependent(
                cpu=functools.partial(using, "cpu", None, *arguments),
                default=functools.partial(using, "other", None, *arguments),
            )
        return evaluation

    known = [None if is_traced(x) else x for x in leaves]
    if not (regions := backend.regions(shares_cores=False)):
        return portable(own, state, inputs)
    return extension.on_one_cpu(
        functools.partial(using, "cpu", regions), portable, own, state, inputs
    )


def _with_traced_leaves(plan: Plan) -> Callable[..., Evaluation]:
    """As a static argument of one function for all, the plan would stay in JAX's caches."""
    if _evaluate not in plan.caches:
        plan.caches[_evaluate] = jax.jit(functools.partial(_evaluate, plan), static_argnums=1)
    function: Callable[..., Evaluation] = plan.caches[_evaluate]
    return function


def _narrowed(plan: Plan, results: Sequence[Array]) -> list[Array]:
    """A traced integer that might not fit keeps its 64 bits, since nothing could raise."""
    fitting = widths.fits_32_bits(plan.graph) if plan.needs_64_bits else ()
    return [
        x.astype(jax.dtypes.canonicalize_dtype(x.dtype))
        if index in fitting or x.dtype.kind in "fc"
        else x
        for index, x in zip(plan.graph.outputs, results, strict=True)
    ]
