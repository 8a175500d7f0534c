"""Host time of a warm call with `out=`, beside `torch.mv(..., out=)`.

The shapes are tiny and each burst is short, so the launch queue never fills and only the host is timed.
"""

import statistics
import time
from collections.abc import Callable

import torch

import fp4tune
from fp4tune.families import get_family

BURST = 200


def burst_us(call: Callable[[], object]) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(BURST):
        call()
    return (time.perf_counter() - start) * 1e6 / BURST


def operands(name: str) -> tuple[torch.Tensor, ...]:
    family = get_family(name)
    return family.example(family.problem("256x512"), torch.Generator("cuda").manual_seed(0)).inputs


def main() -> None:
    a, b, sfa, sfb, _ = operands("nvfp4-gemv")
    weights, scales, x = operands("int4-gemv")
    c, y = fp4tune.nvfp4_gemv(a, b, sfa, sfb), fp4tune.int4_gemv(weights, scales, x)
    dense = torch.randn(256, 512, device="cuda")
    dense16, x16, y16 = dense.half(), x.half(), y.half()
    calls: dict[str, Callable[[], object]] = {
        "torch.mv, float32": lambda: torch.mv(dense, x, out=y),
        "torch.mv, float16": lambda: torch.mv(dense16, x16, out=y16),
        "nvfp4_gemv": lambda: fp4tune.nvfp4_gemv(a, b, sfa, sfb, out=c),
        "int4_gemv": lambda: fp4tune.int4_gemv(weights, scales, x, out=y),
    }
    rounds = [[burst_us(call) for call in calls.values()] for _ in range(31)]
    print(torch.cuda.get_device_name())
    for name, samples in zip(calls, zip(*rounds, strict=True), strict=True):
        print(f"{name:20}{statistics.median(samples):6.2f} us")


if __name__ == "__main__":
    main()
