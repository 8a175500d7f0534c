"""Kernels that take less than a call has, or other operands: what they are passed, checked on and served."""

import ctypes
import re
import struct

import pytest
import torch
from emulated_kernels import Emulated, mock_driver, mock_program
from own_kernels import (
    AWQ,
    CUTE,
    DUAL,
    EXAMPLE,
    HALF_ALPHA,
    HALF_SCALES,
    MMA_IN_SOFTWARE,
    NO_ALPHA,
    SM120,
    config_of,
    kernel_of,
)

from fp4tune.codegen.target import Target
from fp4tune.families import get_family
from fp4tune.runtime.user_program import only_as_checked
from fp4tune.user_kernels.contract import contract_of, plain_signature
from fp4tune.user_kernels.fitting import accepted
from fp4tune.user_kernels.kernel import parsed, read_kernel
from fp4tune.user_kernels.real_data import real_calls
from fp4tune.user_kernels.tensor_maps import TensorMap

H100 = Target("H100", "sm_90a", 132)
GEMV = get_family("nvfp4-gemv").problem("8x1024x2")
LINEAR = get_family("linear").problem("2x8x256", weights="int4", zero_points="yes", dtype="float16")
NO_PDL_INSTRUCTIONS = ("#if __CUDA_ARCH__ >= 900", "#if 0")
ONLY_A_NUMBER = (", alpha_device)", ")", ", const float* alpha_device)", ")", "(alpha_device ? *alpha_device : 1)", "1")
TALL = get_family("nvfp4-gemv").problem("144x128x2")  # it has two tiles of swizzled scales each way


def emulated(folder, path, problem, *changes, arch="sm_90a", **knobs):
    kernel = kernel_of(folder, path.read_text(), *changes)
    return Emulated(folder, kernel, problem, config_of(kernel, **knobs), arch)


@pytest.mark.parametrize(
    ("path", "problem", "changes", "arch"),
    [
        (AWQ, LINEAR, NO_PDL_INSTRUCTIONS, "sm_90a"),
        (SM120, TALL, MMA_IN_SOFTWARE, "sm_120a"),
        (EXAMPLE, GEMV, ONLY_A_NUMBER, "sm_90a"),
    ],
    ids=["packed", "swizzled and unsigned", "alpha as a number"],
)
def test_the_examples_pass_the_search_and_the_self_check(tmp_path, monkeypatch, path, problem, changes, arch):
    kernel = emulated(tmp_path, path, problem, *changes, arch=arch, WARPS=2)
    assert kernel.mismatch(monkeypatch) is None
    assert "PASSED: all" in kernel.self_check(monkeypatch)


@pytest.mark.parametrize(
    ("path", "problem", "changes", "cause"),
    [
        (EXAMPLE, GEMV, HALF_SCALES, "on quantize_nvfp4's output"),
        (EXAMPLE, GEMV, HALF_ALPHA, "elements are wrong"),
        (SM120, TALL, ("// fp4tune scales: unsigned", "", *MMA_IN_SOFTWARE), "elements are wrong"),
        (AWQ, LINEAR, (*NO_PDL_INSTRUCTIONS, "i >= words", "i > words"), "it wrote outside qweight"),
    ],
    ids=["scales in a half", "alpha in a half", "signs dropped unannounced", "packing past the end"],
)
def test_a_fault_is_caught(tmp_path, monkeypatch, path, problem, changes, cause):
    if "i > words" in changes:
        changes = (*changes, "ceil_div(n * k / 8, 256)", "2", "codes[i] >>", "codes[i % words] >>")
    assert cause in emulated(tmp_path, path, problem, *changes, WARPS=2).mismatch(monkeypatch)


@pytest.mark.parametrize(
    "left_out", ["alpha", "alpha_device", "alpha alpha_device", "alpha1 alpha1_device", "alpha bias"]
)
@pytest.mark.parametrize("family", ["nvfp4-gemv", "nvfp4-dual-gemm", "int4-gemv", "linear"])
def test_the_test_calls_keep_a_kernels_limits_and_can_still_be_judged(family, left_out):
    family = get_family(family)
    problem = family.problem({name: 4096 if name == "k" else 4 for name in family.dimensions})
    plain = plain_signature(problem)
    names = [*(each.name for each in plain.inputs), *plain.factors]
    contract = contract_of(problem, [n for n in names if re.sub("2", "1", n) not in left_out.split()], (), (), True)
    generator = torch.Generator().manual_seed(0)
    for given in (family.example(problem, generator), *dict(real_calls(problem, generator)).values()):
        call = accepted(problem, contract, given)
        values = dict(zip((each.name for each in family.signature(problem).inputs), call.inputs, strict=True))
        values |= zip(plain.factors, call.factors, strict=True)
        assert all(values[name] in (None, 1) for name in contract.absent)
        assert not any((values[name].float() < 0).any() for name in contract.unsigned if name in values)
        expected, dtype = family.expected(call), family.bind(call, None).out_dtype
        assert expected.finite_in(dtype) and expected.mismatch(torch.zeros_like(expected.exact, dtype=dtype))


@pytest.mark.parametrize(
    ("changes", "served"),
    [((), "own own own"), (NO_ALPHA, "own other other"), (ONLY_A_NUMBER, "own own other")],
    ids=["all", "none", "a number"],
)
def test_a_kernel_is_served_no_alpha_that_it_does_not_take(tmp_path, changes, served):
    contract, log = kernel_of(tmp_path, EXAMPLE.read_text(), *changes).contract(GEMV, H100), []
    launch = only_as_checked(lambda *_: log.append("own"), lambda: lambda *_: log.append("other"), GEMV, contract)
    for on_device, alpha in ((0, 1.0), (0, 0.5), (512, 1.0)):
        launch([512, 512, 512, 512, on_device, 512], tuple(contract.signature.integers.values()), (alpha,))
    assert log == served.split()


@pytest.mark.parametrize(
    ("path", "problem", "changes", "cause"),
    [
        (AWQ, LINEAR, (), "weights that it packs itself"),
        (SM120, TALL, (), "swizzled scales"),
        (EXAMPLE, GEMV, ("#include", "// fp4tune scales: unsigned\n#include"), "only unsigned scales"),
    ],
)
def test_a_kernel_on_other_operands_is_served_no_call(tmp_path, path, problem, changes, cause):
    contract = kernel_of(tmp_path, path.read_text(), *changes).contract(problem, H100)
    with pytest.raises(ValueError, match=cause):
        only_as_checked(print, print, problem, contract)


def test_a_launch_gets_its_tma_descriptor_and_pdl(monkeypatch):
    kernel, seen = read_kernel(CUTE), []
    schedule = kernel.schedule(GEMV, H100, config_of(kernel))

    def encode(result, data_type, rank, address, sizes, strides, box, steps, *modes):
        seen.append((data_type, address.value, sizes[:], strides[: rank - 1], box[:], steps[:], modes))
        result[:3] = b"map"
        return ctypes.addressof(result) % 64

    def launch(config, _, arguments, __):
        attribute, count = struct.unpack_from("<QI", config._obj, 40)
        seen.append((ctypes.string_at(attribute, 12), count, ctypes.string_at(arguments[0], 256)))
        seen.append([ctypes.c_uint64.from_address(each).value for each in arguments[1:5]])

    mock_driver(monkeypatch, launch, encode)
    mock_program(schedule, kernel.contract(GEMV, H100)).launch([1024, 2, 3, 4, 0, 5], (), (1.0,))
    assert seen == [  # CuTe's make_tma_copy gives the driver the same
        (0, 1024, [512, 16], [512], [256, 8], [1, 1], (0, 0, 2, 0)),
        (struct.pack("<i4xi", 6, 1), 1, b"map" + bytes(253)),
        [2, 3, 4, 5],
    ]


def test_pdl_is_left_out_and_tma_refused_where_a_card_lacks_them():
    awq, a100 = read_kernel(AWQ), Target.for_arch("80")
    assert [awq.schedule(LINEAR, each, config_of(awq)).launches[-1].overlap for each in (a100, H100)] == [False, True]
    with pytest.raises(ValueError, match="sm_80 has no TMA"):
        read_kernel(CUTE).space(GEMV, a100)


TMA = "uint8_t a[m * l][k / 2], box [ROWS][TILE_BYTES]"


def test_a_descriptor_with_strides_and_a_swizzle_wraps(tmp_path):
    wrapped = "half a[l][m][k / 8], box [1][ROWS][64],\n//   strides [m * k / 2][k / 2],\n// swizzle 128\n// Prose."
    kernel = kernel_of(tmp_path, CUTE.read_text(), TMA, wrapped)
    (launch,) = kernel.schedule(GEMV, H100, config_of(kernel)).launches
    assert launch.arguments[0] == TensorMap("a", 6, (128, 8, 2), (512, 4096), (64, 8, 1), 3)


@pytest.mark.parametrize(
    ("path", "changes", "message"),
    [
        (CUTE, (TMA, "a, 2, 3"), "cannot read the TMA descriptor"),
        (CUTE, ("box [ROWS]", "box "), "its box as many"),
        (CUTE, ("[m * l][k / 2]", "[m * l][k]"), "the tensor spans 16384 bytes, and a has 8192"),
        (CUTE, ("[m * l][k / 2]", "[m * l][24]"), "strides that are multiples of 16"),
        (CUTE, ("[ROWS][TILE_BYTES]", "[ROWS][512]"), "256 elements along an axis at most"),
        (CUTE, (TMA, f"{TMA}, swizzle 128"), "only as many bytes as the swizzle"),
        (CUTE, (TMA, f"{TMA}\n// swizzle 128"), "`swizzle 128` may be meant to go on"),
        (CUTE, ("uint8_t a[", "uint4 a["), "TMA cannot move elements of the type uint4"),
        (CUTE, ("uint8_t a[", "uint8_t alpha_device["), "not alpha_device"),
        (CUTE, ("__grid_constant__ ", ""), "must take it by value"),
        (CUTE, ("tma: a_map", "tma a_map"), "put a colon after `fp4tune tma`"),
        (SM120, ("scales: unsigned", "scales: swizzled"), "pass sfa_swizzled for sfa"),
        (SM120, ("sfa_swizzled, sfb_swizzled", "sfb_swizzled, sfb_swizzled"), "no launch passes sfa."),
        (AWQ, ("qweight = n * k / 2", "n * k / 2"), "a name and a size in bytes"),
        (AWQ, ("qweight = n", "codes = n"), "codes already means something else"),
        (
            AWQ,
            ("(codes, qweight,", "(x, qweight,"),
            "a launch that packs takes only codes, scales",
        ),
        (AWQ, ("(x, qweight, qgroups", "(x, codes, qgroups"), "must pass qweight"),
        (AWQ, ("256>>>(codes", "256, 0, pdl>>>(codes"), "cannot have pdl"),
        (
            DUAL,
            ("#include", "// fp4tune flags: -ccbin /bin/sh\n#include"),
            "`-ccbin` is not a flag that fp4tune passes",
        ),
        (DUAL, ("#include", "// fp4tune flags: -Xptxas -o,x\n#include"), "`-Xptxas` is not a flag"),
        (DUAL, ("#include", "// fp4tune flags: -I'/$(x)'\n#include"), "Name a folder with --include"),
        (DUAL, ("#include", "// fp4tune flags: -DTHREADS=1\n#include"), "fp4tune writes THREADS"),
    ],
)
def test_a_bad_declaration_is_named(tmp_path, path, changes, message):
    (tmp_path / "mine.cu").write_text(path.read_text().replace(*changes, 1))
    with pytest.raises(ValueError, match=rf"(?s)mine\.cu:\d+: .*{re.escape(message)}"):
        read_kernel(tmp_path / "mine.cu").space(LINEAR if path is AWQ else GEMV, H100)


def test_prose_in_a_stored_kernel_stays_prose():
    prose = "// fp4tune packed 8 codes = 1 word\n// fp4tune scales by 2\n// fp4tune flags the races\n"
    assert len(parsed("gemv.cu", prose + EXAMPLE.read_text()).space(GEMV, H100)) == 100
