"""Runs one known program before any model's, since the handler reads XLA's structures by offset."""

import functools
import warnings
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from tfl2jax import threads
from tfl2jax.arrays import Array
from tfl2jax.codegen import primitives, targets
from tfl2jax.codegen.regions import Region
from tfl2jax.codegen.targets import Target
from tfl2jax.kernels import Factor, unchanged


def usable_target() -> Target | None:
    target = targets.best()
    return target if target and _works(target) else None


@functools.cache
def _works(target: Target) -> bool:
    try:
        # On another thread, none of the caller's traces is active.
        threads.submit("self-test", 1, _multiply, target).result()
    except Exception as error:
        warnings.warn(
            f"tfl2jax's generated CPU code failed its self-test with JAX {jax.__version__}, so "
            f"models run several times slower, with the same results: {error!r}",
            RuntimeWarning,
            stacklevel=2,
        )
        return False
    return True


def _multiply(target: Target) -> None:
    w = np.arange(9 * 20).reshape(9, 20).astype(np.int8)
    x, nibbles = w[:2], np.arange(-8, 8).astype(jnp.int4)

    def generated(*operands: Array) -> Sequence[Array]:
        def both(x: Array, nibbles: Array) -> list[Array]:
            sums = region.kernels.matmul(Factor(x), Factor(w), None, unchanged)
            return [sums, *primitives.words(nibbles.astype(np.int8), bits=4)]

        region = Region(target, threads=1)
        return region.run(region.take(both, operands) or ())

    with (
        jax.default_device(jax.local_devices(backend="cpu")[0]),
        jax.transfer_guard("allow"),
        jax.disable_jit(False),
        jax.numpy_rank_promotion("allow"),
    ):
        sums, words = map(np.asarray, jax.jit(generated)(x, nibbles))
    if not np.array_equal(sums, np.matmul(x, w.T, dtype=np.int32)):
        raise ArithmeticError("a product came out wrong")
    if words.view(np.uint32).tolist() != [0xFEDCBA98, 0x76543210]:
        raise ArithmeticError("XLA lays int4 out in another way")
