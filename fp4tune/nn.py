"""torch modules with 4-bit weights."""

from fp4tune.integrations.torch.experts import Experts
from fp4tune.integrations.torch.modules import Linear, SwiGLU

__all__ = ["Experts", "Linear", "SwiGLU"]
