"""The last step of most quantized ops: rescale, add the zero point, clamp."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike

from tfl2jax.arrays import Array
from tfl2jax.quant import floats, hybrid
from tfl2jax.quant.encoding import LINEAR, Activation, Encoding, MultiplyAdd, in_two_steps
from tfl2jax.quant.fixed_point import x86_int32
from tfl2jax.quant.rounding import UNBOUNDED, Promise, Rounding, by_15_bits, twice


@dataclass(frozen=True)
class Conventions:
    """The choices on which runtimes differ. The defaults are those of most reference kernels."""

    narrow: Rounding = twice
    wide: Rounding = by_15_bits
    """For 64-bit sums."""
    bounds_to_even: bool = False
    """Whether an activation's bound that lies between two codes goes to the even one."""
    on_the_fly: Callable[..., hybrid.Group] = hybrid.quantize_group
    """How a hybrid op quantizes its float operand."""
    keeps_infinities: bool = False
    """Whether an activation without a bound lets infinities through."""
    multiply_add: MultiplyAdd = in_two_steps
    cast: Callable[[Array], Array] = x86_int32
    """From float32 to int32."""


@dataclass(frozen=True)
class Output:
    encoding: Encoding
    activation: Activation
    conventions: Conventions

    def codes(
        self, x: Array, scale: ArrayLike, limit: int = UNBOUNDED, centre: ArrayLike = 0
    ) -> Array:
        """The codes for `x * scale`, where no `abs(x - centre)` exceeds `limit`."""
        out, how = self.encoding, self.conventions
        bounds = out.bounds_to_even(self.activation) if how.bounds_to_even else self.activation
        rectified = out.limits(bounds)[0] >= out.zero_point
        promise = Promise(limit, rectified, centre)
        rounding = how.wide if x.dtype == np.int64 else how.narrow
        return out.codes(rounding(x, scale, out.scale, promise), bounds)

    def requantized(self, x: Array, scale: float, limit: int = UNBOUNDED) -> Array:
        """Like `codes`, but leaves alone what already has the output's scale."""
        if scale == self.encoding.scale:
            return self.encoding.codes(x, self.activation)
        return self.codes(x, scale, limit)

    @property
    def bits(self) -> int:
        return 8 * self.encoding.dtype.itemsize

    def codes_from_nominal(self, steps: Array, scale: float, zero_point: int = 0) -> Array:
        """For an op whose kernel assumes its output's quantization. Any other is honoured."""
        out = self.encoding
        if abs(out.scale / scale - 1) < 0.01 and out.zero_point == zero_point:
            return out.codes(steps, self.activation)
        return self.codes(steps, scale)

    def saturate(self, x: Array) -> Array:
        """Applies the activation. For a bound that it lacks, kernels use the largest finite one."""
        if self.conventions.keeps_infinities or not floats.is_float(x):
            return self.activation(x)
        (low, high), (lowest, highest) = self.activation, floats.finite_extremes(x.dtype)
        return Activation(lowest if low is None else low, highest if high is None else high)(x)

    @property
    def keeping_infinities(self) -> "Output":
        return replace(self, conventions=replace(self.conventions, keeps_infinities=True))

    def clamp(self, x: Array) -> Array:
        """Applies the activation to floats, or to integers that already have the output's scale."""
        if self.activation == LINEAR or x.dtype.kind not in "iu" or x.dtype.itemsize > 2:
            return self.activation(x)
        return x.clip(*self.encoding.limits(self.activation))
