"""A dense layer behind a residual add and RMSNorm. With FP8 compute, the norm's launch also quantizes its result.

That is the kernel which serves the plain layer, with another first launch. So it has no problem or winner of its own.
"""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache

import torch
from torch import Tensor

from fp4tune.checks import dtype_name
from fp4tune.codegen.kernel import Config, Schedule
from fp4tune.codegen.operands import Operand, Signature
from fp4tune.codegen.problem import Problem
from fp4tune.codegen.render import Source, render
from fp4tune.codegen.target import Target
from fp4tune.families import get_family
from fp4tune.families.linear.fp8 import LinearFp8
from fp4tune.families.packed import bucket
from fp4tune.families.step.common import element_of, rows
from fp4tune.layers.dense import Dense
from fp4tune.layers.workload import buckets
from fp4tune.runtime import devices, serving
from fp4tune.runtime.cubin_cache import cubin_for
from fp4tune.runtime.plan import KernelPlan
from fp4tune.runtime.program import Program

_LONGEST_ROW = 1 << 14  # that fits in a block's static shared memory


def with_norm(problem: Problem, target: Target, config: Config, norm: str) -> tuple[Source, Schedule, Signature]:
    """A config of the kernel `fp8`, for a "plain" or a "gemma" norm."""
    family = get_family(problem.family)
    kernel, plain = family.kernel(config), family.signature(problem)
    assert isinstance(kernel, LinearFp8)
    weight = Operand("norm_weight", element_of(problem), "[K]", 2 * problem["k"], 16)
    more = (rows(problem, "residual"), weight, replace(rows(problem, "sum"), written=True))
    signature = replace(plain, inputs=(*plain.inputs, *more), factors=("eps",))
    source = render(problem, target, config, signature=signature, norm=norm)
    return source, kernel.schedule(problem, target, config), signature


@cache
def _plans(dense: Dense, dtype: torch.dtype, norm: str, device: torch.device) -> dict[int, KernelPlan]:
    """By bucket, where FP8 serves. The layer's first call compiles them all, so that no request waits for one."""
    launch, *others = dense.launches(device)
    if others or dense.gathers or launch.compute != "fp8" or dense.runs[0].layout.k > _LONGEST_ROW:
        return {}
    target = devices.local_target(device.index)

    def load(tokens: int) -> KernelPlan | None:
        problem, _, choice, *_ = serving.plan_for(launch.problem(tokens, dtype_name(dtype)), device.index)
        if not isinstance(get_family(problem.family).kernel(choice.config), LinearFp8):
            return None
        source, schedule, signature = with_norm(problem, target, choice.config, norm)
        program = Program(cubin_for(source.text, target.arch), schedule, signature, device.index)
        return KernelPlan(program, signature.inputs)

    with ThreadPoolExecutor(devices.cpu_cores(), "fp4tune-compile") as pool:
        loaded = zip(counts := buckets(dense.most_tokens), pool.map(load, counts), strict=True)
        return {tokens: plan for tokens, plan in loaded if plan}


def normed_product(
    dense: Dense, data: Tensor, bias: Tensor | None, x: Tensor, residual: Tensor, weight: Tensor, eps: float, norm: str
) -> tuple[Tensor, Tensor] | None:
    """The layer's result and x + residual, or None if the norm needs a launch of its own."""
    tokens = x.numel() // x.shape[-1]
    plan = _plans(dense, x.dtype, norm, x.device).get(bucket(tokens)) if x.is_cuda and tokens else None
    given = (x, residual, weight) if bias is None else (x, residual, weight, bias)
    if not plan or any(each.data_ptr() % 16 or not each.is_contiguous() for each in given):
        return None
    y, total = x.new_empty(*x.shape[:-1], dense.n), torch.empty_like(x)
    inputs: list[Tensor | None] = [x, *(data[step.data] for step in dense.steps)]
    integers = [tokens, dense.n, 1]  # the last two are the strides of y
    if not dense.swiglu:
        inputs.append(bias)
        integers.append(0 if bias is None else bias.element_size())
    plan((*inputs, residual, weight, total), y, tuple(integers), (eps,))
    return y, total
