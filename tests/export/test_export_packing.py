"""An export's function that packs weights gives the bytes that fp4tune's own packing does."""

import collections
import contextlib
import ctypes
import itertools

import host_exports
import pytest
import torch
from backends import target_for
from exports import default_of

import fp4tune
from fp4tune.codegen.target import Target
from fp4tune.export.single_file import export, launcher_name
from fp4tune.families import get_family
from fp4tune.families.packed import format_of, layout_of
from fp4tune.formats import get_format
from fp4tune.formats.nibbles import random_bytes, random_normal
from fp4tune.formats.weight import QuantizedWeight
from fp4tune.integers import round_up

ARCH, GUARD = "sm_80", 0xAB
SIZES = [(1, 1), (29, 3696), (130, 200), (16, 256), (9, 1160)]  # k is rounded up to what the format needs


def problems():
    """Every layout of every format, for float16. A format's layouts and the sizes go round until all have been used."""
    family, variants = get_family("linear"), collections.defaultdict(dict)
    options = {option.name: option.values for option in family.options} | {"dtype": ["float16"]}
    for values in itertools.product(*options.values()):
        with contextlib.suppress(ValueError):
            problem = family.problem("1x8x128", **dict(zip(options, values, strict=True)))
            variants[format_of(problem)][problem.variant] = None
    for format, own in variants.items():
        pairs = zip(itertools.cycle(own), itertools.cycle(SIZES))
        for variant, (n, k) in itertools.islice(pairs, max(len(own), 3)):
            yield family.problem((1, n, round_up(k, format.k_multiple)), **dict(variant))
    yield get_family("swiglu").problem("1x33x328", weights="int4", zero_points="yes", dtype="fp16")


PROBLEMS = list(problems())


@pytest.fixture(scope="module")
def library():
    return ctypes.CDLL(host_exports.library(*((p, ARCH, default_of(p, target_for(ARCH))) for p in PROBLEMS)))


def states(layout):
    """A random weight. Then, unless its scales' range is limited, scales of any bits and of every size."""
    format, generator = get_format(layout.format), torch.Generator().manual_seed(0)
    yield (state := format.random_state(layout, generator))
    if format.has_wide_scales:
        return
    normal, dtype = random_normal(generator, layout.n, layout.groups), state["scales"].dtype
    sized = [(normal * size).to(dtype) for size in (1, 0, 1e-40, 1e-30, 1e-7, 5e4, 1e37)]
    holed = normal.clone()
    holed[0, 0], holed[-1, -1] = -torch.inf, torch.nan
    for scales in (*sized, holed.to(dtype), random_bytes(generator, *sized[0].view(torch.uint8).shape).view(dtype)):
        yield state | {"scales": scales} | dict.fromkeys(format.numbers, -0.3)


def pack(library, problem, state, arch=ARCH):
    """The status, and the bytes. They start at an odd address, between guards. A tensor that is None is null."""
    name, numbers = launcher_name(problem, target_for(arch)), format_of(problem).numbers
    size = library[f"{name}_packed_bytes"]
    size.restype = ctypes.c_size_t
    memory = torch.full((size() + 66,), GUARD, dtype=torch.uint8)
    arguments = [
        ctypes.c_float(value) if key in numbers else ctypes.c_void_p(0 if value is None else value.data_ptr())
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


@pytest.mark.parametrize("problem", [each for each in PROBLEMS if each.option("weights") == "mxfp4"][1:], ids=str)
def test_mxfp4_scales_are_packed_within_the_kernels_range_and_refused_beyond_it(problem, library):
    layout = layout_of(problem)
    state, span = next(states(layout)), 80 if layout.scale_range == "wide" else 24
    state["codes"][0, :16], state["codes"][-1, -16:] = 0x88, 0x01  # a block of zeros, and one that is not
    for largest, last, good in [(0, 0, True), (252, 252 - span, True), (200, 199 - span, False), (253, 253, False)]:
        state["scales"].fill_(largest)
        state["scales"][0, 0], state["scales"][-1, -1] = 0, last
        status, packed = pack(library, problem, state)
        assert status == (0 if good else 1)
        assert torch.equal(packed, QuantizedWeight.from_state_dict(state)._data) if good else (packed == GUARD).all()


def test_a_global_scale_as_compressed_tensors_stores_it_is_refused(library):
    problem = next(each for each in PROBLEMS if each.option("weights") == "nvfp4" and each["n"] > 1)
    matrix = random_normal(torch.Generator().manual_seed(0), problem["n"], problem["k"])
    for largest in (1e-3, 0.3, 5, 100):
        state = fp4tune.quantize(matrix / matrix.abs().max() * largest, "nvfp4").state_dict()
        factor = float(state["global_scale"])
        for given, good in [(factor, True), (1 / factor, False), (torch.nan, False), (torch.inf, False)]:
            status, packed = pack(library, problem, state | {"global_scale": given})
            assert status == (0 if good else 1) and (packed == GUARD).all() != good


@pytest.mark.parametrize("family", ["linear", "swiglu"])
@pytest.mark.parametrize("overlap", [0, 1])
def test_the_banner_says_what_is_left_to_the_caller(family, overlap):
    problem, target = get_family(family).problem("4x64x256", weights="int4"), Target.for_arch("90")
    text = export(problem, target, default_of(problem, target) | {"overlap": overlap}, provenance="")
    words = " ".join(text.partition("\n\n")[0].replace("//", "").split())
    assert "weights must be complete before the kernel ahead starts" in words
    assert ("The launch overlaps" in words) == overlap
    assert "permutation is the caller's to apply" in words
