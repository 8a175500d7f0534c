"""The parts of a transformer that fp4tune fuses, as plain torch modules."""

import torch
from torch import nn

import fp4tune
from fp4tune.integrations.torch.fusing import fuse


class Attention(nn.Module):
    def __init__(self, k=64, sizes=(32, 16, 16)):
        super().__init__()
        self.q_proj, self.k_proj, self.v_proj = (nn.Linear(k, n) for n in sizes)

    def forward(self, x, between=None):
        """`between(module, x, q)` runs after the first projection."""
        q = self.q_proj(x)
        if between is not None:
            between(self, x, q)
        return torch.cat([q, self.k_proj(x), self.v_proj(x)], -1)


class Mlp(nn.Module):
    def __init__(self, k=64, n=32):
        super().__init__()
        self.gate_proj, self.up_proj, self.down_proj = nn.Linear(k, n, False), nn.Linear(k, n, False), nn.Linear(n, 8)

    def forward(self, x):
        return self.down_proj(nn.functional.silu(self.gate_proj(x)) * self.up_proj(x))


def block(format="nvfp4", seed=0):
    """A fused attention and a fused MLP, from 64 features to 8, in three launches."""
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(seed)
        model = nn.Sequential(Attention(), Mlp())
    for parent in model:
        for name, layer in list(parent.named_children()):
            values = layer.weight.detach()
            values[0, 0] = 0.25 + seed / 64  # the largest, so that a model's NVFP4 weights have one global scale
            setattr(parent, name, fp4tune.nn.Linear(fp4tune.quantize(values, format), layer.bias))
    return nn.Sequential(*map(fuse, model))
