"""`nvfp4_dual_gemm` and the 128x4 scale layout."""

from pathlib import Path

import pytest
import torch
from calls import Call
from safetensors.torch import load_file

import fp4tune
from fp4tune.families import get_family
from fp4tune.formats.nibbles import nvfp4_values

FAMILY = get_family("nvfp4-dual-gemm")
LARGE = [(1536, 512, 7168), (7168, 384, 2304), (7168, 2304, 2048)]


@pytest.mark.parametrize(
    ("where", "shape"),
    [("cpu", (256, 512, 256)), *(pytest.param("cuda", s, marks=pytest.mark.gpu) for s in [(256, 512, 256), *LARGE])],
)
def test_contest_inputs(where, shape):
    (m, n, k), generator = shape, torch.Generator(where).manual_seed(2)
    codes = [torch.randint(256, (r, k // 2), device=where, generator=generator).byte() & 0xBB for r in (m, n, n)]
    scales = [torch.rand(r, k // 16, device=where, generator=generator).to(torch.float8_e4m3fn) for r in (m, n, n)]
    a, b1, b2 = map(nvfp4_values, codes, scales)
    result = fp4tune.nvfp4_dual_gemm(*(t[..., None] for t in (*codes, *scales)))
    assert (result.shape, result.stride(), result.dtype) == ((m, n, 1), (n, 1, m * n), torch.float16)
    exact = torch.nn.functional.silu(a @ b1.T) * (a @ b2.T)
    torch.testing.assert_close(result[..., 0].double(), exact, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("shape", ["1x130x48", "77x232x2880x3"])
def test_each_alpha_goes_with_its_own_product(device, shape):
    call = Call.of(FAMILY.name, shape, device)
    alpha1, alpha2 = (torch.tensor(factor, device=device) for factor in call.arguments.factors)
    call.check(fp4tune.nvfp4_dual_gemm(*call.arguments.inputs[:6], alpha1=alpha1, alpha2=alpha2))


def test_inputs_without_l_and_slices_of_rows(device):
    call = Call.of(FAMILY.name, "40x50x576", device)
    inputs = tuple(t if t is None else t[3:, :, 0] for t in call.arguments.inputs)
    part = Call(FAMILY.name, call.arguments._replace(inputs=inputs))
    assert part().shape == (37, 47)
    part.check(part())


@pytest.mark.parametrize(
    ("index", "other", "message"),
    [
        (1, "8x16x128x2", "b1 has k = 128, but a has k = 64"),
        (2, "8x24x64x2", "b2 has rows = 24, but b1 has rows = 16"),
        (0, "8x16x64x3", "b1 has l = 2, but a has l = 3"),
    ],
)
def test_operands_that_disagree_are_refused_by_name(index, other, message):
    odd = Call.of(FAMILY.name, other, "cpu").arguments.inputs
    call = Call.of(FAMILY.name, "8x16x64x2", "cpu").replacing(index, lambda _: odd[index])
    with pytest.raises(ValueError, match=f"sf.* must have shape .* to match {('a', 'b1', 'b2')[index]}"):
        call()
    with pytest.raises(ValueError, match=message):
        call.replacing(3 + index, lambda _: odd[3 + index])()


def test_swizzle_matches_torchao():
    golden = load_file(Path(__file__).parents[1] / "data" / "swizzle_a.safetensors")
    for shift in (0, 8):  # the file numbers its elements, which takes two bytes
        plain, swizzled = ((golden[name] >> shift).byte() for name in ("plain", "swizzled"))
        assert torch.equal(fp4tune.swizzle_scales(plain), swizzled)
        assert torch.equal(fp4tune.unswizzle_scales(swizzled.view(-1, 16), *plain.shape), plain)


@pytest.mark.parametrize(("rows", "columns"), [(1, 1), (130, 9), (128, 231)])
def test_swizzle_pads_with_zeros_and_takes_batches(rows, columns):
    scales = torch.randint(1, 127, (2, rows, columns), generator=torch.Generator().manual_seed(0)).byte()
    swizzled = fp4tune.swizzle_scales(scales.view(torch.float8_e4m3fn))
    r, c, across = torch.arange(rows)[:, None], torch.arange(columns), -(-columns // 4)
    expected = torch.zeros(2, -(-rows // 128) * across * 512, dtype=torch.uint8)
    expected[:, (r // 128 * across + c // 4) * 512 + r % 32 * 16 + r % 128 // 32 * 4 + c % 4] = scales
    assert swizzled.dtype == torch.float8_e4m3fn and torch.equal(swizzled.view(torch.uint8), expected)
    assert torch.equal(fp4tune.unswizzle_scales(swizzled, rows, columns).view(torch.uint8), scales)
    with pytest.raises(ValueError, match="bytes when swizzled"):
        fp4tune.unswizzle_scales(swizzled[:, 1:], rows, columns)
