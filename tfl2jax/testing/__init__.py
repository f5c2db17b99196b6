"""Checks models against LiteRT and TFLite Micro, which only this package imports."""
