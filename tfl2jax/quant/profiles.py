"""Whose integers to reproduce: each runtime's rounding rule, and its exceptions."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from tfl2jax.quant import rounding
from tfl2jax.quant.rounding import Rounding


@dataclass(frozen=True, eq=False)
class Profile:
    name: str
    default: Rounding
    exceptions: Mapping[str, Rounding] = field(default_factory=dict)
    """By op."""
    modelled: Mapping[str, str] | None = None
    """The ops that compute on codes as the runtime does, and their kinds. `None` is all."""

    def rounding(self, op: str) -> Rounding:
        return self.exceptions.get(op, self.default)

    def models(self, op: str, kind: str) -> bool:
        return self.modelled is None or kind in self.modelled.get(op, "").split()


PROFILES = {
    profile.name: profile
    for profile in (
        Profile("reference", rounding.twice, {"FULLY_CONNECTED": rounding.in_float64}),
        Profile(
            "micro",
            rounding.twice,
            modelled=dict.fromkeys(
                "CONV_2D DEPTHWISE_CONV_2D FULLY_CONNECTED ADD AVERAGE_POOL_2D MAX_POOL_2D "
                "SOFTMAX".split(),
                "qint8",
            ),
        ),
    )
}
