"""The dual GEMM's library candidate, against a stand-in for cuBLAS and, on Blackwell, the real one."""

import pytest
import torch
from cases import example
from scaled_mm import scaled_mm

from fp4tune.codegen.target import ARCHITECTURES, Target
from fp4tune.families import get_family, nvfp4_operands
from fp4tune.formats.nibbles import nvfp4_values
from fp4tune.runtime.devices import local_target

FAMILY, CONFIG = get_family("nvfp4-dual-gemm"), {"kernel": "scaled_mm"}


def mismatch(shape, device="cpu", change=lambda tensor: tensor):
    problem = FAMILY.problem(shape)
    arguments = example(problem, device=device)
    arguments = arguments._replace(inputs=(*map(change, arguments.inputs[:6]), None, None))
    assert all((scales.float() < 0).any() for scales in arguments.inputs[3:6])
    binding = FAMILY.bind(arguments, None)
    out = torch.zeros(binding.out_shape, dtype=binding.out_dtype, device=device)
    FAMILY.kernel(CONFIG).run(binding.problem, arguments, out)
    return FAMILY.expected(arguments).mismatch(out)


@pytest.fixture
def stand_in(monkeypatch):
    monkeypatch.setattr(torch, "_scaled_mm", scaled_mm)


def test_it_is_a_candidate_only_on_blackwell():
    problem = FAMILY.problem("128x128x256")
    offered = [arch for arch in ARCHITECTURES if not FAMILY.illegal(problem, Target.for_arch(arch), CONFIG)]
    assert offered == ["sm_100a", "sm_103a", "sm_110a", "sm_120a", "sm_121a"]


@pytest.mark.parametrize("shape", ["130x48x96x2", "1x16x32"])
def test_it_is_right_for_scales_of_both_signs(stand_in, shape):
    assert mismatch(shape) is None


def test_it_takes_slices_without_the_l_axis(stand_in):
    assert mismatch("20x32x64x2", change=lambda tensor: tensor[16:, :, 1]) is None


def test_the_stand_in_drops_the_sign_of_a_scale(stand_in, monkeypatch):
    monkeypatch.setattr(nvfp4_operands, "with_unsigned_scales", lambda c, s: (c, s.view(torch.float8_e4m3fn)))
    assert "elements are wrong" in mismatch("8x16x64")


@pytest.mark.parametrize("shape", ["8x24x64", "8x16x48"])
def test_the_shapes_that_torch_refuses_are_illegal(stand_in, shape):
    assert "needs k % 32 == 0" in FAMILY.illegal(FAMILY.problem(shape), Target.for_arch("100"), CONFIG)
    with pytest.raises(RuntimeError, match="divisible by 16"):
        mismatch(shape)


def test_moving_the_signs_keeps_the_value_of_every_code_and_scale(device):
    scales = torch.arange(256, device=device).byte().view(torch.float8_e4m3fn).view(64, 4)
    codes = torch.tensor([0x10, 0x32, 0x54, 0x76, 0x98, 0xBA, 0xDC, 0xFE], device=device).byte().repeat(64, 4)
    before = nvfp4_values(codes, scales)
    moved = nvfp4_operands.with_unsigned_scales(codes, scales)
    assert moved[1].view(torch.uint8).max() == 0x7F
    for pair in (moved, (codes, scales)):
        torch.testing.assert_close(nvfp4_values(*pair), before, rtol=0, atol=0, equal_nan=True)


@pytest.mark.gpu
def test_it_is_right_with_cublas():
    if not local_target().has("fp4_mma"):
        pytest.skip("needs FP4 tensor cores")
    assert mismatch("130x48x96x2", "cuda") is None
