"""An export's function that packs weights gives the bytes that fp4tune's own packing does."""

import contextlib
import ctypes
import itertools

import host_exports
import pytest
import torch
from backends import target_for
from exports import default_of

from fp4tune.codegen.export import export, launcher_name
from fp4tune.codegen.target import Target
from fp4tune.families import get_family
from fp4tune.families.linear.kernels import layout_of
from fp4tune.formats.nibbles import random_bytes, random_normal
from fp4tune.formats.weight import QuantizedWeight

ARCH, GUARD = "sm_80", 0xAB
SIZES = {"nvfp4": [(1, 16), (29, 3696), (16, 256)], "int4": [(1, 8), (29, 3696), (130, 200), (16, 256), (9, 1160)]}


def problems():
    """Every layout. The INT4 ones take the sizes in turn."""
    family, layouts = get_family("linear"), {}
    options = {option.name: option.values for option in family.options if option.name != "dtype"}
    for values in itertools.product(*options.values()):
        with contextlib.suppress(ValueError):
            layouts[family.problem("1x8x16", **dict(zip(options, values, strict=True))).variant] = None
    turns = itertools.cycle(SIZES["int4"])
    for variant in map(dict, layouts):
        for size in [next(turns)] if variant["weights"] == "int4" else SIZES[variant["weights"]]:
            yield family.problem((1, *size), **variant)
    yield get_family("swiglu").problem("1x33x328", weights="int4", zero_points="yes", dtype="fp16")


PROBLEMS = list(problems())


@pytest.fixture(scope="module")
def library():
    return ctypes.CDLL(host_exports.library(*((p, ARCH, default_of(p, target_for(ARCH))) for p in PROBLEMS)))


def states(layout):
    """Plain weights, with scales of any bits, and of every size from zero to beyond their type's range."""
    generator, dtype = torch.Generator().manual_seed(0), getattr(torch, layout.scale_dtype)
    normal = random_normal(generator, layout.n, layout.groups)
    sized = [(normal * size).to(dtype) for size in (1, 0, 1e-40, 1e-30, 1e-7, 5e4, 1e37)]
    holed = normal.clone()
    holed[0, 0], holed[-1, -1] = -torch.inf, torch.nan
    for scales in (*sized, holed.to(dtype), random_bytes(generator, *sized[0].view(torch.uint8).shape).view(dtype)):
        state = {"codes": random_bytes(generator, layout.n, layout.k // 2), "scales": scales}
        if layout.zero_points:
            state["zero_points"] = random_bytes(generator, *scales.shape) & 15
        yield state | ({"global_scale": -0.3} if layout.format == "nvfp4" else {"group_size": layout.group_size or -1})


def pack(library, problem, state):
    """The status, and the bytes. They start at an odd address, between guards. A tensor that is None is null."""
    name = launcher_name(problem, target_for(ARCH))
    size = library[f"{name}_packed_bytes"]
    size.restype = ctypes.c_size_t
    memory = torch.full((size() + 66,), GUARD, dtype=torch.uint8)
    arguments = [
        ctypes.c_float(value) if key == "global_scale" else ctypes.c_void_p(0 if value is None else value.data_ptr())
        for key, value in (state | {"packed": state.get("packed", memory[33:])}).items()
        if key != "group_size"
    ]
    status = library[f"{name}_pack"](*arguments)
    assert (memory[:33] == GUARD).all() and (memory[-33:] == GUARD).all()
    return status, memory[33:-33]


@pytest.mark.parametrize("problem", PROBLEMS, ids=str)
def test_the_bytes_are_those_of_from_state_dict(problem, library):
    for state in states(layout_of(problem)):
        status, packed = pack(library, problem, state)
        assert status == 0 and torch.equal(packed, QuantizedWeight.from_state_dict(state)._data)


def test_a_null_pointer_or_a_large_zero_point_is_refused_with_nothing_written(library):
    problem = PROBLEMS[-1]
    state = next(states(layout_of(problem)))
    large = state["zero_points"].clone()
    large[-1, -1] = 16
    for change in ({"codes": None}, {"scales": None}, {"zero_points": None}, {"packed": None}, {"zero_points": large}):
        status, packed = pack(library, problem, state | change)
        assert status == 1 and (packed == GUARD).all()


@pytest.mark.parametrize("family", ["linear", "swiglu"])
@pytest.mark.parametrize("overlap", [0, 1])
def test_the_banner_says_what_is_left_to_the_caller(family, overlap):
    problem, target = get_family(family).problem("4x64x256", weights="int4"), Target.for_arch("90")
    text = export(problem, target, default_of(problem, target) | {"overlap": overlap}, provenance="")
    words = " ".join(text.partition("\n\n")[0].replace("//", "").split())
    assert "weights must be complete before the kernel ahead starts" in words
    assert ("The launch overlaps" in words) == overlap
    assert "permutation is the caller's to apply" in words
