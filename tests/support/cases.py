"""Small, ragged problems for every kernel, with configs that between them use every value of every knob."""

import itertools
import random
from typing import NamedTuple

import torch
from backends import target_for

from fp4tune.codegen.kernel import TemplateKernel, config_text
from fp4tune.families import get_family
from fp4tune.formats import FORMATS
from fp4tune.integers import round_up

# family: (shape, options, architecture)
PROBLEMS = {
    "nvfp4-gemv": [
        ("1x16", {}, "sm_90a"),
        ("130x576x2", {}, "sm_80"),
        ("29x3696x3", {}, "sm_90a"),
        ("232x2880", {}, "sm_89"),
        ("16x8192x2", {}, "sm_90a"),
        ("11x40992", {}, "sm_90a"),
        ("1856x64", {}, "sm_90a"),
        ("9x1056", {}, "sm_120a"),
    ],
    "int4-gemv": [
        ("1x8", {}, "sm_90a"),
        ("130x576", {"dtype": "float16"}, "sm_80"),
        ("29x3696", {}, "sm_90a"),
        ("232x320", {"dtype": "bfloat16"}, "sm_90a"),
        ("64x4096", {}, "sm_90a"),
        ("3x17000", {}, "sm_89"),
        ("464x72", {}, "sm_90a"),
    ],
    "nvfp4-dual-gemm": [
        ("1x130x48", {}, "sm_90a"),
        ("77x232x2880", {}, "sm_90a"),
        ("40x70x576x2", {}, "sm_80"),
        ("270x200x208x2", {}, "sm_90a"),
        ("9x33x3696", {}, "sm_90a"),
        ("130x464x512", {}, "sm_90a"),
        ("16x64x2048x3", {}, "sm_90a"),
        ("3x7x96", {}, "sm_89"),
    ],
    "linear": [
        ("1x130x48", {}, "sm_90a"),
        ("16x232x2880", {"dtype": "fp16"}, "sm_90a"),
        ("4x29x3696", {"weights": "int4", "dtype": "fp16"}, "sm_90a"),
        ("32x464x576", {"weights": "int4", "group_size": 32, "zero_points": "yes", "scale_dtype": "fp16"}, "sm_90a"),
        ("192x70x1160", {"weights": "int4", "group_size": 64, "zero_points": "yes", "dtype": "fp16"}, "sm_90a"),
        ("384x200x200", {"weights": "int4", "group_size": "row", "scale_dtype": "fp32"}, "sm_90a"),
        ("64x9x1024", {}, "sm_80"),
        ("192x70x400", {"compute": "fp8"}, "sm_90a"),
        ("64x9x2056", {"compute": "fp8", "weights": "int4", "zero_points": "yes", "dtype": "fp16"}, "sm_90a"),
        ("384x130x200", {"compute": "fp8", "weights": "int4", "group_size": 32, "zero_points": "yes"}, "sm_90a"),
        ("128x29x264", {"compute": "fp8", "weights": "int4", "group_size": "row", "scale_dtype": "fp32"}, "sm_90a"),
    ],
    "swiglu": [
        ("2x130x576", {"dtype": "fp16"}, "sm_80"),
        ("8x33x3696", {}, "sm_90a"),
        ("64x70x1096", {"weights": "int4", "zero_points": "yes"}, "sm_90a"),
        ("256x100x520", {"weights": "int4", "group_size": 32, "scale_dtype": "bf16", "dtype": "fp16"}, "sm_90a"),
        ("128x232x272", {"dtype": "fp16"}, "sm_90a"),
        ("64x20x2080", {"compute": "fp8", "weights": "mxfp4", "dtype": "fp16"}, "sm_90a"),
        ("256x100x136", {"compute": "fp8", "weights": "int4", "group_size": 64}, "sm_90a"),
        ("128x33x272", {"compute": "fp8", "dtype": "fp16"}, "sm_90a"),
    ],
    "moe": [
        ("32x96x96x7x9", {"weights": "mxfp4", "activation": "gpt_oss"}, "sm_90a"),
        ("1x48x304x6x3", {"activation": "clamped_silu", "dtype": "fp16"}, "sm_90a"),
        (
            "16x72x200x5x2",
            {"weights": "int4", "group_size": 32, "zero_points": "yes", "activation": "gelu_tanh"},
            "sm_80",
        ),
        ("128x24x136x3x3", {"weights": "int4", "activation": "relu2", "gated": "no", "dtype": "fp16"}, "sm_90a"),
        ("128x128x128x1x1", {"activation": "situ"}, "sm_90a"),
        ("1x1064x40x4x2", {"weights": "int4", "group_size": 64, "activation": "swiglustep"}, "sm_89"),
        ("1x32x64x600x17", {"weights": "mxfp4", "dtype": "fp16", "scale_range": "wide"}, "sm_90a"),
        ("128x96x160x2x2", {"compute": "fp8", "weights": "mxfp4", "activation": "gpt_oss"}, "sm_90a"),
        ("64x136x40x5x3", {"compute": "fp8", "weights": "int4", "activation": "relu2", "gated": "no"}, "sm_90a"),
        ("192x48x272x1x1", {"compute": "fp8", "dtype": "fp16"}, "sm_90a"),
    ],
    "moe-shared": [
        ("1x128x256x5x2", {}, "sm_90a"),
        ("1x384x128x3x1", {"weights": "int4", "zero_points": "yes", "dtype": "fp16"}, "sm_80"),
        ("1x128x640x9x8", {"weights": "mxfp4"}, "sm_90a"),
    ],
    "rms-norm": [
        ("2x2880", {}, "sm_90a"),
        ("1x8", {"norm": "gemma", "residual": "no"}, "sm_80"),
        ("2x1096", {"norm": "float32", "dtype": "fp16"}, "sm_90a"),
    ],
    "shared-expert": [("2x2056", {}, "sm_90a"), ("1x72", {"dtype": "fp16"}, "sm_80")],
    "rope": [("4x128x5x2", {}, "sm_90a"), ("1x80x2x1", {"dtype": "fp16", "angles": "float32"}, "sm_80")],
    "linear16": [
        ("1x29x2056", {}, "sm_90a"),
        ("16x9x72", {"dtype": "fp16"}, "sm_80"),
        ("32x35x520", {}, "sm_90a"),
        ("4x37x2120", {"constant": "yes"}, "sm_90a"),
    ],
    "linear8": [("1x29x2064", {}, "sm_90a"), ("16x9x80", {"dtype": "fp16"}, "sm_80"), ("32x35x528", {}, "sm_90a")],
    "route": [
        ("2x520x128x8", {}, "sm_90a"),
        ("8x72x160x6x8x3", {"scoring": "sigmoid", "float32_logits": "yes", "norm": "plain"}, "sm_90a"),
        ("4x40x512x10", {"renormalize": "no", "dtype": "fp16", "norm": "gemma"}, "sm_90a"),
    ],
}
# Every format in the registry has problems: these, unless it is listed above.
for _format in FORMATS.values():
    _name = {"weights": _format.name}
    if not any(options.get("weights", "nvfp4") == _format.name for _, options, _ in PROBLEMS["linear"]):
        PROBLEMS["linear"].append(("16x130x1056", _name | {"dtype": "fp16"}, "sm_90a"))
        PROBLEMS["swiglu"].append(("128x33x352", _name, "sm_90a"))
    if _format.has_wide_scales:
        PROBLEMS["linear"].append(("32x29x608", _name | {"dtype": "fp16", "scale_range": "wide"}, "sm_90a"))
# Matrices with few rows or very short ones for the SMs of `target_for`, whose defaults are unlike the others.
EXTREMES = {
    "linear": [
        ("1x70x2320", {}, "sm_90a"),
        ("256x9x8640", {"weights": "int4"}, "sm_90a"),
        ("64x701x144", {}, "sm_90a"),
    ],
    "swiglu": [("4x601x208", {"weights": "int4"}, "sm_90a"), ("16x15x4112", {}, "sm_90a")],
    "moe": [("8x128x2048x4x2", {}, "sm_90a")],  # whole k-tiles, and enough of them to reuse each stage
}


class Case(NamedTuple):
    problem: object
    arch: str
    config: dict

    def __str__(self):
        return f"{self.problem} {self.arch} {config_text(self.config)}".replace(" ", "-")


def problem_of(family, variant=(), **sizes):
    """The sizes that the family has a dimension for. An expert layer's n is a k too, so it takes whole blocks."""
    family = get_family(family)
    if "experts" in family.dimensions:
        sizes = {"experts": 5, "top": 2, "groups": 1, "top_groups": 1} | sizes | {"n": round_up(sizes["n"], 32)}
    if family.name == "moe-shared":
        sizes |= {"m": 1, "n": round_up(sizes["n"], 128), "k": round_up(sizes["k"], 128)}
    if "heads" in family.dimensions:
        sizes |= {"k": 64, "heads": 3, "kv_heads": 2}
    return family.problem({name: sizes[name] for name in family.dimensions}, **dict(variant))


def example(problem, seed=0, device="cpu"):
    return get_family(problem.family).example(problem, torch.Generator(device).manual_seed(seed))


def _idle_blocks(family, case):
    """Roughly how much of the emulation's time a config would spend on threads with nothing to do."""
    launch = family.kernel(case.config).schedule(case.problem, target_for(case.arch), case.config).launches[0]
    return launch.grid[0] * launch.grid[1] * launch.threads > 40_000


def kernel_cases(family, kernel):
    """Each problem in turn gets the legal config with the most knob values not yet used, until none is left."""
    rng, cases = random.Random(0), []
    unused = {(knob.name, value) for knob in kernel.knobs for value in knob.values}
    problems = [(family.problem(shape, **options), arch) for shape, options, arch in PROBLEMS[family.name]]
    for turn, (problem, arch) in enumerate(itertools.islice(itertools.cycle(problems), 8 * len(problems))):
        if turn >= len(problems) and not unused:
            break
        drawn = ({"kernel": kernel.name} | {k.name: rng.choice(k.values) for k in kernel.knobs} for _ in range(200))
        legal = [Case(problem, arch, c) for c in drawn if not family.illegal(problem, target_for(arch), c)]
        legal = [case for case in legal if not _idle_blocks(family, case)]
        best = max(legal, key=lambda case: len(unused & case.config.items()), default=None)
        if best and (turn < len(problems) or unused & best.config.items()):
            cases.append(best)
            unused -= best.config.items()
    assert not unused, f"no test problem of {family.name} can use {unused}"
    return cases


def template_kernels():
    families = [get_family(name) for name in PROBLEMS]
    return [(family, kernel) for family in families for kernel in family.kernels if isinstance(kernel, TemplateKernel)]


def default_cases():
    for name, problems in PROBLEMS.items():
        for shape, options, arch in (*problems[1:4], *EXTREMES.get(name, ())):
            problem = get_family(name).problem(shape, **options)
            yield Case(problem, arch, get_family(name).default(problem, target_for(arch)))


CASES = [*(case for pair in template_kernels() for case in kernel_cases(*pair)), *default_cases()]
