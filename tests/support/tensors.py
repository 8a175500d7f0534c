"""Seeded random tensors and plain weights."""

import torch


def normal(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def int4_state(n, k, group, dtype=torch.float16):
    generator, groups = torch.Generator().manual_seed(1), -(-k // (k if group < 0 else group))
    return {
        "codes": torch.randint(256, (n, k // 2), generator=generator).byte(),
        "scales": normal(n, groups).to(dtype),
        "zero_points": torch.randint(16, (n, groups), generator=generator).byte(),
        "permutation": torch.randperm(k, generator=generator).int(),
        "group_size": torch.tensor(group),
    }
