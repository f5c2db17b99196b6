"""TFLite Micro's Signal ops that keep earlier samples or frames.

A result that is not valid yet holds zeros, where the kernels leave it unwritten.
"""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from tfl2jax.arrays import Array
from tfl2jax.errors import InputError
from tfl2jax.ir import Tensor
from tfl2jax.kernels import Kernels
from tfl2jax.limits import ceil_div
from tfl2jax.ops.facts import Facts, HiddenState
from tfl2jax.ops.registry import op

_COUNTER = "int32", ()


def _delayed(x: Tensor, options: Mapping[str, Any]) -> HiddenState:
    return [(x.type, (*x.shape[:-1], options["delay_length"]))]


@op(
    "CUSTOM:SignalDelay",
    "int16, state int16 -> int16",
    ignores="delay_length",
    facts=Facts(hidden_state=_delayed),
)
def delay(x: Array, earlier: Array) -> list[Array]:
    return jnp.split(jnp.concatenate([earlier, x], -1), [x.shape[-1]], -1)


def _unframed(x: Tensor, options: Mapping[str, Any]) -> HiddenState:
    size, step = options["frame_size"], options["frame_step"]
    span = size if options["prefill"] else ceil_div(size, step) * step
    return [(x.type, (*x.shape[:-1], span - step)), _COUNTER]


@op(
    "CUSTOM:SignalFramer",
    "int16, state int16, state int32 -> int16, bool",
    facts=Facts(hidden_state=_unframed),
)
def cut_frames(
    x: Array, earlier: Array, seen: Array, *, frame_size: int, frame_step: int, prefill: bool
) -> tuple[Array, Array, Array, Array]:
    """`seen` counts samples, until `earlier` is full."""
    length, needed = x.shape[-1], 0 if prefill else earlier.shape[-1]
    if frame_step < 1 or length % frame_step:
        raise InputError(f"it takes whole steps of {frame_step} samples")
    samples = jnp.concatenate([earlier, x], -1)
    starts = np.arange(0, length, frame_step, dtype=np.int32)
    frames = samples[..., starts[:, None] + np.arange(frame_size)]
    is_valid = seen + starts >= needed
    frames = jnp.where(is_valid[:, None], frames, 0)
    return frames, is_valid.all(), samples[..., length:], jnp.minimum(seen + length, needed)


def _overlap(x: Tensor, _: Mapping[str, Any]) -> HiddenState:
    return [(x.type, (*x.shape[:-2], x.shape[-1]))]


@op(
    "CUSTOM:SignalOverlapAdd",
    "T, state T -> T",
    T="int16 float32",
    ignores="T",
    facts=Facts(hidden_state=_overlap),
)
def overlap_and_add(
    frames: Array, rest: Array, *, frame_step: int, kernels: Kernels
) -> tuple[Array, Array]:
    if not 0 < frame_step <= frames.shape[-1]:
        raise InputError(f"its step of {frame_step} does not fit its frames")

    def add(rest: Array, frame: Array) -> tuple[Array, Array]:
        if frame.dtype == np.int16:
            wide = rest.astype(np.int32) + frame.astype(np.int32)
            total = wide.clip(-(2**15), 2**15 - 1).astype(np.int16)
        else:
            total = rest + frame
        done, left = jnp.split(total, [frame_step], -1)
        return jnp.concatenate([left, jnp.zeros_like(done)], -1), done

    rest, steps = kernels.scan(add, jnp.asarray(rest), jnp.moveaxis(frames, -2, 0), reverse=False)
    return jnp.moveaxis(steps, 0, -2).reshape(*frames.shape[:-2], -1), rest


def _stack(x: Tensor, options: Mapping[str, Any]) -> HiddenState:
    frames = options["stacker_left_context"] + 1 + options["stacker_right_context"]
    return [(x.type, (frames, options["num_channels"])), _COUNTER]


@op(
    "CUSTOM:SignalStacker",
    "int16, state int16, state int32 -> int16, bool",
    ignores="num_channels stacker_left_context",
    facts=Facts(hidden_state=_stack),
)
def stack_frames(
    frame: Array, stack: Array, seen: Array, *, stacker_right_context: int, stacker_step: int
) -> tuple[Array, Array, Array, Array]:
    """The first frame also stands for those before it. `seen` goes back after each valid stack."""
    stack = jnp.where(seen == 0, frame, jnp.concatenate([stack[1:], frame[None]]))
    full, seen = stacker_right_context + 1, seen + 1
    is_valid = (seen == full) | (seen == full + stacker_step)
    return jnp.where(is_valid, stack.ravel(), 0), is_valid, stack, jnp.where(is_valid, full, seen)
