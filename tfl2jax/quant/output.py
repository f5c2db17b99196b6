"""The last step of most quantized ops: rescale, add the zero point, clamp."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from tfl2jax.arrays import Array
from tfl2jax.quant.encoding import LINEAR, Activation, Encoding
from tfl2jax.quant.rounding import UNBOUNDED, Promise, Rounding


@dataclass(frozen=True)
class Output:
    encoding: Encoding
    activation: Activation
    rounding: Rounding
    wide_rounding: Rounding
    """For 64-bit sums."""

    def codes(self, x: Array, scale: ArrayLike, limit: int = UNBOUNDED) -> Array:
        """The codes for `x * scale`, where no `abs(x)` exceeds `limit`."""
        out = self.encoding
        promise = Promise(limit, rectified=out.limits(self.activation)[0] >= out.zero_point)
        rounding = self.wide_rounding if x.dtype == np.int64 else self.rounding
        return out.codes(rounding(x, scale, out.scale, promise), self.activation)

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

    def clamp(self, x: Array) -> Array:
        """Applies the activation to floats, or to integers that already have the output's scale."""
        if self.activation == LINEAR or x.dtype.kind not in "iu" or x.dtype.itemsize > 2:
            return self.activation(x)
        return x.clip(*self.encoding.limits(self.activation))
