"""The GEMVs' configs that are chosen without measuring."""

import itertools

import pytest

from fp4tune.codegen.target import Target
from fp4tune.families import get_family

H100 = Target("NVIDIA H100 80GB HBM3", "sm_90a", 132)
A100 = Target.for_arch("sm_80")


def default(name, shape, target=H100):
    family = get_family(name)
    return family.default(family.problem(shape), target)


@pytest.mark.parametrize("name", ["int4-gemv", "nvfp4-gemv"])
@pytest.mark.parametrize("target", [H100, A100, Target.for_arch("sm_120a"), Target("small", "sm_90a", 4)], ids=str)
def test_every_default_is_legal(name, target):
    family = get_family(name)
    rows = (1, 7, 15, 130, 2112, 2560, 5121, 8192, 24576, 151936)
    for shape in itertools.product(rows, (16, 1152, 1536, 2880, 4096, 7392, 9728, 17408, 32768, 400_000)):
        problem = family.problem(shape)
        assert family.illegal(problem, target, family.default(problem, target)) is None, problem


@pytest.mark.parametrize("shape", ["3x96x256", "1x65552x12", "1x4194288x8"])
def test_a_batch_of_matrices_that_are_too_small_for_any_good_config_has_a_default(shape):
    family = get_family("nvfp4-gemv")
    for target in (H100, Target("small", "sm_80", 2)):
        assert family.illegal(family.problem(shape), target, default("nvfp4-gemv", shape, target)) is None


def test_a_grid_of_very_many_small_blocks_does_not_overlap():
    assert [default("nvfp4-gemv", shape)["overlap"] for shape in ("7168x5120", "1000000x64")] == [1, 0]
