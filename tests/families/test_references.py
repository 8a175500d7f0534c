"""Each family's reference against a plain formula, and the formula against the golden files."""

import formulas
import pytest
import torch
from calls import FORMULAS, Call
from cases import PROBLEMS
from golden import LAYER, expected, golden

import fp4tune
from fp4tune.families import get_family

CASES = [(family, shape, options) for family in FORMULAS for shape, options, _ in PROBLEMS[family][:6]]
CASES = [case for case in CASES if "compute" not in case[2]]  # test_fp8.py has the formulas of those
CASES += [("linear", "3x20x96", {"weights": "mxfp4", "scale_range": each}) for each in ("narrow", "wide")]


@pytest.mark.parametrize(("family", "shape", "options"), CASES, ids=str)
def test_the_reference_is_the_formula(family, shape, options):
    call = Call.of(family, shape, "cpu", **options)
    wanted = call.by_formula()
    for found in (get_family(family).reference(call.arguments), get_family(family).expected(call.arguments).exact):
        torch.testing.assert_close(found, wanted, rtol=1e-9, atol=1e-12 * float(wanted.abs().max()))


@pytest.mark.parametrize("name", ["modelopt_nvfp4", "gptq_v1_asym_actorder", "gptq_v1_ragged", "ct_int4_sym"])
def test_the_formula_gives_what_the_quantizers_own_library_gave(name):
    values, wanted = formulas.matrix(fp4tune.read_weights(golden(name))[LAYER].state_dict()), expected(name)
    torch.testing.assert_close(torch.from_numpy(values), wanted.double(), rtol=2**-8, atol=0)  # it may be in bf16
