"""How a tensor's integer codes stand for real values."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np

from tfl2jax.arrays import Array, is_traced, namespace, traced_once
from tfl2jax.errors import UnsupportedError
from tfl2jax.ir import Tensor, bits_of, code_range
from tfl2jax.quant.fixed_point import in_vectors, round_away, x86_int32
from tfl2jax.quant.floats import larger, narrowed, quotient, smaller


class Activation(NamedTuple):
    """A member of the ReLU family, as the real bounds to which it clamps."""

    low: float | None = None
    high: float | None = None

    def __call__(self, x: Array) -> Array:
        x = x if self.low is None else larger(x, x.dtype.type(self.low))
        return x if self.high is None else smaller(x, x.dtype.type(self.high))


ACTIVATIONS = {
    "NONE": Activation(),
    "RELU": Activation(0, None),
    "RELU6": Activation(0, 6),
    "RELU_N1_TO_1": Activation(-1, 1),
    "RELU_0_TO_1": Activation(0, 1),
}
LINEAR = ACTIVATIONS["NONE"]


def true_divide(x: Array, divisor: Array | float) -> Array:
    """A correctly rounded float32 quotient."""
    return quotient(x, namespace(divisor).asarray(divisor, np.float32))


def without_gradient(x: Array) -> Array:
    """Marks a value that is about to be rounded, so that nobody takes zeros for its gradient."""
    return _refuses_gradient(x) if is_traced(x) else x


@jax.custom_jvp
def _refuses_gradient(x: Array) -> Array:
    return x


@_refuses_gradient.defjvp
def _refuse(*_: Any) -> Any:
    raise UnsupportedError(
        "This model rounds to integers, so its gradient would be zero. Load it with "
        'arithmetic="float" (no rounding) or arithmetic="fake_quant" (straight-through gradients).'
    )


def straight_through(value: Array, smooth: Array) -> Array:
    """`value`, with the derivative of `smooth`, which has its shape and type."""
    return _straight_through(value, smooth) if is_traced(smooth) else value


_straight_through = jax.custom_jvp(lambda value, _: value)
_straight_through.defjvp(lambda pair, tangents: (_straight_through(*pair), tangents[1]))


@traced_once
def unfused(product: Array) -> Array:
    """Keeps the compiler from joining a product with the next sum, which would skip a rounding."""
    # XLA flushes such values anyway. A test for NaN would not do: the compiler can rule that out.
    is_subnormal = abs(product) < np.finfo(product.dtype).tiny
    return namespace(product).where(is_subnormal, product.dtype.type(0), product)


def in_two_steps(a: Array, b: Array, c: Array) -> Array:
    """`a * b + c`, as a build for x86-64 has it."""
    return unfused(a * b) + c


def in_one_step(a: Array, b: Array, c: Array) -> Array:
    """`a * b + c` in float32 with one rounding, as compilers for Arm have it."""
    with jax.enable_x64(True):
        a, b, c = (namespace(x).asarray(x, np.float64) for x in (a, b, c))
        return narrowed(a * b + c, np.dtype(np.float32))


MultiplyAdd = Callable[[Array, Array, Array], Array]


@dataclass(frozen=True, eq=False)
class Encoding:
    """`real = scale * (code - zero_point)`. The defaults describe an unquantized tensor."""

    dtype: np.dtype[Any]
    scale: Any = 1.0
    """In float64, because LiteRT widens scales before it combines them. A vector along `axis`."""
    zero_point: Any = 0
    axis: int | None = None

    @classmethod
    def of(cls, tensor: Tensor) -> "Encoding":
        if not tensor.is_quantized or (stored := tensor.quantization) is None:
            return cls(tensor.dtype)
        if stored.axis is None:
            return cls(tensor.dtype, stored.scale, stored.zero_point)
        zero_point = stored.zero_point.astype(np.int32) if stored.zero_point.any() else 0
        return cls(tensor.dtype, stored.scale.astype(np.float64), zero_point, stored.axis)

    def same_as(self, other: "Encoding") -> bool:
        return bool(np.all(self.scale == other.scale) & np.all(self.zero_point == other.zero_point))

    def limits(self, activation: Activation = LINEAR) -> tuple[int, int]:
        """The lowest and the highest code that an activation lets through."""
        lowest, highest = code_range(self.dtype)

        def code(bound: float) -> int:
            steps = float(round_away(np.float32(bound) / np.float32(self.scale)))
            return int(np.clip(self.zero_point + steps, lowest, highest))

        low, high = activation
        return lowest if low is None else code(low), highest if high is None else code(high)

    @property
    def implies_relu(self) -> bool:
        """Converters drop a ReLU where no code stands for a negative value."""
        return bool(np.any(self.zero_point == self.limits()[0]))

    def bounds_to_even(self, activation: Activation) -> Activation:
        """The activation with each bound moved onto its nearest code, and ties to the even one."""

        def moved(bound: float) -> float:
            code = np.rint(np.float32(bound) / np.float32(self.scale) + np.float32(self.zero_point))
            return float((code - self.zero_point) * self.scale)

        return Activation(*(None if bound is None else moved(bound) for bound in activation))

    def codes(self, steps: Array, activation: Activation = LINEAR) -> Array:
        """Codes from int32 multiples of the scale, saturating."""
        zero_point = self.along(self.zero_point, steps, np.int32)
        return (steps + zero_point).clip(*self.limits(activation)).astype(self.dtype)

    def steps(self, codes: Array) -> Array:
        """The int32 multiples of the scale that codes stand for."""
        return codes.astype(np.int32) - self.along(self.zero_point, codes, np.int32)

    def dequantize(self, codes: Array) -> Array:
        steps = codes if self.dtype == np.int64 else self.steps(codes)
        return steps.astype(np.float32) * self.along(self.scale, codes, np.float32)

    def quantize(
        self, real: Array, *, saturate: bool, cast: Callable[[Array], Array] = x86_int32
    ) -> Array:
        """With ties away from zero. Without `saturate`, `cast` decides what int32 cannot hold."""
        xp = namespace(real)
        steps = round_away(true_divide(real, self.along(self.scale, real, np.float32)))
        if saturate:
            return self.codes(xp.nan_to_num(steps).clip(-(2.0**30), 2.0**30).astype(np.int32))
        return self.codes(cast(steps))

    def nearest(self, real: Array) -> tuple[Array, Array]:
        """The nearest values that codes stand for, and where that took no saturation."""
        scale, zero_point = (self.along(v, real, np.float32) for v in (self.scale, self.zero_point))
        steps = round_away(true_divide(real, np.where(scale > 0, scale, np.float32(1))))
        kept = steps.clip(*(np.float32(limit) - zero_point for limit in self.limits()))
        return kept * scale, kept == steps

    def along(self, values: Any, like: Array, dtype: Any) -> Array:
        values = np.asarray(values, dtype)
        if self.axis is None or not values.ndim:
            return values[()]
        return values.reshape(-1, *[1] * (like.ndim - 1 - self.axis))


@dataclass(frozen=True, eq=False)
class Quantized:
    """A quantized operand, as a rule receives it."""

    codes: Array
    encoding: Encoding

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.codes.shape)

    @property
    def scale(self) -> Any:
        return self.encoding.scale

    @property
    def zero_point(self) -> Any:
        return self.encoding.zero_point

    @property
    def steps(self) -> Array:
        return self.encoding.steps(self.codes)

    @property
    def real(self) -> Array:
        return self.encoding.dequantize(self.codes)

    def real_by_vectors(self, multiply_add: MultiplyAdd = in_two_steps) -> Array:
        """As LiteRT's optimized code has it. The last bit decides the order of tied scores."""
        scale, offset = np.float32(self.scale), np.float32(-self.zero_point * self.scale)
        vectorized = multiply_add(self.codes.astype(np.float32), scale, offset)
        return in_vectors(8, vectorized, unfused(self.real))

    @property
    def limit(self) -> int:
        """No `abs(steps)` is larger."""
        lowest, highest = self.encoding.limits()
        return int(np.max(np.maximum(highest - self.zero_point, self.zero_point - lowest)))


@dataclass(frozen=True, eq=False)
class Blocks:
    """A matrix whose rows have one scale, and perhaps one zero point, for each run of entries."""

    codes: Array
    scales: Array
    zero_points: Array | None
    bits: int

    @classmethod
    def of(cls, tensor: Tensor, codes: Array, values: Mapping[int, Array]) -> "Blocks":
        blocks = tensor.block_quantization
        assert blocks
        scales = values[blocks.scales].reshape(*codes.shape[:-1], -1)
        offsets = None if blocks.zero_points is None else values[blocks.zero_points]
        offsets = None if offsets is None else offsets.reshape(scales.shape)
        return cls(codes, scales, offsets, bits_of(tensor.dtype))

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.codes.shape)

    @property
    def real(self) -> Array:
        runs = self.codes.reshape(*self.scales.shape, -1).astype(np.float32)
        if self.zero_points is not None:
            runs = runs - self.zero_points[..., None].astype(np.float32)
        return (runs * self.scales[..., None].astype(np.float32)).reshape(self.shape)
