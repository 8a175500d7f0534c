"""Pickles made by fp4tune 0.1.0 look for `QuantizedWeight` in this module."""

from fp4tune.formats.weight import QuantizedWeight

__all__ = ["QuantizedWeight"]
