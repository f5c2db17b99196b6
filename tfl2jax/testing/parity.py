"""The parity rule: when two runtimes' outputs count as the same."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tfl2jax.errors import InputError

FLOAT_TOLERANCE = 1e-4
"""Of the expected output's peak magnitude."""

HALF_TOLERANCES = {"float16": 1e-2, "bfloat16": 8e-2}
"""About ten roundings, for a graph that computes in such a type: one is already too much above."""

LAST_BITS = 64 * float(np.finfo(np.float32).eps)
"""Of the peak too: what another order of float32 sums may change."""


@dataclass(frozen=True)
class Tolerance:
    """The caller's own, for each value. What the parity rule allows is still allowed."""

    atol: float = 0
    rtol: float = 0

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if not (isinstance(value, int | float | np.number) and 0 <= float(value) < np.inf):
                raise InputError(f"{name} must be a number from 0 up, not {value!r}.")

    def __bool__(self) -> bool:
        return bool(self.atol or self.rtol)

    def covers(self, actual: NDArray[Any], expected: NDArray[Any]) -> bool:
        return actual.shape == expected.shape and not self.misses(actual, expected, 0).any()

    def misses(
        self, actual: NDArray[Any], expected: NDArray[Any], of_peak: float = FLOAT_TOLERANCE
    ) -> NDArray[np.bool_]:
        if object in (actual.dtype, expected.dtype) or not (self or expected.dtype.kind in "fcV"):
            return np.asarray(actual != expected)
        ours, theirs = actual.astype(complex), expected.astype(complex)
        floor = of_peak * peak(expected) * (expected.dtype.kind not in "iub")
        is_close = np.isclose(ours, theirs, self.rtol, self.atol, equal_nan=True)
        return np.asarray(~(is_close | np.isclose(ours, theirs, 0, floor)))


NO_TOLERANCE = Tolerance()


def gap(actual: NDArray[Any], expected: NDArray[Any]) -> float:
    """The largest difference. Equal infinities and two NaNs agree; other shapes never do."""
    if actual.shape != expected.shape:
        return np.inf
    if object in (actual.dtype, expected.dtype):
        return 0 if np.array_equal(actual, expected) else np.inf
    differs = (actual != expected) & ~((actual != actual) & (expected != expected))
    # Only a long double tells all 64-bit integers apart, and it is slow.
    real = np.longdouble if max(actual.itemsize, expected.itemsize) > 4 else np.float64
    wide = np.complex128 if expected.dtype.kind == "c" else real
    distance = abs(actual[differs].astype(wide) - expected[differs].astype(wide))
    return float(np.where(np.isnan(distance), np.inf, distance).max(initial=0))


def peak(expected: NDArray[Any]) -> float:
    return float(abs(expected[np.isfinite(expected)]).max(initial=0))


def relative_gap(actual: NDArray[Any], expected: NDArray[Any]) -> float:
    """The gap as a share of the peak. Integers are either equal or infinitely far apart."""
    if not (distance := gap(actual, expected)):
        return 0
    is_integer = expected.dtype.kind in "bO" or "int" in expected.dtype.name
    return np.inf if is_integer or not (largest := peak(expected)) else distance / largest


def agrees(
    actual: NDArray[Any],
    expected: NDArray[Any],
    others: Callable[[], Iterable[NDArray[Any]]] = tuple,
    tolerance: float = FLOAT_TOLERANCE,
) -> bool:
    """Integers must be equal. Floats may also be twice as far off as LiteRT's `others` are."""
    if relative_gap(actual, expected) <= tolerance:
        return True
    if expected.dtype.kind in "iubO":
        return False
    distance = gap(actual, expected)
    return any(distance <= 2 * gap(other, expected) < np.inf for other in others())


def as_tuple(outputs: Any) -> Sequence[NDArray[Any]]:
    """A model's outputs, whether it has one or several."""
    return tuple(map(np.asarray, outputs if isinstance(outputs, tuple) else [outputs]))
