"""Every code with every scale, and the ends of each range, through each decoder."""

import pytest
import torch
from backends import target_for

from fp4tune.codegen.families import get_family
from fp4tune.codegen.formats import E2M1
from fp4tune.codegen.operands import Arguments

ONE = 0x38  # as E4M3


def e4m3(values):
    return torch.as_tensor(values).to(torch.uint8).view(torch.float8_e4m3fn)


def every_nvfp4_value(k):
    """4096 rows whose first element is one of the 16 codes at one of the 256 scales. The others are zero."""
    codes, scales = torch.zeros(4096, k // 2, dtype=torch.uint8), torch.full((4096, k // 16), ONE)
    codes[:, 0], scales[:, 0] = torch.arange(4096) % 16, torch.arange(4096) // 16
    values = torch.tensor(E2M1).repeat(256) * e4m3(scales[:, 0]).float()
    return codes, e4m3(scales), values


def default(family, shape, arch, **options):
    family = get_family(family)
    return family.default(family.problem(shape, **options), target_for(arch))


@pytest.mark.parametrize(("arch", "decode"), [("sm_80", "table"), ("sm_90a", "table"), ("sm_100a", "hardware")])
@pytest.mark.parametrize("side", ["matrix", "vector"])
def test_nvfp4_gemv_decodes_every_code_at_every_scale(backend, arch, decode, side):
    codes, scales, values = every_nvfp4_value(16)
    ones, unit = torch.full_like(codes, 0x22), e4m3(torch.full((4096, 1), ONE))
    if side == "matrix":
        inputs, shape = (codes, ones[:1], scales, unit[:1]), (4096, 16, 1)
    else:
        inputs, shape = tuple(t.T[None] for t in (ones, codes, unit, scales)), (1, 16, 4096)
    config = default("nvfp4-gemv", shape, arch) | {"decode": decode}
    result = backend.result(arch, config, Arguments((*inputs, None), (1.0,)), "nvfp4-gemv")
    torch.testing.assert_close(result.flatten().float(), values, rtol=0, atol=0, equal_nan=True)


def test_nvfp4_gemv_applies_a_tiny_alpha_before_narrowing(backend):
    codes, scales = torch.full((5, 1024), 0x77, dtype=torch.uint8), e4m3(torch.full((5, 128), 0x7E))
    arguments = Arguments((codes, codes[:1], scales, scales[:1], torch.tensor(2.0**-10)), (2.0**-20,))
    result = backend.result("sm_90a", default("nvfp4-gemv", "5x2048", "sm_90a"), arguments, "nvfp4-gemv")
    assert result.flatten().tolist() == [2048 * (6 * 448) ** 2 / 2**30] * 5


@pytest.mark.parametrize("size", [1e-30, 1.0, 1e30])
def test_int4_gemv_keeps_all_of_float32(backend, size):
    """Each row has one weight, so its result is one product, with no sum to hide a lost bit in."""
    rows = torch.arange(16 * 128)
    codes, columns = rows % 16, rows // 16
    weights = torch.zeros(len(rows), 16, dtype=torch.int64)
    weights[rows, columns // 8] = codes << 4 * (columns % 8)
    x = size * torch.randn(128, generator=torch.Generator().manual_seed(0))
    arguments = Arguments((weights.to(torch.int32), torch.ones(len(rows)), x))
    result = backend.result("sm_90a", default("int4-gemv", "2048x128", "sm_90a"), arguments, "int4-gemv")
    torch.testing.assert_close(result, ((codes ^ 8) - 8) * x[columns], rtol=2**-22, atol=0)


def test_int4_gemv_keeps_a_nan_scale_to_the_rows_of_its_group(backend):
    scales = torch.ones(5)
    scales[1] = float("nan")  # elements 128 to 255: parts of rows 1, 2 and 3
    arguments = Arguments((torch.full((8, 9), 0x11111111, dtype=torch.int32), scales, torch.ones(72)))
    result = backend.result("sm_90a", default("int4-gemv", "8x72", "sm_90a"), arguments, "int4-gemv")
    assert result.nan_to_num(-1).tolist() == [72, -1, -1, -1, 72, 72, 72, 72]
