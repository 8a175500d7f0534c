"""Every template compiles wherever it is legal, every knob reaches the machine code, and every shape has a default."""

import random
import subprocess
from functools import cache
from itertools import islice

import cases
import pytest
from cases import PROBLEMS
from exports import needs_nvcc

from fp4tune.codegen.compile import compile_source
from fp4tune.codegen.kernel import TemplateKernel, config_text
from fp4tune.codegen.problem import LARGEST_DIMENSION
from fp4tune.codegen.render import render
from fp4tune.codegen.target import ARCHITECTURES, Target
from fp4tune.families import all_families, get_family
from fp4tune.families.moe import few_tokens
from fp4tune.families.moe.shapes import MOST_EXPERTS, MOST_TOP
from fp4tune.runtime.resources import resources
from fp4tune.tuner.measure.machine_code import fingerprint

TARGETS = [Target.for_arch(arch) for arch in ARCHITECTURES]
FAMILIES = [family.name for family in all_families()]
KERNELS = {
    f"{family.name}-{kernel.name}": (family, kernel)
    for family in all_families()
    for kernel in family.kernels
    if isinstance(kernel, TemplateKernel)
}
# `linear` and `swiglu` share their templates, and so what each knob does.
BY_TEMPLATE = list({kernel.template: name for name, (_, kernel) in reversed(KERNELS.items())}.values())
SIZES = {"m": 40, "n": 264, "k": 16384, "l": 2}  # large enough for every knob to matter
OWN_SIZES = {"direct": {"m": 1}, "even": {"m": 8, "n": 3400}, "fp8": {"m": 128}}  # for kernels that take other tokens


def problem_of(family, kernel, turn=0):
    """The variants of the emulated cases take turns."""
    variants = [each for _, each, _ in PROBLEMS[family.name] if each.get("compute", "exact") == kernel.compute]
    variant = variants[turn % len(variants)]
    own = OWN_SIZES.get(kernel.name, {}) if "n" in family.dimensions else {}  # a GEMV's m counts rows, not tokens
    own = {"m": 1, "k": 2048} if kernel.template == "moe/even.cu.j2" else own
    return cases.problem_of(family.name, variant, **SIZES | own)


def smallest(kernel):
    """Each knob at its first value, which is the quickest to compile."""
    return {"kernel": kernel.name} | {knob.name: knob.values[0] for knob in kernel.knobs}


def legal_configs(family, kernel, problem, target):
    """The smallest config and those that differ from it in one knob or, should none be legal, random ones."""
    base, rng = smallest(kernel), random.Random(0)
    near = [base | {knob.name: value} for knob in kernel.knobs for value in knob.values[1:]]
    drawn = [base | {knob.name: rng.choice(knob.values) for knob in kernel.knobs} for _ in range(100)]
    return [config for config in (base, *near, *drawn) if not family.illegal(problem, target, config)]


@cache
def _machine_code(source, arch):
    cubin = compile_source(source, arch)
    assert cubin.startswith(b"\x7fELF")
    return cubin


def machine_code(problem, target, config):
    return _machine_code(render(problem, target, config).text, target.arch)


def legal_pairs():
    for name, (family, kernel) in KERNELS.items():
        for target in TARGETS:
            if legal_configs(family, kernel, problem_of(family, kernel), target):
                yield pytest.param(name, target, id=f"{name}-{target.arch}")


def compiled_pairs():
    """These four architectures get the same source as another one, so they take the kernels in turn."""
    siblings = ("sm_87", "sm_103a", "sm_110a", "sm_121a")
    for pair in legal_pairs():
        name, target = pair.values
        if target.arch not in siblings or siblings[list(KERNELS).index(name) % len(siblings)] == target.arch:
            yield pair


@pytest.mark.parametrize(("name", "target"), list(compiled_pairs()))
def test_a_template_compiles_wherever_it_is_legal(name, target):
    """With as many knobs as possible off their first value, since those add code, and any that only this GPU has."""
    family, kernel = KERNELS[name]
    problem = problem_of(family, kernel, TARGETS.index(target))
    config = legal_configs(family, kernel, problem, target)[0]
    for knob in reversed(kernel.knobs):
        switches = len(knob.values) == 2 or not knob.ordered or knob.name == "split"
        if switches and not family.illegal(problem, target, changed := config | {knob.name: knob.values[1]}):
            config = changed
    if "decode" in config:
        assert (config["decode"] == "hardware") == target.has("cvt_e2m1")
    cubin = machine_code(problem, target, config)
    for launch in kernel.schedule(problem, target, config).launches:
        assert f".text.{launch.function}\0".encode() in cubin
    # Where a card lacks an instruction, ptxas may call the driver instead, which then reserves gigabytes of stack.
    assert b"__cuda_syscall" not in cubin


@pytest.mark.parametrize("arch", ["sm_120a", "sm_121a"])
def test_a_bulk_copy_calls_the_driver_only_in_the_form_that_we_avoid(arch):
    family, kernel = KERNELS["moe-bulk"]
    problem, target = problem_of(family, kernel), Target.for_arch(arch)
    source = render(problem, target, legal_configs(family, kernel, problem, target)[0]).text
    assert b"__cuda_syscall" not in _machine_code(source, arch)
    assert b"__cuda_syscall" in _machine_code(source.replace("bulk.shared::cta", "bulk.shared::cluster"), arch)


def test_no_template_and_no_architecture_is_left_out():
    pairs = {(name, target.arch) for name, target in (each.values for each in legal_pairs())}
    assert {name for name, _ in pairs} == set(KERNELS)
    assert {(KERNELS[name][0].name, arch) for name, arch in pairs} == {(f, a) for f in FAMILIES for a in ARCHITECTURES}


@pytest.mark.parametrize(
    ("name", "knob"),
    [pytest.param(name, knob, id=f"{name}-{knob.name}") for name in BY_TEMPLATE for knob in KERNELS[name][1].knobs],
)
def test_each_knob_changes_the_machine_code(name, knob):
    """The launches are left out of the fingerprint: a knob that changed only those would be dead in the source."""
    family, kernel = KERNELS[name]
    problem = problem_of(family, kernel)
    pairs = (
        (target, config, other)
        for target in sorted(TARGETS, key=lambda target: target.arch != "sm_90a")
        for config in legal_configs(family, kernel, problem, target)
        for other in (config | {knob.name: value} for value in knob.values)
        if other != config and not family.illegal(problem, target, other)
    )
    # A knob that limits the registers shows only at a value that binds, so each other value gets a turn.
    assert any(
        len({fingerprint(machine_code(problem, target, config), "") for config in configs}) == 2
        for target, *configs in islice(pairs, len(knob.values) - 1)
    )


@needs_nvcc
@pytest.mark.parametrize(("tokens", "group"), [(16, 16), (32, 128), (64, 32), (256, 128)])
def test_ptxas_does_not_serialise_wgmma(tokens, group, tmp_path):
    family, target = get_family("linear"), Target.for_arch("sm_90a")
    problem = family.problem((tokens, 4096, 4096), weights="nvfp4" if group == 16 else "int4", group_size=group)
    source = render(problem, target, next(c for _, c in family.ranked(problem, target) if c["kernel"] == "wgmma"))
    (tmp_path / "kernel.cu").write_text(source.text)
    command = ["nvcc", "-std=c++17", "-gencode=arch=compute_90a,code=sm_90a", "-cubin", "-Xptxas=-v", "kernel.cu"]
    report = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stderr
    assert "0 bytes spill stores" in report and "serialized" not in report


def random_size(rng, largest):
    """Tiny, a power of two, next to one, or anything up to the largest."""
    power = 1 << rng.randrange(largest.bit_length())
    size = rng.choice([rng.randint(1, 9), power, power + rng.choice((-1, 1)), rng.randint(power, 2 * power)])
    return min(max(size, 1), largest)


def random_problems(family, count):
    """All whose operands would fit in the memory of a large card."""
    rng, largest = random.Random(0), {"experts": MOST_EXPERTS, "top": MOST_TOP, "groups": 4, "top_groups": 2}
    while count:
        sizes = {name: random_size(rng, largest.get(name, LARGEST_DIMENSION)) for name in family.dimensions}
        sizes["k"] = 8 * random_size(rng, LARGEST_DIMENSION // 8)
        if family.name == "moe":
            sizes["n"] = 8 * random_size(rng, 1 << 14)
        variant = {option.name: rng.choice(option.values) for option in family.options}
        if family.name == "moe-shared":
            sizes |= {"m": 1, "n": 128 * random_size(rng, 1 << 10), "k": 128 * random_size(rng, 1 << 14)}
            variant |= {"activation": "silu", "gated": "yes"}
        try:
            problem = family.problem(sizes, **variant)
        except ValueError:  # the options do not go together, or the format cannot hold this k
            continue
        signature = family.signature(problem)
        if sum(operand.nbytes for operand in (*signature.inputs, signature.output)) <= 256 << 30:
            count -= 1
            yield problem


@pytest.mark.parametrize("shape", ["64x2501x8480", "256x1186x1264", "256x1253x1408"])
def test_a_default_leaves_no_cluster_for_a_second_wave(shape):
    """These have 40 tiles, and on an H100, 40 clusters of three take the time of two waves."""
    family, target = get_family("linear"), Target.for_arch("sm_90a")
    config = family.default(problem := family.problem(shape, weights="int4"), target)
    (launch,) = family.kernel(config).schedule(problem, target, config).launches
    assert launch.grid[0] <= {3: 117, 4: 120, 8: 120}.get(launch.cluster, target.sms)


@pytest.mark.parametrize("name", FAMILIES)
def test_every_shape_has_a_legal_default(name):
    family = get_family(name)
    for turn, drawn in enumerate(random_problems(family, 400)):
        for target in TARGETS[turn % 5 :: 5]:
            problem = drawn if target.has("wgmma") else drawn.exact
            config = family.default(problem, target)
            where = f"{problem} on {target.arch}: {config_text(config)}"
            assert family.illegal(problem, target, config) is None, where
            assert isinstance(kernel := family.kernel(config), TemplateKernel), where
            assert config.get("decode") != "hardware", where
            if name == "nvfp4-dual-gemm":
                fp16_copy_of_a = 2 * problem["m"] * problem["k"] * problem["l"]
                assert kernel.schedule(problem, target, config).workspace_bytes <= fp16_copy_of_a, where


@pytest.mark.parametrize(("tokens", "top"), [(4, 8), (16, 10), (21, 8), (32, 8), (33, 8)])
def test_the_persistent_experts_plan_with_the_shared_memory_that_they_take(tokens, top):
    """With an estimate that is too high, Qwen3's layer in NVFP4 gets half the blocks that fit at 4 tokens."""
    family, target = get_family("moe"), Target.for_arch("sm_90a")
    problem = family.problem((tokens, 768, 2048, 128, top), weights="nvfp4")
    config = family.default(problem, target)
    schedule = family.kernel(config).schedule(problem, target, config)
    used = resources(machine_code(problem, target, config), schedule, target)
    for launch, each in list(zip(schedule.launches, used, strict=True))[-3:-1]:
        assert each.shared_bytes - launch.shared_bytes == few_tokens._list_bytes(problem)
        assert launch.grid[0] == each.blocks_per_sm * target.sms
