"""Whose integers to reproduce: each runtime's rounding rule, and its exceptions."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from tfl2jax.quant import rounding
from tfl2jax.quant.rounding import Rounding


@dataclass(frozen=True, eq=False)
class Profile:
    name: str
    exceptions: Mapping[str, Rounding] = field(default_factory=dict)
    """The ops that do not round `twice`."""
    wide_exceptions: Mapping[str, Rounding] = field(default_factory=dict)
    """The ops that do not round 64-bit sums `by_15_bits`."""
    modelled: Mapping[str, str] | None = None
    """The ops that compute on codes as the runtime does, and their kinds. `None` is all."""

    def roundings(self, op: str) -> tuple[Rounding, Rounding]:
        """For 32-bit sums, and for 64-bit ones."""
        narrow, wide = self.exceptions, self.wide_exceptions
        return narrow.get(op, rounding.twice), wide.get(op, rounding.by_15_bits)

    def models(self, op: str, kind: str) -> bool:
        return self.modelled is None or kind in self.modelled.get(op, "").split()


_DENSE_IN_FLOAT64: Mapping[str, Rounding] = {"FULLY_CONNECTED": rounding.in_float64}

PROFILES = {
    profile.name: profile
    for profile in (
        Profile("reference", _DENSE_IN_FLOAT64, _DENSE_IN_FLOAT64),
        Profile(
            "micro",
            modelled=dict.fromkeys(
                "CONV_2D DEPTHWISE_CONV_2D FULLY_CONNECTED ADD AVERAGE_POOL_2D MAX_POOL_2D "
                "SOFTMAX".split(),
                "qint8",
            ),
        ),
    )
}

CIRCLE_REFERENCE = Profile("reference", wide_exceptions=_DENSE_IN_FLOAT64)
"""ONE's interpreter rounds twice everywhere, and has no dense layer on int16."""
