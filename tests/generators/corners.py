"""Takes a generated case to the corners that ordinary random values never reach."""

import copy
from dataclasses import replace

import numpy as np

SPECIAL_VALUES = {
    "nan": [np.nan, -np.nan],
    "infinite": [np.inf, -np.inf],
    "zero": [0.0, -0.0],
    "huge": [3e38, -3e38, 1e20, -1e20, 3e9, -3e9, 100, -100],
}
CORNERS = (*SPECIAL_VALUES, "tied")


def cornered(d, x, corner):
    """An array in which few, some or most floats are special."""
    if x.dtype.kind != "f":
        return x
    if corner == "tied":
        return np.asarray(np.round(x / 2))
    is_special = d.random.rand(*x.shape) < d.choice(0.03, 0.3, 0.8)
    with np.errstate(over="ignore"):
        special = np.asarray(d.random.choice(SPECIAL_VALUES[corner], x.shape)).astype(x.dtype)
    return np.where(is_special, special, x)


def with_constant_inputs(case, inputs):
    """The same node on constants, which are folded on the host."""
    values, folded = iter(inputs), copy.copy(case)
    folded.operands = [
        replace(x, value=next(values), is_constant=True)
        if x and not (x.is_constant or x.fields)
        else x
        for x in case.operands
    ]
    return folded


def with_zero_points(d, case):
    """Converters give int16 tensors none. Tensors that share a scale share the zero point."""
    zero_points = {}
    for x in (*case.operands, *case.outputs):
        if x and x.type == "int16" and x.q and np.ndim(x.scale) == 0:
            zero_point = d.choice(1, -1) * d.integer(1000, 9000)
            x.q = x.scale, zero_points.setdefault(x.scale, zero_point)
    return case
