"""The primitive that calls a program. `vmap` adds to its samples."""

import contextlib
import contextvars
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax.numpy as jnp

from tfl2jax import extension
from tfl2jax.arrays import Array, varying_like
from tfl2jax.codegen import loader
from tfl2jax.codegen.equations import Value
from tfl2jax.codegen.programs import Program
from tfl2jax.codegen.views import Shape

_WORTH_A_THREAD = 2**17
"""Waking one takes about as long as passing so many bytes through a program."""
_SHARES_CORES = contextvars.ContextVar("shares_cores", default=False)


@contextlib.contextmanager
def sharing_cores(shares_cores: bool) -> Iterator[None]:
    """If so, each core runs a copy of what is lowered here, so none of them calls for help."""
    token = _SHARES_CORES.set(shares_cores)
    try:
        yield
    finally:
        _SHARES_CORES.reset(token)


def call(
    program: Program, inputs: Sequence[Array], results: Sequence[Value], threads: int
) -> Sequence[Array]:
    operands = [*program.take_constants(), *varying_like(list(inputs), inputs)]
    shapes = tuple((x.shape, x.dtype) for x in results)
    return _generated(
        *operands,
        program=program,
        shapes=shapes,
        threads=threads,
        batch=(),
        is_batched=(False,) * len(inputs),
    )


def _results(*operands: Any, shapes: Sequence[Any], batch: Shape, **_: Any) -> list[Any]:
    like = operands[-1]
    return [
        like.update(
            shape=batch + shape,
            dtype=dtype,
            weak_type=False,
            sharding=like.sharding.update(spec=()),
        )
        for shape, dtype in shapes
    ]


def _batch(
    operands: Sequence[Array],
    axes: Sequence[int | None],
    *,
    batch: Shape,
    is_batched: Sequence[bool],
    **params: Any,
) -> Any:
    """An input has all the batch axes, or none."""
    size = next(x.shape[axis] for x, axis in zip(operands, axes, strict=True) if axis is not None)
    first = len(operands) - len(is_batched)

    def batched(x: Array, axis: int | None, was_batched: bool) -> Array:
        if axis is None and not was_batched:
            return x
        x = x[None] if axis is None else jnp.moveaxis(x, axis, 0)
        x = x if was_batched else jnp.expand_dims(x, range(1, 1 + len(batch)))
        return jnp.broadcast_to(x, (size, *batch, *x.shape[1 + len(batch) :]))

    inputs = map(batched, operands[first:], axes[first:], is_batched)
    flags = tuple(
        flag or axis is not None for flag, axis in zip(is_batched, axes[first:], strict=True)
    )
    results = _generated(
        *operands[:first], *inputs, batch=(size, *batch), is_batched=flags, **params
    )
    return results, [0] * len(results)


def _target(
    *, program: Program, batch: Shape, is_batched: Sequence[bool], threads: int, **_: Any
) -> tuple[str, bytes]:
    loader.start()
    threads = 1 if _SHARES_CORES.get() else threads
    samples = math.prod(batch)
    threads = max(min(threads, samples * program.traffic // _WORTH_A_THREAD), 1)
    tile = program.tile(max(samples // threads, 1), is_batched)
    return loader.TARGET, loader.attribute(program.compile(tile, is_batched), samples, threads)


_generated = extension.foreign_call("generated", _results, _batch, _target)
