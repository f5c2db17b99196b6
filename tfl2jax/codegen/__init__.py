"""Fused CPU kernels, generated from the traced rules. See docs/architecture.md."""

from tfl2jax.codegen.calls import sharing_cores
from tfl2jax.codegen.equations import Value
from tfl2jax.codegen.regions import Region
from tfl2jax.codegen.selftest import usable_target
from tfl2jax.codegen.targets import Target

__all__ = ["Region", "Target", "Value", "sharing_cores", "usable_target"]
