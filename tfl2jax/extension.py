"""The one module that uses JAX's extension points. Its test states what it assumes."""

import ctypes
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from tfl2jax.arrays import Array, is_traced

T = TypeVar("T")
Bind = Callable[..., Sequence[Array]]


class ForeignCall(NamedTuple):
    handler: str
    attribute: bytes
    aliases: Mapping[int, int]
    """The result that each of some operands is overwritten with. They may count from the end."""


def _new_primitive(name: str, abstract: Callable[..., Any], batch: Callable[..., Any]) -> Any:
    new = core.Primitive(f"tfl2jax_{name}")
    new.multiple_results = True
    new.def_impl(functools.partial(_compiled_call, new))
    new.def_abstract_eval(abstract)
    batching.primitive_batchers[new] = batch
    return new


def primitive(name: str, abstract: Callable[..., Any], batch: Callable[..., Any]) -> Bind:
    """One with a list of results, which is traced but never lowered."""
    bind: Bind = _new_primitive(name, abstract, batch).bind
    return bind


def foreign_call(
    name: str,
    abstract: Callable[..., Any],
    batch: Callable[..., Any],
    target: Callable[..., ForeignCall],
) -> Bind:
    """A primitive for the CPU. From its parameters, `target` tells what XLA should call."""

    def lower(context: Any, *operands: Any, **params: Any) -> Any:
        handler, attribute, aliases = target(**params)
        places = {operand % len(operands): result for operand, result in aliases.items()}
        rule = jax.ffi.ffi_lowering(handler, operand_output_aliases=places)
        return rule(context, *operands, program=attribute)

    new = _new_primitive(name, abstract, batch)
    mlir.register_lowering(new, lower, platform="cpu")
    bind: Bind = new.bind
    return bind


def _compiled_call(primitive: Any, *operands: Array, **params: Any) -> Any:
    with jax.disable_jit(False):
        return jax.jit(functools.partial(primitive.bind, **params))(*operands)


def register_handler(
    name: str, *, instantiate: int, execute: int, type_id: int, type_info: int
) -> None:
    """From the addresses of an FFI handler's two stages, and of the type of its state."""

    def capsules(**addresses: int) -> Any:
        return {key: jax.ffi.pycapsule(ctypes.c_void_p(at)) for key, at in addresses.items()}

    jax.local_devices(backend="cpu")  # Until then XLA puts registering off, and the type has no id.
    jax.ffi.register_ffi_type(name, capsules(type_id=type_id, type_info=type_info))
    jax.ffi.register_ffi_target(name, capsules(instantiate=instantiate, execute=execute))


def on_one_cpu(preferred: Callable[..., T], portable: Callable[..., T], *arguments: Any) -> T:
    """Calls one of two equal functions of arrays. Which one is settled when the call is lowered.

    `portable` serves for derivatives, exports, other platforms, and programs that XLA partitions.
    It is only traced if it is needed.
    """
    operands, structure = jax.tree.flatten(arguments)
    if any(jax.typeof(x).sharding.mesh.explicit_axes for x in operands):
        return portable(*arguments)
    traced, results = jax.make_jaxpr(jax.jit(preferred), return_shape=True)(*arguments)
    if traced.effects or is_traced(*traced.consts):
        return portable(*arguments)

    def flat(*operands: Array) -> list[Array]:
        return jax.tree.leaves(portable(*jax.tree.unflatten(structure, operands)))

    # JAX caches parameters. An entry goes with its jaxpr, so `portable` must not hold that.
    leaves = _choice.bind(*operands, preferred=traced, portable=flat)
    chosen: T = jax.tree.unflatten(jax.tree.structure(results), leaves)
    return chosen


def _batch_choice(
    operands: Sequence[Array], axes: Sequence[int | None], *, preferred: Any, portable: Bind
) -> Any:
    first, second = (jax.vmap(way, tuple(axes)) for way in (core.jaxpr_as_fun(preferred), portable))
    return on_one_cpu(first, second, *operands), [0] * len(preferred.out_avals)


def _differentiate_choice(
    operands: Sequence[Array], tangents: Sequence[Any], *, portable: Bind, **_: Any
) -> Any:
    moving = {place: t for place, t in enumerate(tangents) if not isinstance(t, ad.Zero)}

    def of_moving(values: dict[int, Array]) -> Sequence[Array]:
        return portable(*(values.get(place, x) for place, x in enumerate(operands)))

    primals = {place: operands[place] for place in moving}
    return jax.jvp(of_moving, (primals,), (moving,))


def _is_whole(axes: Any) -> bool:
    """Whether the program runs as it is written: XLA has no axis left to partition it along."""
    if hasattr(axes, "manual_axes"):
        return set(axes.mesh.axis_names) <= set(axes.manual_axes)
    return bool(axes.num_devices == 1)


def _lower_choice(context: Any, *operands: Any, preferred: Any, portable: Bind) -> Any:
    module = context.module_context
    is_here = tuple(module.platforms) == ("cpu",) and not module.lowering_parameters.for_export
    is_preferred = is_here and _is_whole(module.axis_context)
    way = core.jaxpr_as_fun(preferred) if is_preferred else portable
    return mlir.lower_fun(way, multiple_results=True)(context, *operands)


_choice = _new_primitive("choice", lambda *_, preferred, **__: preferred.out_avals, _batch_choice)
# Lowering traces the chosen way again, which expands any high-level primitive in it.
_choice.is_high = lambda *_, **__: False
ad.primitive_jvps[_choice] = _differentiate_choice
mlir.register_lowering(_choice, _lower_choice)
