"""The families' cost models, and the scripts that measure and fit them."""

import importlib
import json
import math
import random
import statistics
from collections import defaultdict
from dataclasses import replace

import pytest
from pages import ROOT

from fp4tune.codegen.cost import ModelledKernel, microseconds, resident_blocks
from fp4tune.codegen.target import ARCHITECTURES, Target
from fp4tune.families import BUILT_IN, get_family
from fp4tune.tuner.measure.recording import Recording

H100, H200 = Target("NVIDIA H100 80GB HBM3", "sm_90a", 132), Target("NVIDIA H200", "sm_90a", 132)
MEASUREMENTS = sorted((ROOT / "scripts" / "measurements").glob("*.json"))
LEAST, MOST = 1 / 3, 2.5  # the bounds on any estimate, as a multiple of its measured time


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
        memory_us = target.read_us(min(cold_bytes, family.read_bytes(problem)))
        assert 0.75 * memory_us < ranked[0][0] <= ranked[-1][0] < math.inf, problem


@pytest.fixture(scope="module")
def measured(scripts):
    """For each kernel with a model: its amounts in all its timings, its constants, and the measured times."""
    kernels = {}
    for path, cases in scripts[1].load(MEASUREMENTS).items():
        table, constants = scripts[1].Table(cases), json.loads(path.read_text())
        assert set(constants) == set(table.kernels), path
        for name, (rows, work) in table.kernels.items():
            kernels[path, name] = work, constants[name], table.us[rows]
    modelled = (kernel for family in BUILT_IN for kernel in family.kernels if isinstance(kernel, ModelledKernel))
    assert set(kernels) == {(kernel.constants_path, kernel.name) for kernel in modelled}
    return kernels


def terms(work):
    return {(resource, name) for resource, amounts in work.items() for name in amounts}


def test_the_constants_describe_the_measurements(measured):
    """This fails when a kernel's `work` has changed and `scripts/fit_costs.py --write` has not run since."""
    errors = defaultdict(list)
    for (path, kernel), (work, constants, us) in measured.items():
        assert terms(constants) == {(resource, name) for resource, name in terms(work) if work[resource][name].any()}
        ratios = microseconds(work, constants) / us
        assert ratios.min() > LEAST and ratios.max() < MOST, (path, kernel)
        errors[path].extend(abs(ratios - 1))
    for path, each in errors.items():
        assert statistics.median(each) < 0.06, path


def test_the_measurements_show_any_one_term_that_is_a_thousand_times_too_large(measured):
    """A term that no measurement depends on needs measurements of its own, or should go."""
    shown = set()
    for kernel, (work, constants, us) in measured.items():
        for resource, name in terms(constants):
            wrong = constants | {resource: constants[resource] | {name: 1000 * constants[resource][name]}}
            assert (microseconds(work, wrong) / us).max() > MOST, (kernel, resource, name)
        shown |= terms(constants)
    # A term of a shared main loop is always 0 in a kernel that lacks its knob, so another kernel must show it.
    assert shown == set().union(*(terms(work) for work, _, _ in measured.values()))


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
        return fit.Timing("only", work, microseconds(work, truth))

    cases = [fit.Case("toy", (size, 1), [timing(size, decode) for decode in (0.5, 1.5, 2, 3)]) for size in range(1, 11)]
    assert fit.fit(cases)["only"] == {name: pytest.approx(each, rel=in_constants) for name, each in truth.items()}
    assert all(verdict.chosen == 1 and verdict.errors.max() < in_times for verdict in fit.left_out(cases))


def test_the_fit_avoids_a_kernel_that_is_mostly_a_little_faster_and_now_and_then_far_slower(scripts):
    fit, work = scripts[1], {"serial": {"launch": 10.0}}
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
    monkeypatch.setattr(family := get_family("nvfp4-gemv"), "kernels", ())
    with pytest.raises(ValueError, match="nvfp4-gemv m=64 k=256 l=1 has no default on sm_80"):
        family.default(family.problem("64x256"), Target.for_arch("sm_80"))
