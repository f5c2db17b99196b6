"""The last step of most quantized ops: rescale, add the zero point, clamp."""

from dataclasses import dataclass

from numpy.typing import ArrayLike

from tfl2jax.arrays import Array
from tfl2jax.quant.encoding import LINEAR, Activation, Encoding
from tfl2jax.quant.rounding import UNBOUNDED, Promise, Rounding


@dataclass(frozen=True)
class Output:
    encoding: Encoding
    activation: Activation
    rounding: Rounding

    def codes(self, x: Array, scale: ArrayLike, limit: int = UNBOUNDED) -> Array:
        """The codes for `x * scale`, where no `abs(x)` exceeds `limit`."""
        out = self.encoding
        promise = Promise(limit, rectified=out.limits(self.activation)[0] >= out.zero_point)
        return out.codes(self.rounding(x, scale, out.scale, promise), self.activation)

    def clamp(self, x: Array) -> Array:
        """Applies the activation to floats, or to integers that already have the output's scale."""
        if self.activation == LINEAR or x.dtype.kind not in "iu":
            return self.activation(x)
        return x.clip(*self.encoding.limits(self.activation))
