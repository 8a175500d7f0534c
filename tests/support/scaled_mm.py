"""A stand-in for `torch._scaled_mm` on NVFP4 operands, which needs a Blackwell card."""

import torch
from torch._subclasses import FakeTensorMode

import fp4tune
from fp4tune.formats.nibbles import nvfp4_values

_REAL = torch._scaled_mm


def scaled_mm(a, b, scale_a, scale_b, out_dtype):
    """torch itself checks the dtypes, shapes and strides, as it does for CUDA tensors."""
    operands = (a, b, scale_a, scale_b)
    with FakeTensorMode():
        like = [torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device="cuda") for t in operands]
        _REAL(*like, out_dtype=out_dtype)
    assert a.dtype == b.dtype == torch.float4_e2m1fn_x2 and scale_a.dtype == scale_b.dtype == torch.float8_e4m3fn
    assert all(t.data_ptr() % 16 == 0 for t in operands), "cuBLAS needs 16-byte alignment"

    def values(codes, scales):
        unsigned = (scales.view(torch.uint8) & 0x7F).view(scales.dtype)  # cuBLAS reads them as CUDA_R_8F_UE4M3
        return nvfp4_values(codes, fp4tune.unswizzle_scales(unsigned, len(codes), codes.shape[1] // 8))

    return (values(a, scale_a) @ values(b.T, scale_b).T).to(out_dtype)
