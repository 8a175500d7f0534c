"""The 4-bit weight formats, and weights packed in them. Importing this registry does not import torch."""

from fp4tune.formats.format import WeightFormat
from fp4tune.formats.int4 import Int4
from fp4tune.formats.mxfp4 import Mxfp4
from fp4tune.formats.nvfp4 import Nvfp4

__all__ = ["FORMATS", "WeightFormat", "get_format"]

# By name. The first is the families' default.
FORMATS: dict[str, WeightFormat] = {each.name: each for each in (Nvfp4(), Int4(), Mxfp4())}


def get_format(name: str) -> WeightFormat:
    if not isinstance(name, str) or name not in FORMATS:
        raise ValueError(f"unknown format {name!r}: choose from {', '.join(FORMATS)}")
    return FORMATS[name]
