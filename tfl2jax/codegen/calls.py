"""The primitive that calls a program. `vmap` adds to its samples."""

import contextlib
import contextvars
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from tfl2jax import extension
from tfl2jax.arrays import Array, varying_like
from tfl2jax.codegen import loader
from tfl2jax.codegen.equations import Value
from tfl2jax.codegen.programs import Program
from tfl2jax.codegen.views import Shape

_WORTH_A_THREAD = 2**16
"""Waking one takes about so many cycles."""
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
    # As bytes, since JAX would narrow 64-bit values, and the code would read past their end.
    constants = [x.view(np.uint8) for x in program.take_constants()]
    operands = [*constants, *varying_like(list(inputs), inputs)]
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
    grown = size, *batch

    def with_all_axes(x: Array, axis: int | None, was_batched: bool) -> Array:
        x = x[None] if axis is None else jnp.moveaxis(x, axis, 0)
        x = x if was_batched else jnp.expand_dims(x, range(1, len(grown)))
        return jnp.broadcast_to(x, grown + x.shape[len(grown) :])

    first = len(operands) - len(is_batched)
    batched, flags = list(operands[:first]), []
    inputs = zip(operands[first:], axes[first:], is_batched, strict=True)
    for place, (x, axis, was_batched) in enumerate(inputs):
        flags.append(
            varies := was_batched or axis is not None or place in params["program"].aliases
        )
        batched.append(with_all_axes(x, axis, was_batched) if varies else x)
    results = _generated(*batched, batch=grown, is_batched=tuple(flags), **params)
    return results, [0] * len(results)


def _target(
    *, program: Program, batch: Shape, is_batched: Sequence[bool], threads: int, **_: Any
) -> extension.ForeignCall:
    loader.start()
    samples = math.prod(batch)
    worthwhile = int(samples * program.cycles // _WORTH_A_THREAD)
    threads = 1 if _SHARES_CORES.get() else max(min(threads, worthwhile), 1)
    if 0 < samples < threads:
        compiled, threads = program.compile(samples, is_batched, team=threads), 1
    else:
        compiled = program.compile(program.tile(samples // threads or 1, is_batched), is_batched)
    attribute = loader.attribute(compiled, samples, threads, is_long=worthwhile > 1)
    aliases = {place - len(is_batched): output for place, output in program.aliases.items()}
    return extension.ForeignCall(loader.TARGET, attribute, aliases)


_generated = extension.foreign_call("generated", _results, _batch, _target)
