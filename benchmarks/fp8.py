"""How much faster a call is with compute="fp8" than without, on the layers of current models.

Each config is the dispatcher's, and FP8's time includes its pass over the activations. Where the dispatcher keeps the
exact kernel, the gain is 1.
"""

import argparse
import itertools
import time
from collections import defaultdict

import torch
from harness import Served, bench_without_bias, checked_replay, heading, loaded, mean, row, shape_of
from layers import LARGE

from fp4tune.codegen.problem import Problem
from fp4tune.families import get_family
from fp4tune.runtime.choice import choose, served_as
from fp4tune.runtime.devices import local_target
from fp4tune.tuner.measure.timing import Replay, copies_needed, launches_needed, time_together

FORMATS = {
    "INT4": {"weights": "int4"},
    "NVFP4": {"weights": "nvfp4"},
    "MXFP4": {"weights": "mxfp4"},
    "INT4 in groups of 32": {"weights": "int4", "group_size": "32", "zero_points": "yes"},
}
MIXTURES = {"Mixtral-8x7B": (14336, 4096, 8, 2), "Qwen3-30B-A3B": (768, 2048, 128, 8)}


def cutlass(x: torch.Tensor, n: int) -> Replay:
    """vLLM's kernel for INT4 in groups of 128 times FP8, with its own pass, on random weights."""
    from vllm import _custom_ops as ops

    k, on = x.shape[1], {"device": x.device}
    codes = ops.cutlass_encode_and_reorder_int4b(torch.randint(-(2**31), 2**31, (n, k // 8), **on).int().T)
    scales = ops.cutlass_pack_scale_fp8((56 * torch.rand(k // 128, n, **on)).to(torch.float8_e4m3fn))
    weights = [(codes.clone(), scales.clone()) for _ in range(copies_needed(n * k // 2))]
    of_rows = torch.ones(n, **on)

    def call(i: int) -> torch.Tensor:
        rounded, of_tokens = ops.scaled_fp8_quant(x, use_per_token_if_dynamic=True)
        return ops.cutlass_w4a8_mm(rounded, *weights[i], 128, of_rows, of_tokens, None, None)

    return Replay(call, len(weights), launches_needed(2 * n * x.numel()))


def cases(arguments: argparse.Namespace) -> list[tuple[str, Problem]]:
    found, linear, moe = [], get_family("linear"), get_family("moe")
    for tokens, (name, variant) in itertools.product(arguments.tokens, FORMATS.items()):
        shapes = ((tokens, layer.n, layer.k) for layer in LARGE[:: arguments.every])
        found += ((f"`linear`, {tokens}, {name}", linear.problem(each, compute="fp8", **variant)) for each in shapes)
    for (model, shape), name in itertools.product(MIXTURES.items(), ("INT4", "NVFP4") if arguments.moe else ()):
        found.append((f"`moe`, 2048, {model}, {name}", moe.problem((2048, *shape), compute="fp8", **FORMATS[name])))
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--tokens", type=int, nargs="+", default=[2048, 256, 128, 64])
    parser.add_argument("--every", type=int, default=1, metavar="N", help="only every Nth layer")
    parser.add_argument("--moe", action="store_true", help="add two expert layers")
    parser.add_argument("--cutlass", action="store_true", help="add vLLM's W4A8 kernel, on the layers that it takes")
    arguments, started, target = parser.parse_args(), time.monotonic(), local_target()

    def has_peer(problem: Problem) -> bool:
        is_taken = problem.option("group_size") == "128" and not problem["n"] % 128 and not problem["k"] % 128
        return arguments.cutlass and problem.family == "linear" and is_taken

    every = [(title, served_as(problem, target)) for title, problem in cases(arguments)]
    timed = [(title, problem) for title, problem in every if problem.compute == "fp8" or has_peer(problem)]
    pairs = (each for _, problem in timed for each in (problem.exact, problem))
    plans = loaded([Served(each, target, "", (choose(each, target).config,)) for each in pairs])
    gains, over_peer = defaultdict(list), defaultdict(list)
    heading(f"Each problem on {target.name}, in us", "Row", "Shape", "Compute", "Exact", "Served", "CUTLASS")
    for title, problem in timed:
        (exact,), (served,), bench = next(plans), next(plans), bench_without_bias(problem)
        peer = [cutlass(bench.arguments.inputs[0], problem["n"])] if has_peer(problem) else []
        times = [each.us for each in time_together([bench.replay(exact), checked_replay(bench, served), *peer], 4)]
        gains[title] += [times[0] / times[1]] * (problem.compute == "fp8")
        over_peer[title] += (us / times[1] for us in times[2:])
        row(title, shape_of(problem), problem.compute, *times)

    columns = "Row", "Layers in FP8", "Speed over exact", "Least", "Over CUTLASS"
    heading(f"Geometric means on {target.name}, measured in {time.monotonic() - started:.0f} s", *columns)
    for title, own in itertools.groupby(every, lambda pair: pair[0]):
        ratios = gains[title] + [1.0 for _, problem in own if problem.compute == "exact"]
        peer_ratio = mean(over_peer[title]) if over_peer[title] else ""
        row(title, f"{len(gains[title])} of {len(ratios)}", mean(ratios), min(ratios), peer_ratio)


if __name__ == "__main__":
    main()
