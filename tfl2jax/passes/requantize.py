"""Turns trained real weights back into codes, with new scales where the file's have no room."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tfl2jax.errors import InputError
from tfl2jax.ir import Graph, Quantization, SparseLevel, Tensor, code_range, frozen
from tfl2jax.passes import circle, ranges, real, refitting
from tfl2jax.quant import Encoding, sparse
from tfl2jax.quant.fixed_point import round_away

Values = NDArray[Any]

_LARGEST_BIAS = {4: 2**30, 8: 2**46}
"""By the size of its type. LiteRT's sums have 32 or 48 bits, and the products need the rest."""

_SAME_SCALE = 1e-6
"""The relative gap within which two products of float32 scales count as one."""


def with_real_weights(
    graph: Graph,
    values: Mapping[int, Values],
    key_of: Callable[[int], str],
    *,
    observed: Mapping[int, refitting.Range],
    is_circle: bool,
    is_called: bool,
    saturates: bool,
) -> Graph:
    """`graph` is the file's, and `values` are its params as the differentiable form has them.

    `saturates` says that this form itself clips each weight whose range is not its own to change.
    Activations get encodings that fit the ranges which were `observed`.
    """
    fit = _Fit(graph, values, key_of, saturates)
    if fit.changed or observed:
        as_run = circle.with_float_islands(graph) if is_circle else graph
        coded = {index: values[index] for index in values.keys() & fit.before.keys()}
        for group, encoding in refitting.refitted(as_run, observed, coded) if observed else ():
            fit.set(group, encoding)
        sharers = ranges.scale_sharers(as_run, is_called=is_called)
        if saturates:
            sharers = {index: group for index, group in sharers.items() if len(group) == 1}
        fit.widen_weights(sharers)
        fit.match_biases(sharers)
        fit.widen_blocks()
    return replace(graph, tensors=tuple(map(fit.tensor, range(len(graph.tensors)))))


class _Fit:
    def __init__(
        self,
        graph: Graph,
        values: Mapping[int, Values],
        key_of: Callable[[int], str],
        saturates: bool,
    ):
        self.saturates = saturates
        self.graph, self.values, self.key_of = graph, dict(values), key_of
        self.before = real.real_encodings(graph)
        self.encodings = dict(self.before)
        self.changed = {index for index in values if self._has_changed(index)}
        for index in self.changed:
            if not np.isfinite(values[index]).all():
                raise InputError(
                    f"The param {key_of(index)!r} holds NaN or infinity, which no integer "
                    "stands for."
                )

    def _has_changed(self, index: int) -> bool:
        """Whether a weight that is stored as codes needs other ones."""
        tensor = self.graph.tensors[index]
        if blocks := tensor.block_quantization:
            if not np.array_equal(self._entries(blocks.scales), self._stored(blocks.scales)):
                return True
        elif index not in self.before:
            return False
        return not np.array_equal(self.values[index], self._real_in_file(index))

    def _real_in_file(self, index: int) -> Values:
        tensor = self.graph.tensors[index]
        return np.asarray(real.real_values(self.graph, tensor, self.before.get(index)))

    def _stored(self, index: int) -> Values:
        return np.asarray(self.graph.tensors[index].data)

    def _entries(self, index: int) -> Values:
        """The scales or the zero points of some blocks."""
        is_plain = index in self.values and index not in self.before
        return self.values[index] if is_plain else self._stored(index)

    def _is_rescaled(self, index: int) -> bool:
        return not self.encodings[index].same_as(self.before[index])

    def set(self, group: frozenset[int], encoding: Encoding) -> None:
        scale = np.float32(encoding.scale).astype(np.float64)
        zero_point = np.int64(encoding.zero_point)
        for index in group & self.encodings.keys():
            self.encodings[index] = replace(self.before[index], scale=scale, zero_point=zero_point)

    def widen_weights(self, sharers: Mapping[int, frozenset[int]]) -> None:
        for index in sorted(self.changed & sharers.keys()):
            wider = ranges.widened(self.encodings[index], self.values[index])
            if not wider.same_as(self.encodings[index]):
                self.set(sharers[index], wider)

    def match_biases(self, sharers: Mapping[int, frozenset[int]]) -> None:
        """Widening a weight for one bias may move another, so this goes on until none moves."""
        uses: dict[int, list[ranges.BiasUse]] = {}
        for use in ranges.bias_uses(self.graph):
            uses.setdefault(use.bias, []).append(use)
        for _ in range(len(uses) + 2):
            moved = [bias for bias, own in uses.items() if self._match(bias, own, sharers)]
            if not moved:
                return
        raise InputError(
            f"The layers that share the bias {self.key_of(moved[0])!r} cannot agree on its scale."
        )

    def _bias_scale(self, use: ranges.BiasUse) -> Values:
        product = np.asarray(math.prod(self.encodings[index].scale for index in use.factors))
        old = math.prod(self.before[index].scale for index in use.factors)
        is_relative = use.is_declared and np.all(old)
        return self.before[use.bias].scale * (product / old) if is_relative else product

    def _match(
        self, bias: int, uses: list[ranges.BiasUse], sharers: Mapping[int, frozenset[int]]
    ) -> bool:
        """Gives a bias the scale of its layers. Returns whether a weight had to widen for that."""
        rescaled = [index for use in uses for index in use.factors if self._is_rescaled(index)]
        if not (rescaled or bias in self.changed):
            return False
        if bias not in self.values:
            raise self._no_room(rescaled[0], f"the bias {self.key_of(bias)!r} is not a constant")
        values, has_moved = self.values[bias].reshape(-1), False
        scales = np.broadcast_arrays(values, *map(self._bias_scale, uses))[1:]
        least = abs(values.astype(np.float64)) / _LARGEST_BIAS[self.before[bias].dtype.itemsize]
        is_as_in_file = values == self._real_in_file(bias).reshape(-1)
        is_as_in_file &= scales[0] >= self.before[bias].scale
        needed = np.max([*scales, np.where(is_as_in_file, 0, least)], axis=0)
        for use, scale in zip(uses, scales, strict=True):
            if (is_short := scale < needed * (1 - _SAME_SCALE)).any():
                *others, weight = use.factors
                if weight not in sharers or weight not in self.values:
                    raise self._no_room(bias, f"the scale of {self.key_of(weight)!r} is fixed")
                old = self.encodings[weight]
                rest = math.prod((self.encodings[index].scale for index in others), start=1.0)
                per_unit = np.divide(scale, old.scale, np.full(scale.shape, rest), where=scale > 0)
                wider = np.where(is_short, needed / per_unit, old.scale)
                wider = wider.max() if old.axis is None else wider
                self.set(sharers[weight], replace(old, scale=wider))
                has_moved = True
        scale = self._bias_scale(uses[0])
        axis = self.values[bias].ndim - 1 if scale.ndim else None
        self.encodings[bias] = replace(self.before[bias], scale=scale, axis=axis)
        return has_moved

    def _no_room(self, index: int, reason: str) -> InputError:
        return InputError(
            f"The param {self.key_of(index)!r} lies outside the range that its codes can hold, "
            f"which cannot be widened: {reason}. Clip it, or set the ranges with "
            "with_quantization."
        )

    def _in_blocks(self, index: int) -> tuple[Encoding, Values]:
        """A blockwise weight with one block in each row, which makes each block a channel."""
        tensor = self.graph.tensors[index]
        blocks = tensor.block_quantization
        assert blocks
        scales = self._entries(blocks.scales).reshape(-1).astype(np.float64)
        zero_points: Any = 0
        if blocks.zero_points is not None:
            zero_points = self._entries(blocks.zero_points).reshape(-1).astype(np.float64)
        rows = self.values[index].reshape(len(scales), -1)
        return Encoding(tensor.dtype, scales, zero_points, axis=0), rows

    def widen_blocks(self) -> None:
        for index in sorted(self.changed):
            if blocks := self.graph.tensors[index].block_quantization:
                encoding, rows = self._in_blocks(index)
                wider = ranges.widened(encoding, rows, keeps_zero_point=True)
                if blocks.zero_points is not None and blocks.zero_points not in self.before:
                    wider = ranges.widened(encoding, rows)
                    old = self._stored(blocks.zero_points)
                    moved = wider.zero_point.astype(old.dtype)
                    self.values[blocks.zero_points] = moved.reshape(old.shape)
                old = self._stored(blocks.scales)
                self.values[blocks.scales] = _rounded_up(wider.scale, old.dtype).reshape(old.shape)

    def tensor(self, index: int) -> Tensor:
        tensor = self.graph.tensors[index]
        if tensor.block_quantization:
            if index not in self.values or not self._has_changed(index):
                return tensor
            codes = self._codes(index, *self._in_blocks(index))
            return replace(tensor, data=frozen(codes.reshape(tensor.shape)))
        if index not in self.encodings:
            return replace(tensor, data=self.values[index]) if index in self.values else tensor
        encoding = self.encodings[index]
        if (is_rescaled := self._is_rescaled(index)) and tensor.quantization:
            quantization = Quantization(encoding.scale, encoding.zero_point, encoding.axis)
            tensor = replace(tensor, quantization=quantization)
        if index not in self.values or not (is_rescaled or index in self.changed):
            return tensor
        codes = self._codes(index, encoding, self.values[index])
        return _with_sparse(tensor, codes) if tensor.sparsity else replace(tensor, data=codes)

    def _codes(self, index: int, encoding: Encoding, values: Values) -> Values:
        scale = np.asarray(encoding.along(encoding.scale, values, np.float64))
        codes = np.asarray(round_away(values / np.where(scale == 0, np.inf, scale)))
        codes = codes + np.asarray(encoding.along(encoding.zero_point, values, np.float64))
        lowest, highest = ranges.weight_limits(encoding)
        if encoding.dtype.itemsize > 2:
            return self._bias_codes(index, codes.clip(max(lowest, -(2**62)), min(highest, 2**62)))
        if not np.isfinite(scale).all():
            raise self._no_room(index, "its scale would be too large for the file's type")
        is_past = (codes < code_range(encoding.dtype)[0] - 1) | (codes > highest + 1)
        if is_past.any() and not self.saturates:
            raise self._no_room(index, "an input, a variable or an op relies on that range")
        return frozen(codes.clip(lowest, highest).astype(np.int64), encoding.dtype)

    def _bias_codes(self, index: int, codes: Values) -> Values:
        """A float32 cannot hold every wide code, so an entry that has not moved keeps its own."""
        is_same = self.values[index] == self._real_in_file(index)
        is_same &= self.encodings[index].scale == self.before[index].scale
        stored = self._stored(index)
        return frozen(np.where(is_same, stored, codes.astype(np.int64)), stored.dtype)


def _rounded_up(scales: Values, dtype: np.dtype[Any]) -> Values:
    with np.errstate(over="ignore"):
        nearest = scales.astype(dtype)
        is_short = nearest.astype(np.float32) < scales
        return np.where(is_short, np.nextafter(nearest, np.array(np.inf, dtype)), nearest)


def _with_sparse(tensor: Tensor, dense: Values) -> Tensor:
    """Where training has filled in what the file leaves out, every block is listed."""
    assert tensor.sparsity
    left_out = np.delete(dense.reshape(-1), sparse.positions(tensor))
    if left_out.any():
        tensor = replace(tensor, sparsity=replace(tensor.sparsity, levels=_full_levels(tensor)))
    return replace(tensor, data=frozen(dense.reshape(-1)[sparse.positions(tensor)]))


def _full_levels(tensor: Tensor) -> tuple[SparseLevel, ...]:
    sparsity = tensor.sparsity
    assert sparsity
    by_axis = dict(zip(sparsity.traversal_order, sparsity.levels, strict=True))
    sizes = dict(enumerate(tensor.shape))
    for block, axis in enumerate(sparsity.block_map, len(tensor.shape)):
        sizes[block] = by_axis[block].dense_size
        sizes[axis] //= sizes[block]
    levels, count = [], 1
    for axis, level in by_axis.items():
        if level.segments is not None:
            segments = np.arange(count + 1, dtype=np.int32) * sizes[axis]
            indices = np.tile(np.arange(sizes[axis], dtype=np.int32), count)
            level = SparseLevel(level.dense_size, segments, indices)
        levels.append(level)
        count *= sizes[axis]
    return tuple(levels)
