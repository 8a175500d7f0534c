"""Every code with every scale, and the ends of each range, through each decoder."""

import pytest
import torch
from backends import target_for

import fp4tune
from fp4tune.codegen.operands import Arguments
from fp4tune.families import get_family
from fp4tune.formats import FORMATS
from fp4tune.formats.nibbles import E2M1
from fp4tune.formats.weight import QuantizedWeight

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


def config_of(family, kernel, problem, arch):
    """A plain config of one kernel."""
    family, target = get_family(family), target_for(arch)
    knobs = family.kernel({"kernel": kernel}).knobs
    config = {"kernel": kernel} | {knob.name: knob.values[0] for knob in knobs}
    config |= {name: value for name, value in {"tokens": 16, "groups": 2, "tiles": 4}.items() if name in config}
    assert family.illegal(problem, target, config) is None
    return config


@pytest.mark.parametrize(("arch", "kernel"), [("sm_80", "mma"), ("sm_90a", "wgmma")])
@pytest.mark.parametrize("side", ["a", "b1", "b2"])
def test_dual_gemm_decodes_every_code_at_every_scale(backend, arch, kernel, side):
    codes, scales, _ = every_nvfp4_value(64)
    ones = torch.full((1, 32), 0x22, dtype=torch.uint8), e4m3(torch.full((1, 4), ONE))
    rows = {"a": 1, "b1": 4096, "b2": 4096} if side != "a" else {"a": 4096, "b1": 1, "b2": 1}
    pairs = [(codes, scales) if name == side else [t.repeat(count, 1) for t in ones] for name, count in rows.items()]
    # The alphas keep both the smallest and the largest result inside fp16's normal range, or near it.
    arguments = Arguments((*(pair[0] for pair in pairs), *(pair[1] for pair in pairs), None, None), (2**-4, 2**-4))
    problem = get_family("nvfp4-dual-gemm").bind(arguments, None).problem
    result = backend.check(arch, config_of(problem.family, kernel, problem, arch), arguments, problem.family)
    assert result.isnan().sum() == 2 * 16


def linear_result(backend, kernel, state, x):
    weight = QuantizedWeight.from_state_dict(state)
    arguments = Arguments((x, weight._data, None), (), weight._layout_text)
    arch, problem = "sm_80" if kernel == "ring" else "sm_90a", get_family("linear").bind(arguments, None).problem
    return backend.check(arch, config_of("linear", kernel, problem, arch), arguments, "linear")


@pytest.mark.parametrize("kernel", ["mma", "ring", "wgmma"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_linear_decodes_every_code_at_every_scale_in_every_slot(backend, kernel, dtype):
    _, scales, values = every_nvfp4_value(32)
    codes = (torch.arange(4096) % 16 * 0x11).to(torch.uint8)[:, None].repeat(1, 16)
    x = torch.eye(32, dtype=dtype)[[0, 9, 18, 27]]
    result = linear_result(backend, kernel, {"codes": codes, "scales": scales[:, :1].repeat(1, 2)}, x)
    torch.testing.assert_close(result.float(), values.expand(4, -1), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("kernel", "dtype", "span"),
    [
        *((kernel, *variant) for kernel in ("mma", "wgmma") for variant in ((torch.float16, 24), (torch.bfloat16, 80))),
        ("mma", torch.float16, 80),
        ("ring", torch.float16, 80),
    ],
    ids=str,
)
def test_linear_decodes_every_code_at_every_e8m0_exponent(backend, kernel, dtype, span):
    """Each matrix has a row for each exponent from its largest down to `span` below. Over 24, float16 is wide.

    Each token picks one column, so a result is one weight, rounded once. The matrices that end at 135, 170 and 200
    bring every depth below the largest exponent into float16's range.
    """
    codes = (torch.arange(8) * 0x22 + 0x10).to(torch.uint8).repeat(span + 1, 2)
    x = torch.eye(32, dtype=dtype)[[*range(8), *range(24, 32)]]
    for largest in (0, 252, *((80, 135, 170, 200) if span == 80 else range(25, 252, 25))):
        scales = (largest - torch.arange(span + 1)).clamp(min=0)
        weight = QuantizedWeight.from_state_dict({"codes": codes, "scales": scales.to(torch.uint8)[:, None]})
        arguments = Arguments((x, weight._data, None), (), weight._layout_text)
        problem = get_family("linear").bind(arguments, None).problem
        assert (problem.option("scale_range") == "wide") == (dtype == torch.float16 and span == 80 and largest > 0)
        result = backend.result("sm_90a", config_of("linear", kernel, problem, "sm_90a"), arguments, "linear")
        exact = torch.tensor(E2M1, dtype=torch.float64)[:, None] * 2.0 ** (scales.double() - 127)
        torch.testing.assert_close(result, exact.to(dtype), rtol=0, atol=0, msg=f"with {largest} the largest exponent")


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_an_mxfp4_block_of_zeros_may_have_any_scale(backend, dtype):
    span = 24 if dtype == torch.float16 else 80
    codes, scales = torch.full((span + 1, 16), 0x80, dtype=torch.uint8), torch.linspace(0, 130, span + 1).byte()
    codes[-1] = 0x22
    result = linear_result(backend, "mma", {"codes": codes, "scales": scales[:, None]}, torch.ones(16, 32, dtype=dtype))
    assert result.tolist() == [[0] * span + [32 * 8]] * 16


@pytest.mark.parametrize(("kernel", "tokens"), [("mma", 2), ("wgmma", 2), ("wgmma", 128)])
@pytest.mark.parametrize("weights", FORMATS)
def test_linear_keeps_the_range_of_bf16(backend, kernel, tokens, weights):
    generator = torch.Generator().manual_seed(0)
    state = fp4tune.quantize(torch.randn(24, 256, generator=generator) / 50, weights).state_dict()
    x = torch.randn(tokens, 256, generator=generator) * torch.tensor([1e30, 1e-30]).repeat(tokens // 2)[:, None]
    result = linear_result(backend, kernel, state, x.bfloat16())
    assert result.isfinite().all() and result.all()


@pytest.mark.parametrize("kernel", ["mma", "wgmma"])
def test_linear_applies_a_tiny_global_scale_before_narrowing(backend, kernel):
    state = {"codes": torch.full((5, 256), 0x77, dtype=torch.uint8), "scales": e4m3(torch.full((5, 32), 0x7E))}
    result = linear_result(backend, kernel, state | {"global_scale": 2.0**-30}, torch.full((1, 512), 2.0**15).half())
    assert result.tolist() == [[512 * 6 * 448 / 2**15] * 5]


def test_many_tokens_keep_int4_scales_that_fp16_could_not_hold(backend):
    state = fp4tune.quantize(
        torch.randn(24, 256, generator=torch.Generator().manual_seed(0)) * 1e-8, "int4"
    ).state_dict()
    assert linear_result(backend, "wgmma", state, torch.full((128, 256), 30000.0).half()).all()
