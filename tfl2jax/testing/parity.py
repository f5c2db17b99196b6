"""The parity rule: when two runtimes' outputs count as the same."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

FLOAT_TOLERANCE = 1e-4
"""Of the expected output's peak magnitude."""


def gap(actual: NDArray[Any], expected: NDArray[Any]) -> float:
    """The largest difference. Equal infinities and two NaNs agree; other shapes never do."""
    if actual.shape != expected.shape:
        return np.inf
    differs = (actual != expected) & ~((actual != actual) & (expected != expected))
    wide = np.complex128 if expected.dtype.kind == "c" else np.longdouble
    distance = abs(actual[differs].astype(wide) - expected[differs].astype(wide))
    return float(np.where(np.isnan(distance), np.inf, distance).max(initial=0))


def peak(expected: NDArray[Any]) -> float:
    return float(abs(expected[np.isfinite(expected)]).max(initial=0))


def agrees(
    actual: NDArray[Any],
    expected: NDArray[Any],
    others: Callable[[], Iterable[NDArray[Any]]] = tuple,
) -> bool:
    """Integers must be equal. Floats may also be twice as far off as LiteRT's `others` are."""
    distance = gap(actual, expected)
    if expected.dtype.kind in "iub" or distance == 0:
        return distance == 0
    if distance <= FLOAT_TOLERANCE * peak(expected):
        return True
    return any(distance <= 2 * gap(other, expected) < np.inf for other in others())


def as_tuple(outputs: Any) -> Sequence[NDArray[Any]]:
    """A model's outputs, whether it has one or several."""
    return tuple(map(np.asarray, outputs if isinstance(outputs, tuple) else [outputs]))
