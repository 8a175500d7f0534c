"""The families' cost models, and the scripts that measure and fit them."""

import importlib
import math
import random
import statistics
from dataclasses import replace

import pytest
from pages import ROOT

from fp4tune.codegen.cost import microseconds, resident_blocks
from fp4tune.codegen.target import ARCHITECTURES, Target
from fp4tune.families import all_families, get_family
from fp4tune.tuner.measure.recording import Recording

H100, H200 = Target("NVIDIA H100 80GB HBM3", "sm_90a", 132), Target("NVIDIA H200", "sm_90a", 132)
MEASUREMENTS = sorted((ROOT / "scripts" / "measurements").glob("*.json"))


@pytest.fixture(scope="module")
def scripts():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(ROOT / "scripts")
        yield importlib.import_module("measure_costs"), importlib.import_module("fit_costs")


def test_serial_amounts_add_and_the_busiest_resource_counts_most():
    work = {"serial": {"launch": 1.0, "split": 2.0}, "memory": {"bytes": 10.0}, "issue": {"decode": 1.0}}
    assert microseconds(work, {}) == pytest.approx(13, abs=0.01)
    assert microseconds(work, {"serial": {"split": 0.5}, "issue": {"decode": 100}}) == pytest.approx(102, abs=0.01)


@pytest.mark.parametrize(
    ("arch", "warps", "registers", "shared_kib", "blocks"),
    [("90", 8, 64, 0, 4), ("90", 8, 65, 0, 3), ("90", 4, 32, 100, 2), ("90", 1, 24, 0, 32), ("89", 16, 32, 0, 3)],
)
def test_the_blocks_that_fit_on_an_sm(arch, warps, registers, shared_kib, blocks):
    assert resident_blocks(Target.for_arch(arch), warps, registers, shared_kib << 10) == blocks


def test_a_card_is_known_by_whole_words_of_its_name():
    speeds = [replace(H100, name=f"NVIDIA {name}").speeds for name in ("H20", "H200 NVL", "H800", "H100 PCIe")]
    assert speeds[0].tensor_rate < H100.speeds.tensor_rate and speeds[1:3] == [H200.speeds, H100.speeds]
    assert speeds[3].sm_bandwidth < H100.speeds.sm_bandwidth


@pytest.mark.parametrize(("tokens", "least", "most"), [(1, 1.2, 1.44), (2048, 1.0, 1.02)])
def test_more_bandwidth_helps_few_tokens_and_not_many(tokens, least, most):
    family = get_family("linear")
    problem = family.problem((tokens, 8192, 28672), weights="int4")
    assert least <= next(family.ranked(problem, H100))[0] / next(family.ranked(problem, H200))[0] <= most


def test_every_problem_has_a_short_list_with_sound_estimates_on_every_architecture(scripts):
    for index in range(120):
        problem = scripts[0].draw_problem(index)
        family, target = get_family(problem.family), Target.for_arch(ARCHITECTURES[index // 12])
        ranked = list(family.ranked(problem, target))
        # An estimate takes about 50 us, and a default must be chosen in 20 ms.
        assert 0 < len(ranked) <= 300, problem
        cold_bytes = sum(operand.nbytes for operand in family.signature(problem).inputs if operand.cold)
        memory_us = min(cold_bytes, family.read_bytes(problem)) / (1e3 * target.speeds.sm_bandwidth * target.sms)
        assert 0.75 * memory_us < ranked[0][0] <= ranked[-1][0] < math.inf, problem


def test_the_constants_describe_the_measurements(scripts):
    """This fails when a cost.py has changed and `scripts/fit_costs.py --write` has not run since."""
    fit = scripts[1]
    costs = [cost for family in all_families() for cost in family.costs]
    for path, cases in fit.load(MEASUREMENTS).items():
        constants = {cost.kernel.name: cost.constants for cost in costs if cost.constants_path == path}
        table = fit.Table(cases)
        named = {(k, r, name) for k, resources in constants.items() for r in resources for name in resources[r]}
        assert named == set(table.names()), path
        assert statistics.median(abs(table.estimates(constants) / table.us - 1)) < 0.06, path


@pytest.mark.parametrize(("weighs_choices", "in_constants", "in_times"), [(False, 0.02, 0.01), (True, 0.03, 0.02)])
def test_the_fit_recovers_the_constants_that_made_the_times(
    scripts, monkeypatch, weighs_choices, in_constants, in_times
):
    """Weighing its choices pulls the estimates of close configs apart, so the fit is then a little less exact."""
    if not weighs_choices:
        monkeypatch.setattr(scripts[1], "REGRET", 0)
    fit, truth = scripts[1], {"serial": {"launch": 2.0}, "memory": {"bytes": 1.2}, "issue": {"decode": 0.6}}

    def timing(size, decode):
        work = {"serial": {"launch": 1.0}, "memory": {"bytes": size}, "issue": {"decode": size * decode}}
        return fit.Timing("only", [work], microseconds(work, truth))

    cases = [fit.Case("toy", (size, 1), [timing(size, decode) for decode in (0.5, 1.5, 2, 3)]) for size in range(1, 11)]
    assert fit.fit(cases)["only"] == {name: pytest.approx(each, rel=in_constants) for name, each in truth.items()}
    assert all(verdict.chosen == 1 and verdict.errors.max() < in_times for verdict in fit.left_out(cases))


def test_the_fit_avoids_a_kernel_that_is_mostly_a_little_faster_and_now_and_then_far_slower(scripts):
    fit, work = scripts[1], [{"serial": {"launch": 10.0}}]
    times = [9.9] * 8 + [14.0] * 2
    cases = [fit.Case("toy", (1, 1), [fit.Timing("steady", work, 10), fit.Timing("risky", work, us)]) for us in times]
    constants = fit.fit(cases)
    assert constants["steady"]["serial"]["launch"] < constants["risky"]["serial"]["launch"]


@pytest.mark.parametrize("path", MEASUREMENTS, ids=lambda path: path.stem)
def test_nothing_that_the_search_or_the_benchmark_is_judged_on_is_in_the_fit(scripts, path):
    measured = set(map(scripts[0].matrix_of, Recording.load(path).sweeps))
    assert measured and not measured & scripts[0].held_out()


@pytest.mark.parametrize("target", [H100, H200], ids=str)
def test_rows_that_divide_badly_among_the_sms_are_divided_evenly(target):
    """5120 rows make 320 tiles of 16 for 132 SMs: on an H100, `even` takes 0.8 of their time."""
    family = get_family("linear")
    assert family.default(family.problem("1x5120x17408", weights="int4"), target)["kernel"] == "even"


@pytest.mark.parametrize("name", ["linear", "swiglu", "nvfp4-dual-gemm"])
def test_matrices_of_any_proportions_have_a_legal_default(name):
    family, generator = get_family(name), random.Random(name)
    for arch in ("sm_90a", "sm_80", "sm_90a", "sm_120a") * 25:
        target = replace(Target.for_arch(arch), sms=generator.choice((1, 7, 132, 132)))
        m, n, k = (round(most ** generator.random()) for most in (4096, 100_000, 2048))
        problem = family.problem((m, n, 16 * k))
        assert family.illegal(problem, target, family.default(problem, target)) is None, (problem, target)


def test_a_family_with_no_shortlist_and_no_default_of_its_own_names_the_problem(monkeypatch):
    monkeypatch.setattr(family := get_family("nvfp4-gemv"), "costs", ())
    with pytest.raises(ValueError, match="nvfp4-gemv m=64 k=256 l=1 has no default on sm_80"):
        family.default(family.problem("64x256"), Target.for_arch("sm_80"))
