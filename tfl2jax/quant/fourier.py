"""Real Fourier transforms in fixed point, with the roundings of KissFFT, which TFLite Micro uses.

Each stage divides by its radix, so nothing grows. Lengths are powers of two.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from tfl2jax.arrays import Array


class Complex(NamedTuple):
    real: Array
    imag: Array

    def plus(self, other: "Complex") -> "Complex":
        return Complex(self.real + other.real, self.imag + other.imag)

    def minus(self, other: "Complex") -> "Complex":
        return Complex(self.real - other.real, self.imag - other.imag)

    def at(self, *index: Any) -> "Complex":
        return Complex(self.real[index], self.imag[index])

    @property
    def conjugate(self) -> "Complex":
        return Complex(self.real, -self.imag)


def _joined(*parts: Complex, axis: int = -1) -> Complex:
    return Complex(*(jnp.concatenate(side, axis) for side in zip(*parts, strict=True)))


@dataclass(frozen=True)
class Transform:
    """Values are held in twice their width, and wrap round wherever KissFFT stores one."""

    dtype: np.dtype[Any]
    is_inverse: bool

    def forward(self, x: Array) -> Complex:
        """From `[..., n]` to `[..., n / 2 + 1]`."""
        half = x.shape[-1] // 2
        packed = self._complex(self._pairs(x))
        first = self._divided(packed.at(..., slice(1)), 2)
        sums, turned = self._untangled(_joined(packed, packed.at(..., slice(1))), half)
        lower, upper = (
            Complex(*(self._wide_sum(part) >> 1 for part in x))
            for x in (sums.plus(turned), Complex(sums.real - turned.real, turned.imag - sums.imag))
        )
        ends = (Complex(x, 0 * x) for x in (first.real + first.imag, first.real - first.imag))
        return self._stored(self._in_order(next(ends), lower, upper, *ends))

    def inverse(self, x: Array) -> Array:
        """From `[..., n + 2]`, with real and imaginary parts in turn, to `[..., n]`."""
        spectrum, half = self._pairs(x), x.shape[-1] // 2 - 1
        low, high = spectrum.real[..., :1], spectrum.real[..., half:]
        first = self._divided(Complex(low + high, low - high), 2)
        sums, turned = self._untangled(spectrum, half)
        packed = self._in_order(first, sums.plus(turned), sums.minus(turned).conjugate)
        return interleaved(self._complex(packed))

    @property
    def _bits(self) -> int:
        return 8 * self.dtype.itemsize - 1

    @property
    def _wide(self) -> np.dtype[Any]:
        return np.dtype(f"i{2 * self.dtype.itemsize}")

    def _pairs(self, x: Array) -> Complex:
        pairs = jnp.reshape(x, (*x.shape[:-1], -1, 2)).astype(self._wide)
        return Complex(pairs[..., 0], pairs[..., 1])

    def _stored(self, x: Complex) -> Complex:
        return Complex(*(part.astype(self.dtype).astype(self._wide) for part in x))

    def _wide_sum(self, x: Array) -> Array:
        """C adds int16 as int32, and int32 as they are."""
        return x.astype(np.int32).astype(self._wide)

    def _rounded(self, real: Array, imag: Array) -> Complex:
        return self._stored(
            Complex(*((x + (1 << self._bits - 1)) >> self._bits for x in (real, imag)))
        )

    def _divided(self, x: Complex, radix: int) -> Complex:
        share = (2**self._bits - 1) // radix
        return self._rounded(*(part * share for part in self._stored(x)))

    def _turned(self, x: Complex, phases: Array) -> Complex:
        phases = -phases if self.is_inverse else phases
        cos, sin = (
            np.floor(0.5 + (2**self._bits - 1) * wave(phases)).astype(self._wide)
            for wave in (np.cos, np.sin)
        )
        return self._rounded(x.real * cos - x.imag * sin, x.real * sin + x.imag * cos)

    def _untangled(self, x: Complex, half: int) -> tuple[Complex, Complex]:
        """The even and the odd samples' shares, in the entries from 1 to `half / 2`."""
        count = half // 2
        mirror = Complex(*(jnp.flip(part[..., half - count : half], -1) for part in x)).conjugate
        near, far = (self._divided(side, 2) for side in (x.at(..., slice(1, count + 1)), mirror))
        phases = -np.pi * (np.arange(1, count + 1) / half + 0.5)
        return self._stored(near.plus(far)), self._turned(self._stored(near.minus(far)), phases)

    def _in_order(self, first: Complex, lower: Complex, upper: Complex, *last: Complex) -> Complex:
        """`upper` runs backwards, and has the last word on the entry in the middle."""
        rising = Complex(*(jnp.flip(part, -1) for part in upper))
        return _joined(first, lower.at(..., slice(-1)), rising, *last)

    def _complex(self, x: Complex) -> Complex:
        """By decimation in time. Between stages, it is `[..., frequency, subsequence]`."""
        *lead, length = x.real.shape
        x, done = x.at(..., None, slice(None)), 1
        while done < length:
            radix = 2 if done == 1 and length.bit_length() % 2 == 0 else 4
            rest = length // (done * radix)
            parts = Complex(*(part.reshape(*lead, done, radix, rest) for part in x))
            first, *others = (
                self._divided(parts.at(..., q, slice(None)), radix) for q in range(radix)
            )
            steps = np.arange(done)[:, None] * rest
            turned = [
                self._turned(y, -2 * np.pi * (q * steps) / length) for q, y in enumerate(others, 1)
            ]
            x, done = _joined(*self._butterfly(first, *turned), axis=-2), done * radix
        return self._stored(x.at(..., 0))

    def _butterfly(self, a: Complex, b: Complex, *more: Complex) -> list[Complex]:
        if not more:
            return [a.plus(b), a.minus(b)]
        c, d = more
        even, odd, gap, (real, imag) = a.plus(c), b.plus(d), a.minus(c), b.minus(d)
        quarter = Complex(-imag, real) if self.is_inverse else Complex(imag, -real)
        return [even.plus(odd), gap.plus(quarter), even.minus(odd), gap.minus(quarter)]


def interleaved(x: Complex) -> Array:
    return jnp.stack(x, -1).reshape(*x.real.shape[:-1], -1)
