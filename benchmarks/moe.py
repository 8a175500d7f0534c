"""Whole expert layers as `fp4tune.moe` dispatches them, beside the read floor and Humming.

The floor is the fastest plain launch that only reads the chosen experts' bytes. Activations are bf16. Every result is
checked before it is timed, and a cell that fails says why and costs no other. Humming needs humming-kernels.
"""

import argparse
import os
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from harness import heading, row

import fp4tune
from fp4tune.bench import humming_experts
from fp4tune.codegen.kernel import config_text
from fp4tune.codegen.operands import Arguments
from fp4tune.codegen.problem import Problem
from fp4tune.families import get_family
from fp4tune.families.moe import examples, reference
from fp4tune.families.moe.activations import LIMITS
from fp4tune.families.moe.shapes import Description
from fp4tune.formats import get_format
from fp4tune.formats.weight import QuantizedWeight
from fp4tune.integers import ceil_div
from fp4tune.runtime.choice import choose
from fp4tune.runtime.devices import local_target
from fp4tune.runtime.serving import plan_for
from fp4tune.tuner.measure import timing

FAMILY = get_family("moe")
FORMATS = ("int4", "nvfp4", "mxfp4")
TOKENS = (1, 4, 16, 64, 256, 2048)
CHECKED_TOKENS = slice(-2, None)
ROUNDS = 3


class Layer(NamedTuple):
    experts: int
    top: int
    hidden: int
    inner: int
    activation: str = "silu"
    formats: tuple[str, ...] = FORMATS
    int4_group: int = 128  # one that divides both sizes, as in a checkpoint
    with_humming: bool = False


LAYERS = {
    "qwen3-30b-a3b": Layer(128, 8, 2048, 768, with_humming=True),
    "mixtral-8x7b": Layer(8, 2, 4096, 14336, with_humming=True),
    "gpt-oss-120b": Layer(128, 4, 2880, 2880, "gpt_oss", int4_group=64, with_humming=True),  # with biases
    "qwen3.5-35b-a3b": Layer(256, 8, 2048, 512, formats=("nvfp4",)),  # without its shared expert, which is dense
    "gemma-4-26b-a4b": Layer(128, 8, 2816, 704, "gelu_tanh", formats=("nvfp4",), int4_group=64),
    "deepseek-v4-flash": Layer(256, 6, 4096, 2048, "clamped_silu", formats=("mxfp4",)),
    "kimi-k2": Layer(384, 8, 7168, 2048, formats=("int4",), int4_group=32),
}


@dataclass
class Subject:
    """One layer in one format."""

    name: str
    format: str
    problems: dict[int, Problem]  # by token count
    example: Arguments | None = None
    humming: humming_experts.HummingExperts | str = ""  # or why there is none


def subject_of(name: str, format: str, token_counts: Sequence[int]) -> Subject:
    layer = LAYERS[name]
    variant = {"weights": format, "activation": layer.activation}
    variant |= {"group_size": str(layer.int4_group)} if len(get_format(format).group_sizes) > 1 else {}
    sizes = (layer.inner, layer.hidden, layer.experts, layer.top)
    return Subject(name, format, {tokens: FAMILY.problem((tokens, *sizes), **variant) for tokens in token_counts})


def failure(error: Exception) -> str:
    return f"failed: {type(error).__name__}: {' '.join(str(error).split())[:200]}"


def prepare(subjects: list[Subject], humming: str) -> None:
    """Build every layer while all cores compile. A kernel that does not compile fails again in its own cell."""
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        for problem in {problem for subject in subjects for problem in subject.problems.values()}:
            pool.submit(plan_for, problem, 0)
        for subject in subjects:
            problem = next(iter(subject.problems.values()))
            subject.example = FAMILY.example(problem, torch.Generator("cuda").manual_seed(0))
            if humming == "none" or (humming == "some" and not LAYERS[subject.name].with_humming):
                continue
            try:
                peer = humming_experts.refusal(problem) or humming_experts.HummingExperts(subject.example)
                subject.humming = peer
                if not isinstance(peer, str):
                    jobs = [peer.compilations(tokens * problem["top"]) for tokens in subject.problems]
                    for job in {key: job for each in jobs for key, job in each.items()}.values():
                        pool.submit(job)
            except Exception as error:  # another library may raise anything
                subject.humming = failure(error)


def ours(calls: Sequence[Arguments]) -> Callable[[int], torch.Tensor]:
    layer, (x, up, gate, down, _, _, *biases) = Description.parse(str(calls[0].layout)), calls[0].inputs
    stacks = QuantizedWeight(gate, layer.up), QuantizedWeight(up, layer.up), QuantizedWeight(down, layer.down)
    keywords = dict(zip(("gate_bias", "up_bias", "down_bias"), biases, strict=True))
    limit = calls[0].factors[0] if layer.activation in LIMITS else None
    moe = partial(fp4tune.moe, activation=layer.activation, limit=limit, out=torch.empty_like(x), **keywords)

    def call(i: int) -> torch.Tensor:
        return moe(calls[i].inputs[0], *stacks, *calls[i].inputs[4:6])

    if reason := reference.expected(calls[-1], CHECKED_TOKENS).mismatch(call(len(calls) - 1)[CHECKED_TOKENS]):
        raise RuntimeError(reason)
    return call


def measure(subject: Subject, tokens: int, floors: dict[int, float]) -> None:
    assert subject.example
    problem, generator = subject.problems[tokens], torch.Generator("cuda").manual_seed(tokens)
    first = examples.with_new_tokens(subject.example, tokens, problem["top"], generator)
    calls = FAMILY.timed_calls(problem, first, generator)
    nbytes = sum(FAMILY.bytes_read(problem, [call]) for call in calls) // len(calls)
    if nbytes not in floors:
        floors[nbytes] = timing.read_floor(nbytes).time().us
    # A graph of a few milliseconds is long enough to hide its start.
    launches = min(timing.launches_needed(FAMILY.flops(problem)), ceil_div(4000, int(floors[nbytes]) + 1))

    def replay(make: Callable[[Sequence[Arguments]], Callable[[int], torch.Tensor]]) -> timing.Replay | str:
        try:
            return timing.Replay(make(calls), len(calls), launches)
        except Exception as error:
            return failure(error)

    peer = subject.humming
    rivals = [replay(ours), peer if isinstance(peer, str) else replay(peer.checked_call)]
    times = iter(timing.time_together([each for each in rivals if not isinstance(each, str)], ROUNDS))
    our_us, their_us = (each if isinstance(each, str) else next(times).us for each in rivals)
    config = choose(problem, local_target()).config
    cells = our_us, ratio(our_us, floors[nbytes]), their_us, ratio(their_us, our_us), config_text(config)
    row(subject.name, subject.format, tokens, floors[nbytes], *cells)


def ratio(time: float | str, base: float | str) -> float | str:
    return "" if isinstance(time, str) or isinstance(base, str) else time / base


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", nargs="+", choices=LAYERS, default=list(LAYERS))
    parser.add_argument("--formats", nargs="+", choices=FORMATS, help="default: all, or that of the layer's checkpoint")
    parser.add_argument("--tokens", nargs="+", type=int, default=TOKENS)
    parser.add_argument(
        "--humming", choices=("some", "all", "none"), default="some", help="some: beside the first three layers"
    )
    options, start = parser.parse_args(), time.monotonic()
    subjects = [
        subject_of(name, format, options.tokens)
        for name in options.layers
        for format in options.formats or LAYERS[name].formats
    ]
    prepare(subjects, options.humming)
    print(f"Built and compiled in {time.monotonic() - start:.0f} s.", file=sys.stderr)
    columns = "Layer", "Weights", "Tokens", "Floor, us", "Ours, us", "x floor", "Humming, us", "x ours", "Config"
    heading(f"moe, bf16, on {local_target().name}; Humming {humming_experts.NOTE}", *columns)
    floors: dict[int, float] = {}
    while subjects:
        subject = subjects.pop(0)
        for tokens in subject.problems:
            measure(subject, tokens, floors)
        torch.cuda.empty_cache()  # what finished graphs reserved, which torch cannot release during a capture
    print(f"Done in {time.monotonic() - start:.0f} s.", file=sys.stderr)


if __name__ == "__main__":
    main()
