"""What an exported expert layer has beyond the other exports: the functions that pack stacks, and the limit."""

import ctypes

import host_exports
import pytest
import torch
from backends import target_for
from exports import Launcher, default_of
from moe_layers import MOE

from fp4tune.export.single_file import launcher_name
from fp4tune.families.moe.shapes import layouts_of
from fp4tune.families.packed import format_of
from fp4tune.formats.weight import QuantizedWeight

ARCH, GUARD, EXPERTS = "sm_80", 0xAB, 3
# Between them, their rows end in a k-tile of each number of quarters, in both orders of the codes.
PROBLEMS = [
    MOE.problem((1, 32, 224, EXPERTS, 2), weights="mxfp4", activation="gpt_oss"),
    MOE.problem((1, 48, 256, EXPERTS, 2), weights="nvfp4", gated="no"),
    MOE.problem((1, 72, 168, EXPERTS, 2), weights="int4", group_size=32, zero_points="yes"),
]


@pytest.fixture(scope="module")
def library():
    return host_exports.library(*((problem, ARCH, default_of(problem, target_for(ARCH))) for problem in PROBLEMS))


@pytest.mark.parametrize("problem", PROBLEMS, ids=str)
def test_the_bytes_are_those_of_a_quantized_stack(problem, library):
    functions, name, format = ctypes.CDLL(library), launcher_name(problem, target_for(ARCH)), format_of(problem)
    generator = torch.Generator().manual_seed(0)
    for stack, layout in zip(("up", "down"), layouts_of(problem), strict=True):
        assert functions[f"{name}_{stack}_bytes"]() == layout.nbytes
        memory = torch.full((layout.nbytes + 66,), GUARD, dtype=torch.uint8)
        states = [format.random_state(layout, generator) for _ in range(EXPERTS)]
        for expert in (-1, EXPERTS, 1 << 32, *reversed(range(EXPERTS))):
            plain = [
                ctypes.c_float(value) if key in format.numbers else ctypes.c_void_p(value.data_ptr())
                for key, value in states[expert % EXPERTS].items()
                if key != "group_size"
            ]
            pack = functions[f"{name}_pack_{stack}"]
            status = pack(*plain, ctypes.c_int64(expert), ctypes.c_void_p(memory[33:].data_ptr()))
            assert (status == 0) == (expert in range(EXPERTS)) == bool((memory != GUARD).any())
            assert pack(*plain, ctypes.c_int64(expert), None) == 1
        assert torch.equal(memory[33:-33], QuantizedWeight._from_experts(states, EXPERTS)._data)
        assert (memory[:33] == GUARD).all() and (memory[-33:] == GUARD).all()


def test_the_limit_is_an_argument_and_must_be_positive(library):
    launcher = Launcher(library, PROBLEMS[0], target_for(ARCH), "cpu")
    for limit in (0.0, -7.0, float("nan"), 0.75, float("inf")):
        launcher.factors, launcher.arguments = [ctypes.c_float(limit)], launcher.arguments._replace(factors=(limit,))
        assert launcher() == (0 if limit > 0 else 1)
        assert launcher.mismatch() is None if limit > 0 else launcher.out.isnan().all()


def test_routing_weights_must_be_aligned_as_floats(library):
    launcher = Launcher(library, PROBLEMS[0], target_for(ARCH), "cpu")
    pointers = list(launcher.pointers)
    pointers[[operand.name for operand in launcher.signature.inputs].index("topk_weights")] += 2
    assert launcher(pointers) == 1 and launcher.out.isnan().all()
