"""`compute="fp8"` allows FP8 where it is faster, and leaves every other call exact."""

import copy
import pickle

import fakes
import pytest
import torch
import toy

import fp4tune
from fp4tune.codegen.family import Option
from fp4tune.codegen.operands import Arguments
from fp4tune.codegen.target import Target
from fp4tune.db.store import Store
from fp4tune.families import get_family
from fp4tune.families.moe.examples import random_routing
from fp4tune.runtime import dispatch
from fp4tune.runtime.choice import served_as, store_path

H100 = Target("NVIDIA H100 80GB HBM3", "sm_90a", 132)


def problem(shape, family="linear", **variant):
    return get_family(family).problem(shape, compute="fp8", **variant)


def random_weight(*shape, seed=0, device="cpu", format="nvfp4", small_row=1):
    values = torch.randn(shape, generator=torch.Generator().manual_seed(seed)) / shape[-1] ** 0.5
    values[..., 0, :] *= small_row
    return fp4tune.quantize(values.to(device, torch.bfloat16), format)


@pytest.mark.parametrize(
    ("asked", "target", "compute"),
    [
        (problem("2048x8192x8192", weights="int4"), H100, "fp8"),
        (problem("2048x8192x8192"), H100, "fp8"),
        (problem("32x8192x8192"), H100, "exact"),
        (problem("64x256x256"), H100, "exact"),
        (problem("2048x8192x8192"), Target.for_arch("sm_89"), "exact"),
        (problem("2048x8192x8192"), Target.for_arch("sm_120a"), "exact"),
        (problem("2048x14336x4096x8x2", "moe"), H100, "fp8"),
        (problem("128x768x2048x128x8", "moe"), H100, "exact"),
    ],
    ids=str,
)
def test_fp8_serves_only_where_it_is_faster(asked, target, compute):
    assert served_as(asked, target) == (asked if compute == "fp8" else asked.exact)
    assert served_as(asked.exact, target).compute == "exact"


@pytest.mark.parametrize(("shape", "fp8_us", "compute"), [("2048x8192x8192", 11, "exact"), ("64x256x256", 9, "fp8")])
def test_measured_winners_overrule_the_estimate(shape, fp8_us, compute):
    asked = problem(shape)
    with Store(store_path()) as store:
        for each, us in ((asked, fp8_us), (asked.exact, 10)):
            store.put_winner(fakes.winner(each, get_family("linear").default(each, H100), us, H100))
    assert served_as(asked, H100).compute == compute


@pytest.fixture
def asked_for(monkeypatch):
    """The `compute` of each problem that the dispatcher prepares."""
    seen, prepare = [], dispatch._prepare

    def noting(family, arguments, out):
        seen.append(family.bind(arguments, out).problem.compute)
        return prepare(family, arguments, out)

    monkeypatch.setattr(dispatch, "_prepare", noting)
    return seen


@pytest.mark.parametrize("unfit", [None, 0, 1, 2])
def test_one_weight_beyond_the_range_of_e4m3_keeps_a_call_exact(asked_for, unfit):
    x, routing = torch.randn(64, 64).bfloat16(), random_routing(64, 2, 1, torch.Generator())
    small = [2.0**-16 if each == unfit else 1 for each in range(3)]
    gate, up, down = (random_weight(2, 64, 64, small_row=each) for each in small)
    fp4tune.linear(x, gate._expert(0), compute="fp8")
    fp4tune.swiglu(x, gate._expert(0), up._expert(0), compute="fp8")
    result = fp4tune.moe(x, gate, up, down, *routing, compute="fp8")
    assert asked_for == ["exact" if unfit is not None and unfit < used else "fp8" for used in (1, 2, 3)]
    assert torch.equal(result, fp4tune.moe(x, gate, up, down, *routing)), "the CPU is exact"


@pytest.mark.parametrize("small_row", [1, 2.0**-16])
def test_copies_of_a_weight_know_its_range(small_row):
    weight = random_weight(8, 64, small_row=small_row)
    copies = (copy.deepcopy(weight), pickle.loads(pickle.dumps(weight)), weight.to("meta"))
    assert {bool(each._fp8_text) for each in (weight, *copies)} == {small_row == 1}


def test_an_unknown_compute_is_refused():
    with pytest.raises(ValueError, match='compute must be "exact" or "fp8", not \'int8\''):
        fp4tune.linear(torch.zeros(1, 64).bfloat16(), random_weight(8, 64), compute="int8")


@pytest.mark.gpu
@pytest.mark.parametrize("format", ["nvfp4", "mxfp4", "int4"])
def test_many_tokens_are_rounded_and_few_are_not(format):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs FP8 wgmma")
    weight, x = random_weight(8192, 4096, device="cuda", format=format), torch.randn(2000, 4096).bfloat16().cuda()
    compiled = torch.compile(lambda x: fp4tune.linear(x, weight, compute="fp8"), backend="aot_eager", fullgraph=True)
    result = fp4tune.linear(x, weight, compute="fp8")
    expected = get_family("linear").expected(Arguments((x, weight._data, None), (), weight._fp8_text))
    assert expected.mismatch(result) is None and expected.mismatch(fp4tune.linear(x, weight))
    assert torch.equal(compiled(x), result)
    assert torch.equal(fp4tune.linear(x[:16], weight, compute="fp8"), fp4tune.linear(x[:16], weight))


@pytest.mark.parametrize("value", ["fp8", "exact"])
def test_another_familys_option_of_that_name_is_its_own(value, monkeypatch):
    with toy.registered() as family:
        monkeypatch.setattr(family, "options", (*family.options, Option("compute", ("fp8", "exact"), "its own")))
        own = family.problem([1000], compute=value)
        assert served_as(own, fakes.GPU) == own and own.variant_text.endswith(f"compute={value}")
        assert len(family.space(own, fakes.GPU)) > 1
