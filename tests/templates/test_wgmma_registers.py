"""The machine code of the wgmma kernels that serve without a search leaves the tensor cores' registers alone."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from sass import disassemble, hazards

from fp4tune.codegen.compile import compile_source
from fp4tune.codegen.render import render
from fp4tune.codegen.target import Target
from fp4tune.db import shipped
from fp4tune.families import get_family

HOPPER = Target.for_arch("sm_90a")
KERNELS = ("wgmma", "balanced", "fp8")
PROBLEMS = [
    ("linear", "32x4096x4096", {}),
    ("linear", "64x28672x4096", {"weights": "int4"}),
    ("linear", "64x24576x1536", {"weights": "int4"}),
    ("linear", "64x4096x13696", {}),
    ("linear", "64x12288x2880", {"weights": "int4", "group_size": 32, "zero_points": "yes"}),
    ("linear", "256x2880x2880", {"dtype": "fp16"}),
    ("linear", "2048x4096x4096", {"weights": "int4", "dtype": "fp16"}),
    ("swiglu", "64x12288x4096", {"weights": "int4", "group_size": 64}),
    ("swiglu", "192x14336x3696", {}),
    ("nvfp4-dual-gemm", "256x3072x4096", {}),
    ("nvfp4-dual-gemm", "512x4096x2896", {}),
    ("moe", "64x14336x4096x8x2", {"weights": "int4"}),
    ("moe", "2048x2880x2880x128x4", {"weights": "mxfp4", "activation": "gpt_oss"}),
    ("linear", "2048x7168x2880", {"compute": "fp8", "weights": "int4", "group_size": 32, "zero_points": "yes"}),
    ("moe", "2048x2880x2880x32x4", {"compute": "fp8", "weights": "mxfp4", "activation": "gpt_oss"}),
]


def default_source(name, shape, variant):
    problem = get_family(name).problem(shape, **variant)
    return render(problem, HOPPER, get_family(name).default(problem, HOPPER)).text


def hazards_of(source):
    listing = disassemble(compile_source(source, HOPPER.arch))
    assert listing.count("WARPGROUP.DEPBAR") < listing.count("GMMA."), "ptxas has serialised wgmma"
    return hazards(listing)


@pytest.mark.parametrize(("name", "shape", "variant"), PROBLEMS)
def test_defaults(name, shape, variant):
    assert not hazards_of(default_source(name, shape, variant))


def test_shipped_winners():
    winners = [each for gpu in shipped.targets() for each in shipped.winners(gpu) if each.config["kernel"] in KERNELS]
    # The FP8 loop waits for each of its wgmma groups, so one winner stands for all with its tile and decoder.
    fp8 = {
        (w.key.problem.variant, w.config["tokens"], w.config["groups"]): w
        for w in winners
        if w.key.problem.compute == "fp8"
    }
    winners = [*fp8.values(), *(each for each in winners if each.key.problem.compute == "exact")]
    sources = {render(each.key.problem, each.key.target, each.config).text for each in winners}
    with ThreadPoolExecutor(2) as pool:
        assert sources and not any(pool.map(hazards_of, sources))


def test_a_missing_wait_is_found():
    problem = (family := get_family("linear")).problem("32x4096x4096")
    config = next(c for _, c in family.ranked(problem, HOPPER) if c["kernel"] == "wgmma" and c["split"] > 1)
    listing = disassemble(compile_source(render(problem, HOPPER, config).text, HOPPER.arch))
    assert any("HMUL2" in each or "HFMA2" in each for each in hazards(listing.replace("gsb0, 0x2", "gsb0, 0x6")))
    assert any(each.startswith("STAS") for each in hazards(listing.replace("gsb0, 0x0", "gsb0, 0x1")))
