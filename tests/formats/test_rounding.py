"""The scales and codes that `quantize` gives, worked out by hand. The errors of random tensors would hide a change."""

import pytest
import torch

import fp4tune
from fp4tune.formats.nibbles import unpack_nibbles


def rounded(rows, format, **options):
    """The plain tensors of some rows, which are padded with zeros to 32 columns. The codes are unpacked."""
    tensor = torch.tensor([[*row, *[0] * (32 - len(row))] for row in rows], dtype=torch.float32)
    state = fp4tune.quantize(tensor, format, **options).state_dict()
    state["codes"] = unpack_nibbles(state["codes"])[:, : len(rows[0])]
    return {name: (t.float() if t.is_floating_point() else t).tolist() for name, t in state.items()}


def test_symmetric_int4_spreads_the_largest_magnitude_over_seven_and_a_half_steps():
    state = rounded([[15, -15, 1, 3, -5, 13], [-30, 2, 6, 27, -10, 0]], "int4", group_size=32)
    assert state["scales"] == [[2], [4]]
    assert state["codes"] == [[15, 0, 8, 10, 6, 14], [0, 8, 10, 15, 6, 8]]


def test_asymmetric_int4_spreads_a_range_that_includes_zero_over_fifteen_steps():
    rows = [[-6, 24, 1, 3], [10, 30, 20, 4], [-15, -5, -1, -2]]
    state = rounded([8 * row for row in rows], "int4", group_size=32, zero_points=True)
    assert (state["scales"], state["zero_points"]) == ([[2], [2], [1]], [[3], [0], [15]])
    assert [row[:4] for row in state["codes"]] == [[0, 15, 3, 5], [5, 15, 10, 2], [0, 10, 14, 13]]


@pytest.mark.parametrize(
    ("largest", "dtype"),
    [(2**-6, torch.bfloat16), (1.01 * 2**-6, torch.float16), (65535, torch.float16), (2**16, torch.bfloat16)],
)
def test_int4_scales_are_float16_where_that_has_the_range(largest, dtype):
    tensor = torch.full((1, 32), float(largest))
    assert fp4tune.quantize(tensor, "int4").state_dict()["scales"].dtype == dtype
    assert fp4tune.quantize(tensor.bfloat16(), "int4").state_dict()["scales"].dtype == torch.bfloat16


def test_nvfp4_brings_the_largest_scale_to_448_and_each_blocks_largest_to_6():
    state = rounded([[2 * 6 * 448], [-2 * 6 * 3], [2**-8], [0]], "nvfp4")
    assert state["global_scale"] == 2
    assert [row[0] for row in state["scales"]] == [448, 3, 2**-9, 2**-9]
    assert state["codes"] == [[7], [15], [2], [0]]
    assert rounded([[2**-120]], "nvfp4")["global_scale"] == 2**-117 and rounded([[0]], "nvfp4")["global_scale"] == 1


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4"])
def test_e2m1_ties_go_to_the_even_code(format):
    ties = [0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 6]
    rows = [[step * tie for tie in ties] for step in (1, -1)] + [[6 * 448, *[0] * 7]]  # so the global scale is 1
    assert rounded(rows, format)["codes"][:2] == [[0, 2, 2, 4, 4, 6, 6, 7], [8, 10, 10, 12, 12, 14, 14, 15]]


def test_mxfp4_brings_each_blocks_largest_between_three_and_a_half_and_seven():
    state = rounded([[3.5], [6.99], [7], [3.49], [2**-100], [0]], "mxfp4")
    assert state["scales"] == [[127], [127], [128], [126], [128 - 80], [0]]
    assert state["codes"] == [[6], [7], [6], [7], [0], [0]]
