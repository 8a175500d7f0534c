"""The 4-bit number formats, as tensors. The lowest nibble always comes first."""

from __future__ import annotations

from fp4tune.lazy_torch import Tensor, torch

E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0)


def unpack_nibbles(packed: Tensor) -> Tensor:
    """uint8 [..., 2 * bytes] from packed [..., words] of any dtype."""
    if packed.element_size() > 1:
        packed = packed.flatten().contiguous().view(torch.uint8).view(*packed.shape[:-1], -1)
    packed = packed.view(torch.uint8)
    return torch.stack((packed & 15, packed >> 4), -1).flatten(-2)


def pack_nibbles(nibbles: Tensor) -> Tensor:
    """The inverse of `unpack_nibbles`, as uint8."""
    return (nibbles[..., ::2] | nibbles[..., 1::2] << 4).contiguous()


def e2m1_values(codes: Tensor, scales: Tensor, block: int, dtype: torch.dtype) -> Tensor:
    """[..., k] from codes [..., k / 2] and scales [..., k / block]."""
    pairs = torch.tensor(E2M1, dtype=dtype, device=codes.device).expand(16, 16)
    by_byte = torch.empty(16, 16, 2, dtype=dtype, device=codes.device)
    by_byte[..., 0], by_byte[..., 1] = pairs, pairs.T
    values = by_byte.view(256, 2).index_select(0, codes.view(torch.uint8).flatten().int())
    blocks = values.view(*codes.shape[:-1], 2 * codes.shape[-1] // block, block)
    return blocks.mul_(scales.to(dtype).unsqueeze(-1)).flatten(-2)


def nvfp4_values(codes: Tensor, scales: Tensor) -> Tensor:
    """float64 [..., k] from codes [..., k / 2] and E4M3 scales [..., k / 16]."""
    return e2m1_values(codes, scales, 16, torch.float64)


def random_bytes(generator: torch.Generator, *shape: int) -> Tensor:
    return torch.randint(0, 256, shape, dtype=torch.uint8, device=generator.device, generator=generator)


def random_uniform(generator: torch.Generator, *shape: int) -> Tensor:
    """float32 in [-1, 1)."""
    return torch.rand(shape, dtype=torch.float32, device=generator.device, generator=generator) * 2 - 1


def random_normal(generator: torch.Generator, *shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.float32, device=generator.device, generator=generator)


def nonzero_blocks(codes: Tensor, block: int) -> Tensor:
    """Which blocks of E2M1 codes hold anything but zeros. Writers give the others any scale, and they need no range."""
    return (codes & 0x77).unflatten(-1, (-1, block // 2)).amax(-1) > 0
