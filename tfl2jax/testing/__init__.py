"""Checks models against LiteRT and TFLite Micro, which only this package imports."""

from tfl2jax.testing.comparison import assert_parity, compare, identify
from tfl2jax.testing.oracle import OracleError
from tfl2jax.testing.report import Report

__all__ = ["OracleError", "Report", "assert_parity", "compare", "identify"]
