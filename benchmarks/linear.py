"""`linear` and `swiglu` beside the read floor, Humming (if it is installed) and cuBLAS.

Launches are plain, as those of the floor and the peers are. There are too many problems to search each in full, so
each starts from its default and takes a few steps. The five layers keep the default at many tokens.
"""

import importlib.util
import os
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

from harness import bench_without_bias, cublas, heading, humming, mean, row, shape_of

from fp4tune.bench.comparison import checked_replay
from fp4tune.codegen.kernel import Config, config_text
from fp4tune.codegen.problem import Problem
from fp4tune.codegen.render import render
from fp4tune.families import get_family
from fp4tune.families.packed import layout_of
from fp4tune.formats import get_format
from fp4tune.formats.layout import FEW_TOKENS
from fp4tune.formats.weight import QuantizedWeight
from fp4tune.runtime.cubin_cache import cubin_for
from fp4tune.runtime.devices import local_target
from fp4tune.tuner.measure.timing import time_together

LAYERS = ((4096, 4096), (6144, 4096), (28672, 4096), (4096, 14336), (8192, 28672))
AWKWARD = ((2880, 2880), (2112, 7168), (8192, 3696))
FORMATS = ("int4", "nvfp4")
STEPS = {1: 3, 4: 1, 16: 2, 64: 1, 256: 0, 2048: 0}  # for each token count
VARIANT_TOKENS = (1, 16, 256)


def default(problem: Problem) -> Config:
    return {**get_family(problem.family).default(problem, local_target()), "overlap": 0}


def near(problem: Problem, config: Config) -> list[Config]:
    """The config, then those worth a trial that are a step away in one knob, or trade unroll for prefetch."""
    family, target = get_family(problem.family), local_target()
    others = [
        {**config, "unroll": u, "prefetch": int(not config["prefetch"])} for u in (1, 2, 4) if "prefetch" in config
    ]
    for knob in family.kernel(config).knobs:
        place = knob.values.index(config[knob.name])
        others += ({**config, knob.name: value} for value in knob.values[max(0, place - 1) : place + 2])
    if 8 <= problem["m"] <= 16:  # where two kernels compete
        others += ({**kernel.default(problem, target), "overlap": 0} for kernel in family.kernels[:2])
    legal = (other for other in others if not other["overlap"] and not family.illegal(problem, target, other))
    worthwhile = (other for other in legal if not family.kernel(other).wasteful(problem, target, other))
    return list({config_text(each): each for each in (config, *worthwhile)}.values())


def climb(starts: Mapping[Problem, Config], steps: int) -> dict[Problem, Config]:
    target, best, moving = local_target(), dict(starts), list(starts)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        for _ in range(max(1, steps)):
            rivals = {p: near(p, best[p]) if steps else [best[p]] for p in moving}
            builds = {
                p: [pool.submit(cubin_for, render(p, target, c).text, target.arch) for c in rivals[p]] for p in moving
            }
            for problem in list(moving) if steps else ():
                for build in builds[problem]:
                    build.result()
                bench = bench_without_bias(problem)
                times = [checked_replay(bench, config).time(3).us for config in rivals[problem]]
                best[problem] = rivals[problem][times.index(min(times))]
                if min(times) == times[0]:
                    moving.remove(problem)
    return best


def tuned(tokens: int, weights: str, layers: Sequence[tuple[int, int]], steps: int) -> dict[Problem, Config]:
    problems = [get_family("linear").problem((tokens, *layer), weights=weights, dtype="float16") for layer in layers]
    return climb({problem: default(problem) for problem in problems}, steps)


def compare(configs: Mapping[Problem, Config], with_humming: bool) -> None:
    """Few tokens beside the floor and Humming, or many beside cuBLAS."""
    first, ratios = next(iter(configs)), []
    few = first["m"] <= FEW_TOKENS
    base, with_humming = "floor" if few else "cuBLAS", with_humming and few
    columns = "Shape", f"{base}, us", "Ours, us", f"x {base}", "Default, us", *["Humming, us"] * with_humming, "Config"
    heading(f"linear, {first.option('weights')}, fp16, on {local_target().name}", *columns)
    for problem, config in configs.items():
        bench = bench_without_bias(problem)
        x, weight = bench.arguments.inputs[0], QuantizedWeight(bench.arguments.inputs[1], layout_of(problem))
        replays = [bench.floor() if few else cublas(x, weight.dequantize().to(x.dtype))]
        replays += (checked_replay(bench, each) for each in (config, default(problem)))
        if with_humming:
            replays.append(humming(bench))
        baseline, ours, *others = (timing.us for timing in time_together(replays, 3 if few else 6))
        ratios.append(ours / baseline)
        row(shape_of(problem), baseline, ours, ours / baseline, *others, " ".join(map(str, config.values())))
    row("Geometric mean", "", "", mean(ratios), "", *[""] * with_humming, "")


def variants_of(problem: Problem) -> dict[str, Problem]:
    m, n, k, weights = problem["m"], problem["n"], problem["k"], problem.option("weights")
    linear, swiglu = get_family("linear"), get_family("swiglu")
    variants = {
        "bf16": linear.problem((m, n, k), weights=weights, dtype="bfloat16"),
        "swiglu": swiglu.problem((m, n // 2, k), weights=weights, dtype="float16"),
    }
    if get_format(weights).has_zero_points:
        variants["zero points"] = linear.problem((m, n, k), weights=weights, dtype="float16", zero_points="yes")
    return variants


def compare_variants(configs: Mapping[Problem, Config]) -> None:
    """Each variant starts from the plain problem's config."""
    first, ratios = next(iter(configs)), dict[str, list[float]]()
    starts = {
        variant: default(variant) if get_family(variant.family).illegal(variant, local_target(), config) else config
        for problem, config in configs.items()
        for variant in variants_of(problem).values()
    }
    best = {**configs, **climb(starts, min(1, STEPS[first["m"]]))}
    for problem in configs:
        variants = variants_of(problem)
        plain, *others = time_together(
            [checked_replay(bench_without_bias(p), best[p]) for p in (problem, *variants.values())], 4
        )
        for name, timing in zip(variants, others, strict=True):
            ratios.setdefault(name, []).append(timing.us / plain.us)
    row(first.option("weights"), first["m"], *(f"{mean(each)} (worst {max(each):.2f})" for each in ratios.values()))


def main() -> None:
    with_humming, results = bool(importlib.util.find_spec("humming")), {}
    for tokens, steps in STEPS.items():
        for weights in FORMATS:
            results[tokens, weights] = tuned(tokens, weights, LAYERS, steps)
            compare(results[tokens, weights], with_humming)
    chosen = [(tokens, weights) for tokens in VARIANT_TOKENS for weights in FORMATS]
    heading("Variants, x the fp16 linear", "Weights", "Tokens", "bf16", "swiglu", "zero points")
    for each in chosen:
        compare_variants(results[each])
    for tokens, weights in chosen:
        compare(tuned(tokens, weights, AWKWARD, 1), with_humming=False)


if __name__ == "__main__":
    main()
