"""The launches of a forward pass: counted for `tune`, and compiled before the first call."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import torch

from fp4tune.codegen.problem import Problem
from fp4tune.families import get_family
from fp4tune.families.packed import bucket, shared_variant
from fp4tune.formats.layout import Layout
from fp4tune.runtime.precompile import load_plans

_compiled: set[tuple[Problem, int]] = set()  # most layers repeat the shapes of the first


@dataclass(frozen=True)
class LayerLaunch:
    """One launch, for any number of tokens."""

    family: str
    layers: Mapping[str, Layout]  # by module name. Those of one `linear` are rows of one matrix.
    device: torch.device
    top: int = 0  # this and the next two are for experts
    activation: str = "silu"
    gated: bool = True
    act_order: bool = False  # whether x's columns must be permuted first

    @property
    def compute(self) -> str:
        return "fp8" if all(each.compute == "fp8" for each in self.layers.values()) else "exact"

    def allowing(self, compute: str) -> "LayerLaunch":
        return replace(self, layers={name: replace(each, compute=compute) for name, each in self.layers.items()})

    def problem(self, tokens: int, dtype: str) -> Problem:
        first, *others = self.layers.values()
        n = first.n + sum(each.n for each in others if self.family == "linear")
        shape, options = [tokens, n, first.k], shared_variant(self.layers) | {"compute": self.compute}
        if first.experts:
            shape += [first.experts, self.top]
            options |= {"activation": self.activation, "gated": "yes" if self.gated else "no"}
        return get_family(self.family).problem(tuple(shape), dtype=dtype, **options)


@dataclass(frozen=True)
class Use:
    """A problem, and how often one forward pass launches it."""

    problem: Problem
    layers: tuple[str, ...]  # the last parts of their names, joined by + where they are one launch
    calls: int


def uses_of(
    launches: Iterable[LayerLaunch], tokens: Sequence[int], dtype: str, compute: str | None = None
) -> list[Use]:
    """The distinct problems that may serve one forward pass, by token count. `compute` overrides the launches' own.

    A launch that allows FP8 counts for the exact problem too, because the faster of the two serves.
    """
    calls, examples = Counter[tuple[str, Problem, str]](), {}
    for launch in (each.allowing(compute or each.compute) for each in launches):
        label = "+".join(next(p for p in reversed(f"model.{n}".split(".")) if not p.isdigit()) for n in launch.layers)
        calls[key := (label, launch.problem(1, dtype), launch.compute)] += 1
        examples[key] = launch
    found: dict[Problem, Counter[str]] = defaultdict(Counter)
    for m in sorted(set(map(bucket, tokens))):
        for key, count in calls.items():
            for problem in dict.fromkeys([(allowed := examples[key].problem(m, dtype)).exact, allowed]):
                found[problem][key[0]] += count
    return [Use(problem, tuple(uses), uses.total()) for problem, uses in found.items()]


def buckets(max_tokens: int) -> list[int]:
    counts = [1]
    while counts[-1] < max_tokens:
        counts.append(bucket(counts[-1] + 1))
    return counts


def compile_for(launches: Iterable[LayerLaunch], most_tokens: int, dtype: str) -> None:
    """Compile and load every bucket up to `most_tokens`, on all cores. The CPU has no kernels."""
    on_gpu = [launch for launch in launches if launch.device.type == "cuda"]
    new = [each for each in on_gpu if (each.problem(most_tokens, dtype), each.device.index) not in _compiled]
    problems = [(each.problem(tokens, dtype), each.device.index) for each in new for tokens in buckets(most_tokens)]
    if problems:
        load_plans(problems)
        _compiled.update(problems)
