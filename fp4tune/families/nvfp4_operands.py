"""Plain NVFP4 operands: codes [rows, k / 2, l] and scales [rows, k / 16, l], with k fastest and l slowest in memory."""

from __future__ import annotations

from dataclasses import dataclass

from fp4tune.checks import require_dtype, require_shape
from fp4tune.codegen.family import Family
from fp4tune.codegen.operands import Operand
from fp4tune.codegen.problem import Problem
from fp4tune.formats.nibbles import nvfp4_values, random_bytes, random_uniform
from fp4tune.lazy_torch import Tensor, torch

_SIGNS_OF_A_BLOCK = 0x8888_8888_8888_8888 - (1 << 64)  # the sign bits of 16 E2M1 codes, as an int64


class Nvfp4Family(Family):
    """An operation on plain NVFP4 operands, which share the dimension k."""

    def validate(self, problem: Problem) -> Problem:
        if problem["k"] % 16:
            raise ValueError(f"k must be a multiple of 16, the size of an NVFP4 block, not {problem['k']}")
        return problem


def _blocks_per_load(k: int) -> int:
    """The widest loads take two blocks, if every row starts at an even one."""
    return 1 if k % 32 else 2


def describe(name: str, rows: str, count: int, k: int, l: int, *, cold: bool) -> tuple[Operand, Operand]:
    """The codes and the scales of a matrix whose `count` rows the source calls `rows`."""
    blocks, width = l * count * k // 16, _blocks_per_load(k)
    return (
        Operand(name, "u8", f"[L]{rows}[K / 2] E2M1 codes, low nibble first", 8 * blocks, 8 * width, cold=cold),
        Operand(f"sf{name}", "u8", f"[L]{rows}[K / 16] E4M3 scales", blocks, width, cold=cold),
    )


def describe_alpha(name: str) -> Operand:
    return Operand(f"{name}_device", "float", "a factor on the product, or null for 1", 4, 4, optional=True)


@dataclass(frozen=True)
class CheckedMatrix:
    """A checked pair of codes and scales."""

    name: str
    rows: int
    k: int
    l: int
    batched: bool  # the tensors have the l axis
    code_stride: int  # in bytes, from one of the l matrices to the next
    scale_stride: int

    def require_like(self, other: CheckedMatrix, *dimensions: str) -> None:
        if self.batched != other.batched:
            raise ValueError(f"{self.name} and {other.name} must both have the l axis, or neither")
        for dimension in dimensions:
            if (mine := getattr(self, dimension)) != (theirs := getattr(other, dimension)):
                raise ValueError(f"{self.name} has {dimension} = {mine}, but {other.name} has {dimension} = {theirs}")


def check(name: str, codes: Tensor, scales: Tensor, *, first_row_only: bool = False) -> CheckedMatrix:
    require_dtype(name, codes, "uint8", "float4_e2m1fn_x2")
    require_dtype(f"sf{name}", scales, "float8_e4m3fn")
    if codes.dim() not in (2, 3) or 0 in codes.shape[1:]:
        raise ValueError(f"{name} must have shape [rows, k/2] or [rows, k/2, l], not {list(codes.shape)}")
    rows, k, batch = codes.shape[0], 2 * codes.shape[1], codes.shape[2:]
    if k % 16:
        raise ValueError(f"{name} has k = {k}, but k must be a multiple of 16, the size of an NVFP4 block")
    scale_rows = rows
    if first_row_only:
        scale_rows = scales.shape[0] if scales.dim() else 1
        if not rows or not scale_rows:
            raise ValueError(f"{name} and sf{name} must have at least one row")
    require_shape(f"sf{name}", scales, (scale_rows, k // 16, *batch), f"to match {name}")
    used, width = 1 if first_row_only else rows, _blocks_per_load(k)
    strides = _batch_stride(name, codes, used, 8 * width), _batch_stride(f"sf{name}", scales, used, width)
    return CheckedMatrix(name, used, k, batch[0] if batch else 1, bool(batch), *strides)


def _batch_stride(name: str, tensor: Tensor, rows: int, alignment: int) -> int:
    width, strides = tensor.shape[1], tensor.stride()
    stride = strides[2] if tensor.dim() == 3 and tensor.shape[2] > 1 else 0
    if rows and ((width > 1 and strides[1] != 1) or (rows > 1 and strides[0] != width) or stride % alignment):
        cure = f"{name}.permute(2, 0, 1).contiguous().permute(1, 2, 0)" if tensor.dim() == 3 else f"{name}.contiguous()"
        raise ValueError(
            f"{name} must hold contiguous rows, k fastest and l slowest, but has strides {strides}: pass {cure}"
        )
    return stride


def check_alpha(name: str, alpha: Tensor | None) -> None:
    if alpha is not None:
        require_dtype(name, alpha, "float32")
        if alpha.numel() != 1:
            raise ValueError(f"{name} must be a number or a tensor of one element, not of shape {list(alpha.shape)}")


def alpha_value(factor: float, on_device: Tensor | None) -> float | Tensor:
    return factor if on_device is None else factor * on_device.double().reshape(())


def values(codes: Tensor, scales: Tensor, rows: slice = slice(None)) -> Tensor:
    """Some rows in float64, as [l, rows, k] or [rows, k]."""
    codes, scales = codes.view(torch.uint8)[rows], scales[rows]
    return nvfp4_values(codes.movedim(2, 0), scales.movedim(2, 0)) if codes.dim() == 3 else nvfp4_values(codes, scales)


def with_unsigned_scales(codes: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
    """The same values of a matrix [rows, k], with the sign of each negative scale moved into its 16 codes.

    Blackwell's block-scaled mma, and so cuBLAS, takes unsigned scales. This copies the codes, but it does not wait
    for the GPU, so a CUDA graph can capture it.
    """
    bits = scales.view(torch.int8)
    blocks = codes.view(torch.uint8).contiguous().view(-1).view(torch.int64).view(bits.shape)  # 16 codes in each
    flipped = ((bits < 0) * _SIGNS_OF_A_BLOCK).bitwise_xor_(blocks)
    return flipped.reshape(-1).view(torch.uint8).view(codes.shape), (bits & 0x7F).view(torch.float8_e4m3fn)


def random(generator: torch.Generator, rows: int, k: int, l: int) -> tuple[Tensor, Tensor]:
    """All codes, with scales of both signs from the subnormals up to 1. A dot product is about 3 * sqrt(k)."""
    scales = random_uniform(generator, l, rows, k // 16).to(torch.float8_e4m3fn)
    return random_bytes(generator, l, rows, k // 2).permute(1, 2, 0), scales.permute(1, 2, 0)
