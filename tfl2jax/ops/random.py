"""Random numbers. The stateful ops have LiteRT's distributions, but JAX's generator."""

import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tfl2jax.arrays import Array
from tfl2jax.ir import Graph, Node
from tfl2jax.limits import ceil_div
from tfl2jax.ops.registry import op
from tfl2jax.ops.shapes import sizes_of
from tfl2jax.ops.variables import State, generator_key
from tfl2jax.quant import Encoding

GENERATING_OPS = ("RANDOM_UNIFORM", "RANDOM_STANDARD_NORMAL", "MULTINOMIAL")


def initial_generator(graph: Graph, node: Node) -> Array:
    """Without seeds, the node's place stands in for them, so that runs can be repeated."""
    seeds = [node.options[name] % 2**64 for name in ("seed", "seed2")]
    entropy = seeds if any(seeds) else [graph.index, node.index, 1]
    return np.random.SeedSequence(entropy).generate_state(2)


def _next_key(graph: Graph, node: Node, state: State) -> Array:
    name = generator_key(graph, node)
    kept, used = jax.random.split(jax.random.wrap_key_data(state[name], impl="threefry2x32"))
    state[name] = jax.random.key_data(kept)
    return used


_SAMPLED = "static index -> float32"


@op("RANDOM_UNIFORM", _SAMPLED, ignores="seed seed2", sampler=jax.random.uniform)
@op("RANDOM_STANDARD_NORMAL", _SAMPLED, ignores="seed seed2", sampler=jax.random.normal)
def sample(
    shape: Array, *, sampler: Callable[..., Array], graph: Graph, node: Node, state: State
) -> Array:
    return sampler(_next_key(graph, node, state), sizes_of(shape), np.float32)


@op("MULTINOMIAL", "float32, static int32 -> index", ignores="seed seed2")
def sample_classes(
    logits: Array, count: Array, *, out: Encoding, graph: Graph, node: Node, state: State
) -> Array:
    finite = jnp.where(jnp.isfinite(logits), logits, -np.inf)[:, None]
    shape = logits.shape[0], count.item()
    return jax.random.categorical(_next_key(graph, node, state), finite, shape=shape).astype(
        out.dtype
    )


@op(
    "STABLEHLO_RNG_BIT_GENERATOR",
    "T -> T, int32|uint32|int64|uint64",
    T="uint64 int64",
    only={"algorithm": ["DEFAULT", "PHILOX", "THREEFRY"]},
)
def random_bits(seed: Array, *, algorithm: str, graph: Graph, node: Node) -> tuple[Array, Array]:
    """The seed is a key, a counter, and for Philox perhaps the counter's upper half."""
    result = graph.tensors[node.outputs[1]]
    each, words = 2 if algorithm == "THREEFRY" else 4, result.dtype.itemsize // 4
    count = math.prod(result.shape) * words
    seed, steps = jnp.asarray(seed), ceil_div(count, each)
    halves = lax.bitcast_convert_type(seed, np.uint32)
    counter = list(
        lax.bitcast_convert_type(seed[1] + jnp.arange(steps, dtype=seed.dtype), np.uint32).T
    )
    if algorithm == "THREEFRY":
        block = _threefry(halves[0], counter)
    else:
        block = _philox(halves[0], [*counter, *(jnp.full(steps, n) for n in halves[2 % len(seed)])])
    bits = jnp.stack(block, axis=1).ravel()[:count].reshape(*result.shape, *[2] * (words - 1))
    return seed.at[1].add(steps), lax.bitcast_convert_type(bits, result.dtype)


def _threefry(key: Array, block: Sequence[Array]) -> Sequence[Array]:
    """Threefry-2x32 with 20 rounds (Salmon et al., 2011)."""
    keys = [key[0], key[1], key[0] ^ key[1] ^ np.uint32(0x1BD11BDA)]
    a, b = block[0] + keys[0], block[1] + keys[1]
    for injection in range(1, 6):
        for bits in (13, 15, 26, 6) if injection % 2 else (17, 29, 16, 24):
            a = a + b
            b = a ^ (b << bits | b >> (32 - bits))
        a, b = a + keys[injection % 3], b + keys[(injection + 1) % 3] + injection
    return a, b


def _philox(key: Array, block: Sequence[Array]) -> Sequence[Array]:
    """Philox-4x32 with 10 rounds, from the same paper."""
    a, b, c, d = block
    for _ in range(10):
        left, right = (
            a.astype(np.uint64) * np.uint64(0xD2511F53),
            c.astype(np.uint64) * np.uint64(0xCD9E8D57),
        )
        high_a, low_a, high_c, low_c = (
            x.astype(np.uint32) for x in (left >> 32, left, right >> 32, right)
        )
        a, b, c, d = high_c ^ b ^ key[0], low_c, high_a ^ d ^ key[1], low_a
        key = key + np.uint32([0x9E3779B9, 0xBB67AE85])
    return a, b, c, d
