"""On a card that the tests have never run on, a kernel must match the reference once before it serves.

The verdict is kept beside the cubin, so a later process only reads it.
"""

import contextlib
import hashlib
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from operator import itemgetter

import torch

from fp4tune.codegen.kernel import Config
from fp4tune.codegen.problem import Problem
from fp4tune.codegen.render import render
from fp4tune.codegen.target import Target
from fp4tune.errors import WrongResult, warn_once
from fp4tune.families import get_family
from fp4tune.runtime.cubin_cache import cubin_path, read_entry, write_entry
from fp4tune.runtime.plan import KernelPlan, Plan
from fp4tune.runtime.program import outside_capture
from fp4tune.user_kernels.kernel import user_kernel

TESTED_ARCHITECTURES = ("sm_90a",)
# The reference is computed for this many tokens, which the call repeats. It is a prime, so that a misplaced tile shows,
# and more than FEW_TOKENS, so that it has the error bound of the call.
_DISTINCT_TOKENS = 67
_LAYERS = ("linear", "swiglu", "moe")  # the families in which a token's result depends neither on others nor on its row
_one_at_a_time = threading.Lock()


def check(problem: Problem, target: Target, config: Config, plan: Plan, device: int) -> bool:
    """Raise WrongResult if a built-in kernel is wrong on this card. False if the check must wait for a capture."""
    if target.arch in TESTED_ARCHITECTURES or not isinstance(plan, KernelPlan) or user_kernel(config):
        return True
    case = hashlib.sha256(f"{problem} {target}".encode()).hexdigest()[:16]
    path = cubin_path(render(problem, target, config).text, target.arch).with_suffix(f".{case}.checked")
    if (fault := read_entry(path)) is None:
        if _is_capturing():
            warn_once(f"a CUDA graph holds kernels not yet checked on {target.name}: call precompile before capturing")
            return False
        try:
            # A new thread has none of the caller's autocast, dispatch modes or memory pool.
            with _one_at_a_time, ThreadPoolExecutor(1) as thread:
                fault = (thread.submit(_mismatch, problem, plan, device).result() or "").encode()
        except torch.OutOfMemoryError:
            warn_once(f"{target.name} has too little free memory to check the kernel of {problem}")
            return True
        write_entry(path, fault)
    if fault:
        raise WrongResult(f"on {target.name}, {fault.decode()}")
    return True


def _is_capturing() -> bool:
    return torch.cuda.is_current_stream_capturing()


@contextlib.contextmanager
def _on_gpu(index: int) -> Iterator[torch.device]:
    with torch.cuda.device(index), outside_capture():  # another thread may be capturing
        yield torch.device("cuda", index)


def _mismatch(problem: Problem, plan: Plan, index: int) -> str | None:
    """Run the plan on the family's example. An expert layer gets only the few experts that the example chooses."""
    family, sample, whole = get_family(problem.family), problem, problem
    if problem.family == "moe":
        whole = problem.with_size("experts", min(problem["experts"], problem["top"] + 1))
    if problem.family in _LAYERS:
        sample = whole.with_size("m", min(problem["m"], _DISTINCT_TOKENS))
    with _on_gpu(index) as device:
        example = family.example(sample, torch.Generator(device).manual_seed(0))
        expected, inputs = family.expected(example), list(example.inputs)
        for i, pair in enumerate(zip(family.signature(sample).inputs, family.signature(whole).inputs, strict=True)):
            if inputs[i] is not None and pair[0].nbytes != pair[1].nbytes:  # it has a row for each token
                inputs[i] = inputs[i][torch.arange(problem["m"], device=device) % _DISTINCT_TOKENS]
        binding = family.bind(example._replace(inputs=tuple(inputs)), None)
        out = torch.empty_strided(binding.out_shape, binding.out_strides, dtype=binding.out_dtype, device=device)
        plan(tuple(inputs), out.fill_(torch.nan), binding.integers, example.factors)
        if sample == whole:
            return expected.mismatch(out)
        faults = (expected.map(itemgetter(slice(len(part)))).mismatch(part) for part in out.split(_DISTINCT_TOKENS))
        return next(filter(None, faults), None)
