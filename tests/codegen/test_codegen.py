"""Shapes as people type them, the error bound, and what rendering keeps."""

import pytest
import torch
import toy
from cases import example

from fp4tune.codegen.family import Option
from fp4tune.codegen.problem import parse_shape
from fp4tune.codegen.target import Target
from fp4tune.families import get_family

GEMV = get_family("nvfp4-gemv")


@pytest.mark.parametrize(
    "shape",
    [
        *("7168x16384", "7168X16384x1", "7168,16384", "7168, 16384, 1", "7168 x 16384", "7168\xd716384", "7168*16384"),
        *("K=16384, M=7168", "m = 7168 k = 16384", "(7168, 16384)", " 7168\xa016384\n", "7_168x16_384"),
        *((7168, 16384), {"k": 16384, "M": 7168}, torch.Size([7168, 16384, 1])),
    ],
)
def test_shapes_as_people_type_them(shape):
    assert GEMV.problem(shape).shape_text == "m=7168,k=16384,l=1"


@pytest.mark.parametrize("shape", ["8x64", "experts=8,x=64", "X = 64 EXPERTS: 8", "x=64xexperts=8"])
def test_a_dimension_may_have_an_x_in_its_name(shape):
    assert parse_shape(shape, {"experts": None, "x": None}) == {"experts": 8, "x": 64}


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        ("", "m and k are missing"),
        ("7168", "k is missing"),
        ("7168x", "not a whole number"),
        ("0x64", "m must be positive"),
        ("64x-64", "k must be positive"),
        ("64x64.5", "not a whole number"),
        ("1x16x1x1", "at most 3"),
        ("m=1,n=16", "no dimension 'n'"),
        ("m=1,m=2,k=16", "given twice"),
        ("m=1,16", "name all sizes or none"),
        ("7,168x16,384", "thousands"),
        ("64x24", "multiple of 16"),
        ("64x99999999999", "k is too large"),
        ("100000000x1048576", "too large for any GPU"),
        ((True, 16), "not a whole number"),
    ],
)
def test_bad_shapes_name_the_cause(shape, message):
    with pytest.raises(ValueError, match=message):
        GEMV.problem(shape)


@pytest.mark.parametrize(
    ("given", "value"), [("bf16", "bf16"), (torch.bfloat16, "bf16"), ("TN", "TN"), ("tn", "TN"), ("half", "half")]
)
def test_a_family_may_spell_its_options_values_in_its_own_way(given, value):
    family = toy.Toy()
    family.options = (Option("kind", ("fp16", "half", "bf16", "TN"), ""),)
    assert family.problem([64], kind=given).option("kind") == value


def test_a_variant_may_be_written_as_for_quantize():
    problem = get_family("linear").problem("1x8x64", weights="int4", group_size=-1, zero_points=True)
    assert (problem.option("group_size"), problem.option("zero_points")) == ("row", "yes")


def test_unknown_names_list_the_known_ones():
    with pytest.raises(ValueError, match="choose from nvfp4-gemv, int4-gemv"):
        get_family("fp8-gemv")
    with pytest.raises(ValueError, match="choose from sm_80"):
        Target.for_arch("sm_75")
    with pytest.raises(ValueError, match="must be 16, not 64"):
        get_family("linear").problem("1x8x64", group_size=64)


@pytest.mark.parametrize(
    ("name", "shape", "options", "index", "dropped"),
    [
        ("nvfp4-gemv", "64x16384", {}, 1, 8),
        ("int4-gemv", "64x28672", {}, 2, 16),
        ("nvfp4-dual-gemm", "8x64x7168", {}, 0, 8),
        ("linear", "1x64x28672", {"dtype": "bf16"}, 0, 16),
        ("linear", "128x64x4096", {"weights": "int4", "dtype": "fp16"}, 0, 16),
        ("swiglu", "4x64x4096", {"weights": "int4"}, 0, 16),
    ],
)
def test_the_bound_rejects_a_result_without_one_block_of_k(name, shape, options, index, dropped):
    family = get_family(name)
    arguments = example(family.problem(shape, **options))
    expected, dtype = family.expected(arguments), family.bind(arguments, None).out_dtype
    assert expected.finite_in(dtype) and expected.mismatch(expected.exact.to(dtype)) is None
    operand = arguments.inputs[index]
    operand.narrow(min(1, operand.dim() - 1), 4 * dropped, dropped).zero_()
    assert "elements are wrong" in expected.mismatch(family.reference(arguments).to(dtype))


def test_the_bound_rejects_nan_in_one_element():
    expected = GEMV.expected(example(GEMV.problem("8x64")))
    result = expected.exact.half()
    result[5] = float("nan")
    assert expected.mismatch(result).startswith("1 of 8 elements are wrong; [5, 0, 0] is nan")
