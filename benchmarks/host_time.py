"""The host time of a warm call, beside torch's own, in each of the modes that models run in.

The shapes are tiny and each burst is short, so the launch queue never fills and only the host is timed.
"""

import contextlib
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.nn import functional

import fp4tune
from fp4tune.families import get_family

BURST, ROUNDS = 200, 21
N, K = 256, 512
MODES: dict[str, Callable[[], contextlib.AbstractContextManager[Any]]] = {
    "plain": contextlib.nullcontext,
    "no_grad": torch.no_grad,
    "inference_mode": torch.inference_mode,
    "autocast": partial(torch.autocast, "cuda", torch.bfloat16),
}


def burst_us(call: Callable[[], object]) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(BURST):
        call()
    return (time.perf_counter() - start) * 1e6 / BURST


def operands(name: str) -> tuple[torch.Tensor, ...]:
    family = get_family(name)
    return family.example(family.problem((N, K)), torch.Generator("cuda").manual_seed(0)).inputs


def calls(gate: fp4tune.QuantizedWeight, up: fp4tune.QuantizedWeight) -> dict[str, Callable[[], object]]:
    """Call this in the mode that is timed, so that the tensors are those of a model that runs in it."""
    a, b, sfa, sfb, _ = operands("nvfp4-gemv")
    weights, scales, v = operands("int4-gemv")
    c, y = fp4tune.nvfp4_gemv(a, b, sfa, sfb), fp4tune.int4_gemv(weights, scales, v)
    dense = torch.randn(N, K, device="cuda")
    dense16, v16, y16 = dense.half(), v.half(), y.half()
    matrix, x = dense.bfloat16(), v.bfloat16()[None]
    out, layer = fp4tune.linear(x, up), fp4tune.nn.Linear(up)
    return {
        "torch.mv, float32, out=": lambda: torch.mv(dense, v, out=y),
        "torch.mv, float16, out=": lambda: torch.mv(dense16, v16, out=y16),
        "nvfp4_gemv, out=": lambda: fp4tune.nvfp4_gemv(a, b, sfa, sfb, out=c),
        "int4_gemv, out=": lambda: fp4tune.int4_gemv(weights, scales, v, out=y),
        "linear, out=": lambda: fp4tune.linear(x, up, out=out),
        "swiglu, out=": lambda: fp4tune.swiglu(x, gate, up, out=out),
        "torch's linear, bfloat16": lambda: functional.linear(x, matrix),
        "linear": lambda: fp4tune.linear(x, up),
        "swiglu": lambda: fp4tune.swiglu(x, gate, up),
        "nn.Linear": lambda: layer(x),
    }


def main() -> None:
    weights = [fp4tune.quantize(torch.randn(N, K, device="cuda"), "nvfp4") for _ in range(2)]
    columns = []
    for mode in MODES.values():
        with mode():
            timed = calls(*weights)
            rounds = [[burst_us(call) for call in timed.values()] for _ in range(ROUNDS)]
        columns.append([statistics.median(samples) for samples in zip(*rounds, strict=True)])
    print(f"Microseconds of host time, with {torch.cuda.get_device_name()}")
    print(" " * 30, *(f"{mode:>15}" for mode in MODES))
    for name, *times in zip(timed, *columns, strict=True):
        print(f"{name:30}", *(f"{us:15.2f}" for us in times))


if __name__ == "__main__":
    main()
