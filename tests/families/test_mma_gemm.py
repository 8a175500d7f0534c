"""What is particular to the multistage mma.sync GEMM. test_kernels.py runs every value of its knobs."""

import pytest
from backends import target_for
from cases import example

from fp4tune.codegen.target import ARCHITECTURES, Target
from fp4tune.families import get_family
from fp4tune.families.packed import bucket

LINEAR = get_family("linear")
SMALLEST = {"kernel": "gemm", "tiles": 1, "row_warps": 2, "k_warps": 1, "stages": 2, "split": 1, "overlap": 0}


def check_first_tokens(backend, problem, config, tokens):
    assert bucket(tokens) == problem["m"]
    arguments = example(problem)
    inputs = (arguments.inputs[0][:tokens].clone(), *arguments.inputs[1:])
    backend.check("sm_80", config, arguments._replace(inputs=inputs), "linear")


@pytest.mark.parametrize("tokens", [1200, 1300, 1025])
def test_each_call_splits_its_own_last_wave(backend, tokens):
    """These leave 2, 11 and 15 tiles for a wave of 28, which get three parts, two and one. They span two bands."""
    problem, config = LINEAR.problem("1536x69x272"), SMALLEST | {"tokens": 32, "split": 3}
    assert LINEAR.kernel(config).waves(problem, target_for("sm_80"), config) == (28, 5, 4)
    check_first_tokens(backend, problem, config, tokens)


@pytest.mark.parametrize("tokens", [288, 289, 384])
def test_the_widest_tile_narrows_to_the_tokens_that_are_left(backend, tokens):
    check_first_tokens(backend, LINEAR.problem("384x24x136", weights="int4"), SMALLEST | {"tokens": 176}, tokens)


def test_tiles_stay_whole_only_in_waves_that_fill_every_sm():
    """Two of these blocks fit on an SM. With 108 whole tiles beside the parts of 52, some SMs would get two of them."""
    config = SMALLEST | {"tokens": 128, "tiles": 2, "row_warps": 4, "split": 4}
    problem, a100 = LINEAR.problem("1024x2560x8192", weights="int4"), Target.for_arch("sm_80")
    assert LINEAR.kernel(config).waves(problem, a100, config) == (216, 0, 160)


@pytest.mark.parametrize("arch", ARCHITECTURES)
@pytest.mark.parametrize("name", ["linear", "swiglu"])
def test_it_is_the_default_for_many_tokens_without_wgmma(name, arch):
    family, target = get_family(name), Target.for_arch(arch)
    for tokens in (32, 64, 2048):
        problem = family.problem((tokens, 7392, 8192), weights="int4")
        config = family.default(problem, target)
        assert (config["kernel"] == "gemm") == (tokens > 32 and not target.has("wgmma"))
        assert family.kernel(config).schedule(problem, target, config).workspace_bytes <= target.sms * (400 << 10)


@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_it_is_the_default_for_busy_experts_without_wgmma(arch):
    family, target = get_family("moe"), Target.for_arch(arch)
    for tokens in (128, 256, 2048):
        config = family.default(family.problem((tokens, 768, 2048, 128, 8)), target)
        assert (config["kernel"] == "gemm") == (tokens > 128 and not target.has("wgmma"))
