"""Matches a call's arguments to a model's inputs, and checks their types."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tfl2jax.arrays import Array, is_traced
from tfl2jax.errors import InputError
from tfl2jax.ir import code_range
from tfl2jax.model.keys import look_up
from tfl2jax.model.plan import Plan
from tfl2jax.model.specs import TensorSpec

_RANGE_CHECK_VALUES = 4096


def in_order(plan: Plan, positional: Sequence[Any], named: Mapping[str, Any]) -> list[Any]:
    """One value for each input, in the subgraph's order; `None` for an optional one left out."""
    specs = plan.inputs
    if len(positional) == len(specs) and not named and not any(x is None for x in positional):
        return list(positional)
    by_name = [(look_up(plan.input_names, name, "input"), x) for name, x in named.items()]
    places = list(range(len(specs)))
    required = [place for place in places if not plan.is_optional[place]]
    if len(positional) == len(set(required) - dict(by_name).keys()):
        places = required
    values: list[Any] = [None] * len(specs)
    for place, value in (*zip(places, positional, strict=False), *by_name):
        if values[place] is not None:
            raise InputError(f"The input {specs[place].key!r} was given twice.")
        values[place] = value
    if len(positional) > len(specs) or any(values[place] is None for place in required):
        given = sum(value is not None for value in (*positional, *named.values()))
        raise InputError(
            f"The model takes {len(required)} input{'s' * (len(required) != 1)} but got {given}. "
            f"Pass, in this order or by name: {'; '.join(str(specs[place]) for place in required)}."
        )
    return values


def converted(
    plan: Plan, positional: Sequence[Any], named: Mapping[str, Any]
) -> list[Array | None]:
    """A call's arguments in order, and in the inputs' types. Their shapes are still unchecked."""
    return [
        None if value is None else convert(plan, place, value)
        for place, value in enumerate(in_order(plan, positional, named))
    ]


def kinds_of(values: Iterable[Any]) -> tuple[Any, ...] | None:
    """All that decides how concrete arrays are passed, if that is what they are."""
    kinds: list[Any] = []
    for x in values:
        if type(x) is np.ndarray and not x.dtype.hasobject:
            kinds += x.shape, x.dtype
        elif isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer):
            kinds += x.shape, x.dtype, x.sharding
        elif x is None:
            kinds.append(None)
        else:
            return None
    return tuple(kinds)


def convert(plan: Plan, place: int, value: Any, *, check_range: bool = True) -> Array:
    """The value as an array of the input's type. A change that may hide a mistake is refused."""
    spec, is_real_edge = plan.inputs[place], plan.is_real_edge[place]
    array = as_type(spec, value, is_real_edge=is_real_edge)
    if is_real_edge and check_range and not is_traced(array):
        _check_range(array, spec)
    return array


def as_type(spec: TensorSpec, value: Any, *, is_real_edge: bool = False) -> Array:
    array = as_array(value, spec)
    if array.dtype == spec.dtype:
        return array
    is_literal = isinstance(value, list | tuple | bool | int | float | complex) and not any(
        hasattr(leaf, "dtype") for leaf in jax.tree.leaves(value)
    )
    return _cast(array, spec, is_literal=is_literal, is_real_edge=is_real_edge)


def as_array(value: Any, spec: TensorSpec) -> Array:
    if spec.dtype.hasobject:
        return as_strings(value, spec)
    if isinstance(value, jax.Array):
        return value
    try:
        holds_tracers = isinstance(value, list | tuple) and is_traced(*jax.tree.leaves(value))
        array = jnp.asarray(value) if holds_tracers else np.asarray(value)
    except (TypeError, ValueError) as error:
        raise InputError(f"The value for the input {spec} is not an array: {error}") from error
    if array.dtype.kind in "OSUMm":
        raise InputError(f"The input {spec} takes an array of numbers, not {type(value).__name__}.")
    return array


def as_strings(value: Any, what: object) -> Array:
    """As `bytes` objects. Text is encoded in UTF-8."""
    given = np.asarray(None if is_traced(value) else value, object)
    items = given.ravel().tolist()
    if others := [x for x in items if not isinstance(x, str | bytes)]:
        kind = type(value if others[0] is None else others[0]).__name__
        raise InputError(f"The input {what} takes strings, in rows of one length, not {kind}.")
    encoded = [
        x.encode(errors="surrogateescape") if isinstance(x, str) else bytes(x) for x in items
    ]
    return np.array(encoded, object).reshape(given.shape)


def _cast(array: Array, spec: TensorSpec, *, is_literal: bool, is_real_edge: bool) -> Array:
    given, wanted = array.dtype, spec.dtype

    def both_are(kind: Any) -> bool:
        return bool(jnp.issubdtype(given, kind) and jnp.issubdtype(wanted, kind))

    same_values = both_are(jnp.floating) or given.newbyteorder("=") == wanted or not array.size
    widens_literal = is_literal and np.can_cast(given, wanted, "same_kind") and wanted.kind in "fc"
    if is_traced(array):
        if given == jax.dtypes.canonicalize_dtype(wanted):
            return array
        if (
            same_values
            or both_are(jnp.complexfloating)
            or (given.name, wanted.name) == ("int32", "int64")
        ):
            return array.astype(jax.dtypes.canonicalize_dtype(wanted))
    elif same_values or widens_literal or (wanted.kind == "c" and given.kind in "fc"):
        stays = isinstance(array, jax.Array) and jax.dtypes.canonicalize_dtype(wanted) == wanted
        return (array if stays else np.asarray(array)).astype(wanted)
    elif both_are(jnp.integer) and (spec.quantization is None or given.itemsize > wanted.itemsize):
        host, (lowest, highest) = np.asarray(array), code_range(wanted)
        if {given.name, wanted.name} != {"int8", "uint8"}:
            if lowest <= int(host.min()) and int(host.max()) <= highest:
                return host.astype(wanted)
            raise InputError(
                f"The input {spec} holds {lowest} to {highest}, but got values from {host.min()} "
                f"to {host.max()}.{_meaning(spec)}"
            )
    raise InputError(
        f"The input {spec} got {given.name} values.{_meaning(spec)} "
        f"{_advice(given, spec, is_real_edge)}"
    )


def _meaning(spec: TensorSpec) -> str:
    text = ""
    if spec.real_range:
        text += " It stands for real values from {:.6g} to {:.6g}.".format(*spec.real_range)
    if spec.normalization:
        mean, std = (", ".join(f"{n:g}" for n in values) for values in spec.normalization)
        text += f" Its metadata asks for (pixels - mean) / std, with mean {mean} and std {std}."
    return text


def _advice(given: np.dtype[Any], spec: TensorSpec, is_real_edge: bool) -> str:
    if is_real_edge:
        return "Under float_io=True, pass floats in that range; load without it to pass codes."
    if spec.dtype.kind == "f":
        return f"Scale them as the model was trained, and convert with .astype('{spec.dtype}')."
    if spec.quantization and spec.quantization.axis is None:
        scale, zero_point = spec.quantization
        shift = " For uint8 pixels that is usually pixels - 128." * (given == np.uint8)
        return (
            f"Pass {spec.dtype} codes, round(real / {scale:.6g}) + {zero_point}.{shift} "
            "Or load with float_io=True and pass real values."
        )
    return f"If you mean these values, convert them with .astype('{spec.dtype}')."


def _picked(values: jax.Array, picks: Any) -> Any:
    """Only these leave the device."""
    with jax.ensure_compile_time_eval(), jax.transfer_guard("allow"):
        return np.asarray(values[np.unravel_index(picks, values.shape or (1,))[: values.ndim]])


def _check_range(values: Array, spec: TensorSpec) -> None:
    assert spec.real_range and spec.quantization
    (low, high), step = spec.real_range, np.max(spec.quantization.scale)
    # Evenly spaced picks would see one channel only; a prime stride meets them all.
    picks = np.arange(min(values.size, _RANGE_CHECK_VALUES)) * (2**31 - 1) % max(values.size, 1)
    sample = values.flat[picks] if isinstance(values, np.ndarray) else _picked(values, picks)
    if 2 * np.count_nonzero((sample < low - step) | (sample > high + step)) > sample.size:
        raise InputError(
            f"Most values for the input {spec} lie outside its range: they go from "
            f"{np.nanmin(values):.6g} to {np.nanmax(values):.6g}.{_meaning(spec)} Scale them first."
        )
