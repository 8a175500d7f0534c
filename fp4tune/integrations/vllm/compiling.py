"""Compiling a layer's kernels as its weights are loaded, so that no request has to."""

from collections.abc import Iterable

from fp4tune.codegen.problem import Problem
from fp4tune.integrations.torch.launches import LayerLaunch
from fp4tune.integrations.torch.precompiling import buckets
from fp4tune.runtime.precompile import load_plans

_compiled: set[tuple[Problem, int]] = set()  # most layers repeat the shapes of the first


def compile_for(launches: Iterable[LayerLaunch], most_tokens: int, dtype: str) -> None:
    """Compile and load every bucket up to `most_tokens`, on all cores. The CPU has no kernels."""
    on_gpu = [launch for launch in launches if launch.device.type == "cuda"]
    new = [each for each in on_gpu if (each.problem(most_tokens, dtype), each.device.index) not in _compiled]
    problems = [(each.problem(tokens, dtype), each.device.index) for each in new for tokens in buckets(most_tokens)]
    if problems:
        load_plans(problems)
        _compiled.update(problems)
