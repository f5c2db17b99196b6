"""Runs a plan with one set of weights, and keeps the programs that it has built for them."""

import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import cachetools
import jax
import numpy as np
from jax import lax

from tfl2jax.arrays import Array, is_traced
from tfl2jax.errors import InputError
from tfl2jax.kernels import PORTABLE, TUNED_CPU, Kernels
from tfl2jax.model import batching
from tfl2jax.model.plan import Plan
from tfl2jax.model.programs import MOST_PROGRAMS, Loop, Single, Trace, put
from tfl2jax.model.static import Input
from tfl2jax.ops.control_flow import State
from tfl2jax.passes import widths

Results = tuple[list[Array], State]


def abstract(tree: Any) -> Any:
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), tree)


def _per_shapes(method: Callable[..., Any]) -> Callable[..., Any]:
    """Caches a method by the shapes, types and static values of its arguments."""

    @functools.wraps(method)
    def cached(self: "Runner", *arguments: Any) -> Any:
        leaves, structure = jax.tree.flatten(arguments)
        key = method, structure, *[(x.shape, x.dtype) for x in leaves]
        with self._lock:
            if key not in self._built:
                with jax.enable_x64(self.plan.needs_64_bits):
                    self._built[key] = method(self, *abstract(arguments))
            return self._built[key]

    return cached


class Runner:
    def __init__(self, plan: Plan, leaves: Sequence[Any]):
        self.plan = plan
        self.leaves = list(
            map(functools.partial(_checked_leaf, plan), plan.blueprint.params, leaves)
        )
        self.has_traced_leaves = is_traced(*self.leaves)
        self.device = plan.settings.backend.device
        self.workers = plan.settings.backend.workers
        self._lock = threading.RLock()
        self._built = cachetools.LRUCache[Any, Any](3 * MOST_PROGRAMS)

    @_per_shapes
    def is_mapped(self, inputs: Sequence[Input]) -> bool:
        return batching.is_mapped(self.plan, inputs)

    def can_call_directly(self, values: Any) -> bool:
        """Otherwise the caller's transformation, or the placement of their arrays, decides."""
        return not self.has_traced_leaves and all(
            not isinstance(x, jax.Array)
            or (not is_traced(x) and (not x.committed or x.devices() == {self.device}))
            for x in jax.tree.leaves(values)
        )

    def call(self, state: State, inputs: Sequence[Input]) -> Results:
        program = self._single(state, inputs)
        if not self.plan.needs_64_bits:
            return program(state, inputs)  # type: ignore[no-any-return]
        with jax.enable_x64(True):
            results, state = program(state, inputs)
        return [self.to_device(narrowed(self.plan, i, x)) for i, x in enumerate(results)], state

    def to_device(self, x: Array) -> Array:
        return put(x, self.device)

    @_per_shapes
    def _single(self, state: State, inputs: Sequence[Input]) -> Single:
        return Single(self._trace(state, inputs))

    @_per_shapes
    def loop(self, sample: Sequence[Input]) -> Loop:
        return Loop(self._trace({}, sample))

    def _trace(self, state: State, inputs: Sequence[Input]) -> Trace:
        plan, backend = self.plan, self.plan.settings.backend
        evaluate = functools.partial(plan.evaluate, self.leaves, backend.kernels)
        return Trace(evaluate, (state, inputs), backend, plan.blueprint.compiler)

    def transformed(self, state: State, inputs: Sequence[Input], is_mapped: bool) -> Results:
        """A call inside the caller's `jit`, `vmap` or `grad`."""
        if self.has_traced_leaves:
            return _with_traced_leaves(self.plan, is_mapped, self.leaves, state, inputs)  # type: ignore[no-any-return]
        return self._with_known_leaves(is_mapped, state, inputs)  # type: ignore[no-any-return]

    @functools.cached_property
    def _with_known_leaves(self) -> Any:
        plan, leaves = self.plan, self.leaves

        def tfl2jax_model(is_mapped: bool, state: State, inputs: Sequence[Input]) -> Results:
            return _on_any_platform(plan, is_mapped, leaves, state, inputs)

        return jax.jit(tfl2jax_model, static_argnums=0)


def _on_any_platform(
    plan: Plan, is_mapped: bool, leaves: Sequence[Array], state: State, inputs: Sequence[Input]
) -> Results:
    """The platform is only known when the caller's program is lowered."""

    def using(kernels: Kernels, inputs: Sequence[Input]) -> Results:
        return plan.evaluate(leaves, kernels, state, inputs)

    def one_call(inputs: Sequence[Input]) -> Results:
        cpu, default = (functools.partial(using, k, inputs) for k in (TUNED_CPU, PORTABLE))
        return lax.platform_dependent(cpu=cpu, default=default)  # type: ignore[no-any-return]

    if is_mapped:
        samples = jax.tree.map(lambda x: x[:, None], inputs)
        results, _ = jax.vmap(one_call)(samples)
        one = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), samples)
        results = batching.drop_batch_axes(plan, one, results)
    else:
        results, state = one_call(inputs)
    fitting = widths.fits_32_bits(plan.graph) if plan.needs_64_bits else ()
    return [
        x.astype(jax.dtypes.canonicalize_dtype(x.dtype)) if index in fitting else x
        for index, x in zip(plan.graph.outputs, results, strict=True)
    ], state


_with_traced_leaves = jax.jit(_on_any_platform, static_argnums=(0, 1))


def narrowed(plan: Plan, place: int, result: Array) -> Array:
    """A concrete result in the type that JAX's 64-bit mode allows, provided that it fits."""
    dtype = jax.dtypes.canonicalize_dtype(result.dtype)
    if dtype == result.dtype:
        return result
    host = np.asarray(result)
    if dtype.kind in "iu" and (host.astype(dtype) != host).any():
        raise InputError(
            f"The output {plan.outputs[place]} has values that do not fit {dtype}. Turn on JAX's "
            "64-bit mode, with jax.config.update('jax_enable_x64', True), to receive them."
        )
    return host.astype(dtype)


def _checked_leaf(plan: Plan, at: Any, leaf: Any) -> Array:
    shape, dtype = plan.blueprint.params[at]
    leaf = leaf if is_traced(leaf) else np.asarray(leaf)
    if leaf.shape == shape and leaf.dtype == dtype:
        return leaf
    is_float = all(jax.numpy.issubdtype(kind, np.floating) for kind in (dtype, leaf.dtype))
    are_integers = leaf.dtype.kind in "iu" and not jax.numpy.issubdtype(dtype, np.inexact)
    if leaf.shape == shape and (
        is_float or (are_integers and not is_traced(leaf) and (leaf.astype(dtype) == leaf).all())
    ):
        return leaf.astype(dtype)
    hint = " To train a quantized model, load it with arithmetic='float'." * (dtype.kind in "iu")
    raise InputError(
        f"The param {plan.blueprint.keys[at]!r} is {dtype.name}{list(shape)}, but got "
        f"{leaf.dtype.name}{list(leaf.shape)} values, which it cannot hold.{hint}"
    )
