"""The layouts that `nvfp4_gemv` and `int4_gemv` take, and those that they refuse."""

import pytest
import torch
from calls import Call

import fp4tune


def test_nvfp4_by_hand(device):
    # Row 0 is 0.5, -6, 0, ... at scale 2, and row 1 is all 1.5 at scale 0.25. b is 4, 1, 1, ... at scale 3.
    a = torch.tensor([[0xF1] + [0] * 7, [0x33] * 8], dtype=torch.uint8, device=device)
    b = torch.tensor([[0x26] + [0x22] * 7], dtype=torch.uint8, device=device)
    sfa, sfb = (torch.tensor(s, device=device).to(torch.float8_e4m3fn) for s in ([[2.0], [0.25]], [[3.0]]))
    assert fp4tune.nvfp4_gemv(a, b, sfa, sfb).tolist() == [[-24.0], [21.375]]
    packed = (t.view(torch.float4_e2m1fn_x2) for t in (a, b))
    assert fp4tune.nvfp4_gemv(*packed, sfa, sfb, alpha=2).tolist() == [[-48.0], [42.75]]
    alpha = torch.tensor(-0.5, device=device)
    assert fp4tune.nvfp4_gemv(a, b, sfa, sfb, alpha=alpha).tolist() == [[12.0], [-10.6875]]
    assert fp4tune.nvfp4_gemv(a[:0], b, sfa[:0], sfb).shape == (0, 1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_int4_by_hand(device, dtype):
    # The second row's first 32 elements are still in the first group.
    weights = torch.zeros(2, 12, dtype=torch.int32, device=device)
    weights[0, 0], weights[1, 3], weights[1, 4] = 0x87, 0x1, 0xF
    x = torch.arange(1, 97, device=device).to(dtype)
    result = fp4tune.int4_gemv(weights, torch.tensor([0.5, 2.0], device=device), x)
    assert (result.dtype, result.tolist()) == (dtype, [0.5 * (7 - 16), 0.5 * 25 - 2 * 33])


@pytest.mark.parametrize(("m", "k", "l"), [(128, 256, 1), (256, 7168, 1), (2432, 4608, 2), (512, 1536, 2)])
def test_contest_inputs_with_a_padded_vector(device, m, k, l):
    generator = torch.Generator().manual_seed(1)

    def operand(rows):
        codes = torch.randint(0, 4, (l, rows, k), dtype=torch.uint8, generator=generator)
        scales = torch.randint(0, 3, (l, rows, k // 16), generator=generator).float()
        packed = codes[..., ::2] | codes[..., 1::2] << 4
        values = codes / 2 * scales.repeat_interleave(16, -1)
        return *(t.to(device).permute(1, 2, 0) for t in (packed, scales.to(torch.float8_e4m3fn))), values

    (a, sfa, a_values), (b, sfb, b_values) = operand(m), operand(128)
    result = fp4tune.nvfp4_gemv(a, b, sfa, sfb)
    assert (result.shape, result.stride()) == ((m, 1, l), (1, 1, m))
    exact = (a_values @ b_values[:, :1].mT).permute(1, 2, 0)
    torch.testing.assert_close(result.cpu().float(), exact, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("k", [576, 3696])
def test_a_slice_of_rows_needs_no_copy(device, k):
    whole = Call.of("nvfp4-gemv", (40, k, 3), device)
    part = whole.replacing(0, lambda a: a[7:30]).replacing(2, lambda sfa: sfa[7:30])
    part.check(part())


def shifted(tensor):
    """The same values, one element further into their memory."""
    memory = torch.empty(tensor.numel() + 1, dtype=tensor.dtype, device=tensor.device)
    return memory.as_strided(tensor.shape, tensor.stride(), 1).copy_(tensor)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("family", "index", "name"),
    [("nvfp4-gemv", 0, "a"), ("nvfp4-gemv", 3, "sfb"), ("int4-gemv", 0, "weights"), ("int4-gemv", 2, "x")],
)
def test_a_misaligned_operand_is_refused_even_when_warm(family, index, name):
    call = Call.of(family, "16x256", "cuda")
    call.check(call())
    with pytest.raises(ValueError, match=f"^{name} must start at a multiple"):
        call.replacing(index, shifted)()


@pytest.mark.parametrize(
    ("family", "index", "change", "error", "message"),
    [
        ("nvfp4-gemv", 0, lambda a: a.int(), TypeError, "a must be uint8 or float4_e2m1fn_x2, not int32"),
        ("nvfp4-gemv", 2, lambda s: s.view(torch.float8_e4m3fnuz), TypeError, "sfa must be float8_e4m3fn, not"),
        ("nvfp4-gemv", 1, lambda b: b.numpy(), TypeError, "b must be a tensor"),
        ("nvfp4-gemv", 0, lambda a: a[:, :4], ValueError, "a has k = 8, but k must be a multiple of 16"),
        ("nvfp4-gemv", 2, lambda s: s[1:], ValueError, r"sfa must have shape \[16, 16, 1\] to match a"),
        ("nvfp4-gemv", 0, lambda a: a.repeat(1, 2, 1)[:, :128], ValueError, "a must hold contiguous rows"),
        ("nvfp4-gemv", 0, lambda a: a.flatten(), ValueError, "a must have shape"),
        ("int4-gemv", 0, lambda w: w.long(), TypeError, "weights must be int32"),
        ("int4-gemv", 1, lambda s: s.half(), TypeError, "scales must be float32"),
        ("int4-gemv", 1, lambda s: s[1:], ValueError, "scales must have 32 elements"),
        ("int4-gemv", 2, lambda x: x.double(), TypeError, "x must be float32 or"),
        ("int4-gemv", 2, lambda x: x[8:], ValueError, r"x must have shape \[256\]"),
        ("int4-gemv", 2, lambda x: x.repeat(2)[::2], ValueError, "x must be contiguous"),
        ("int4-gemv", 2, lambda x: None, TypeError, "x must be a tensor"),
    ],
)
def test_bad_operands_are_refused_by_name(family, index, change, error, message):
    with pytest.raises(error, match=message):
        Call.of(family, "16x256", "cpu").replacing(index, change)()


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["nvfp4-gemv", "int4-gemv"])
def test_last_rows_of_a_matrix_over_4_gib(family):
    tail, copies = Call.of(family, "64x65536", "cuda"), 2100

    def at_the_end(tensor):
        large = torch.zeros((copies * len(tensor), *tensor.shape[1:]), dtype=tensor.dtype, device="cuda")
        large[-len(tensor) :] = tensor
        return large

    large = tail.replacing(0, at_the_end).replacing(2 if family == "nvfp4-gemv" else 1, at_the_end)
    assert large.arguments.inputs[0].nbytes > 4 << 30
    result = large()
    tail.check(result[-64:])
    assert not result[:-64].any()
