"""Pickles of whole models made by fp4tune 0.1.0 look for their fused layers in this module."""

from fp4tune.integrations.torch.fusing import GatedMlp
from fp4tune.integrations.torch.projections import Projection, Projections

__all__ = ["GatedMlp", "Projection", "Projections"]
