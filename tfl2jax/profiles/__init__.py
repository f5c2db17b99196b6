"""Whose integers to reproduce: each runtime as its departures from the reference rules."""

from tfl2jax.profiles.arm import OPTIMIZED_ARM, XNNPACK_ARM
from tfl2jax.profiles.gaps import gap_in
from tfl2jax.profiles.micro import MICRO, MICRO_SINGLE_ROUNDING
from tfl2jax.profiles.optimized import OPTIMIZED
from tfl2jax.profiles.profile import Profile
from tfl2jax.profiles.reference import CIRCLE_REFERENCE, REFERENCE
from tfl2jax.profiles.xnnpack import XNNPACK

PROFILES = {
    profile.name: profile
    for profile in (
        REFERENCE,
        XNNPACK,
        OPTIMIZED,
        XNNPACK_ARM,
        OPTIMIZED_ARM,
        MICRO,
        MICRO_SINGLE_ROUNDING,
    )
}

__all__ = ["CIRCLE_REFERENCE", "PROFILES", "Profile", "gap_in"]
