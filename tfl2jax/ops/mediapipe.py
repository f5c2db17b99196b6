"""The custom ops of MediaPipe's models."""

import itertools
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np

from tfl2jax.arrays import Array
from tfl2jax.errors import InputError
from tfl2jax.ir import Graph, Node, Tensor
from tfl2jax.kernels import PORTABLE, Kernels, Window
from tfl2jax.ops.convolution import convolve_transposed
from tfl2jax.ops.registry import op
from tfl2jax.quant import Output


@op("CUSTOM:Convolution2DTransposeBias", "T, T, T -> T", T="float32")
def upsample(
    x: Array,
    w: Array,
    bias: Array,
    *,
    window: Window,
    graph: Graph,
    node: Node,
    kernels: Kernels,
    to: Output,
) -> Array:
    """Several sizes convolve to the operand's, and only the stored shapes say which is meant."""
    (operand, *_), (result,) = graph.tensors_of(node)
    shape = np.array(x.shape, object)
    for axis, stride in enumerate(window.strides, 1):
        least = 1 if window.padding == "SAME" else w.shape[axis]
        tail = _stored_tail(operand, result, axis, stride)
        if tail is None or not least <= tail < least + stride:
            tail = stride if window.padding == "SAME" else least
        shape[axis] = stride * (x.shape[axis] - 1) + tail
    return convolve_transposed(shape, w, x, bias, window=window, kernels=kernels, to=to)


def _stored_tail(operand: Tensor | None, result: Tensor, axis: int, stride: int) -> int | None:
    """How many pixels the result has from its last step on, if the file fixes both sizes."""
    if operand and all(len(t.shape) == 4 and axis not in t.free_axes for t in (operand, result)):
        return result.shape[axis] - stride * (operand.shape[axis] - 1)
    return None


@op("CUSTOM:MaxPoolingWithArgmax2D", "T -> T, T", T="float32")
def max_pool_with_cells(
    x: Array, *, window: Window, kernels: Kernels, to: Output
) -> tuple[Array, Array]:
    """The second result numbers the winning cell of each window, as a float."""
    # The padding repeats the border, so a cell of it can win.
    padded = kernels.materialize(jnp.pad(x, ((0, 0), *window.pads(x), (0, 0)), mode="edge"))
    taps = list(window.taps(padded, window.positions(x)))
    best, cell = taps[0], jnp.zeros_like(taps[0])
    # Going down each column, only a larger value takes over: not an equal one, and not a NaN.
    for number in np.arange(len(taps)).reshape(window.size).T.ravel()[1:]:
        is_larger = taps[number] > best
        best = jnp.where(is_larger, taps[number], best)
        cell = jnp.where(is_larger, np.float32(number), cell)
    return to.activation(best), cell


@op("CUSTOM:MaxUnpooling2D", "T, T -> T", T="float32")
def unpool(x: Array, cells: Array, *, window: Window, to: Output) -> Array:
    if window.size != window.strides:
        raise InputError("its strides must equal its window")
    (batch, height, width, depth), (rows, columns) = x.shape, window.size
    numbers = np.arange(rows * columns, dtype=np.int32).reshape(rows, 1, columns, 1)
    is_chosen = cells.astype(np.int32)[:, :, None, :, None] == numbers
    spread = jnp.where(is_chosen, x[:, :, None, :, None], 0)
    return to.activation(spread.reshape(batch, height * rows, width * columns, depth))


def _is_version_2(graph: Graph, node: Node) -> bool:
    """The first versions of these ops have other options and another meaning."""
    return node.version == 2


def _rotation(angle: Array) -> Array:
    return jnp.array([[jnp.cos(angle), -jnp.sin(angle)], [jnp.sin(angle), jnp.cos(angle)]])


@op("CUSTOM:Landmarks2TransformMatrix", "float32 -> float32", when=_is_version_2)
def crop_matrix(
    landmarks: Array,
    *,
    subset_idxs: Sequence[int],
    left_rotation_idx: int,
    right_rotation_idx: int,
    target_rotation_radians: float,
    output_height: int,
    output_width: int,
    scale_x: float,
    scale_y: float,
    multiplier: float = 1.0,
) -> Array:
    """The matrix from the pixels of an upright crop round some landmarks to their space."""
    points = jnp.reshape(landmarks, (-1, 3))[:, :2] * multiplier
    across, down = points[right_rotation_idx] - points[left_rotation_idx]
    upright = _rotation(target_rotation_radians - jnp.arctan2(down, across))
    turned = PORTABLE.dot(points[np.int32(subset_idxs)], upright.T)
    low, high, size = (
        turned.min(axis=0),
        turned.max(axis=0),
        np.float32([output_width, output_height]),
    )
    linear = upright.T * (np.float32([scale_x, scale_y]) * (high - low) / size)
    shift = PORTABLE.dot((low + high) / 2, upright) - PORTABLE.dot(size / 2, linear.T)
    return jnp.eye(4, dtype=np.float32).at[:2, :2].set(linear).at[:2, 3].set(shift)[None]


def _transformed(points: Array, matrix: Array) -> Array:
    rows = matrix.reshape(4, 4)[:2]
    return points[..., :1] * rows[:, 0] + points[..., 1:2] * rows[:, 1] + rows[:, 3]


@op("CUSTOM:TransformLandmarks", "T, T -> T", T="float32", when=_is_version_2)
def transform_landmarks(landmarks: Array, matrix: Array) -> Array:
    return jnp.concatenate([_transformed(landmarks, matrix), landmarks[..., 2:]], axis=-1)


@op("CUSTOM:TransformTensorBilinear", "T, T -> T", T="float32", when=_is_version_2)
def crop(x: Array, matrix: Array, *, output_height: int, output_width: int) -> Array:
    (image,), last = jnp.asarray(x), np.float32(x.shape[2:0:-1]) - 1
    pixels = np.stack(np.meshgrid(range(output_width), range(output_height)), axis=-1)
    points = _transformed(np.float32(pixels + 0.5), matrix) - 0.5
    total, corner = jnp.zeros((), np.float32), jnp.floor(points)
    for step in itertools.product(np.float32([0, 1]), repeat=2):
        neighbour = corner + np.float32(step)
        column, row = jnp.unstack(neighbour.clip(0, last).astype(np.int32), axis=-1)
        total += image[row, column] * (1 - abs(points - neighbour)).prod(axis=-1, keepdims=True)
    is_inside = ((points >= 0) & (points <= last)).all(axis=-1, keepdims=True)
    return jnp.where(is_inside, total, 0)[None]
