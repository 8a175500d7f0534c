"""Compiling and loading many problems at once. NVRTC releases the GIL, so threads use all the cores."""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor, as_completed

from rich.console import Console
from rich.progress import track

from fp4tune.codegen.problem import Problem
from fp4tune.runtime import devices, serving


def load_plans(problems: Iterable[tuple[Problem, int]]) -> None:
    """Make each problem ready to launch on the GPU with the given index. A terminal gets a progress bar."""
    # Kernels for many tokens take the longest to compile, so they start first.
    ordered = sorted(dict.fromkeys(problems), key=lambda each: -each[0].dims[0][1])
    pool, console = ThreadPoolExecutor(devices.cpu_cores(), "fp4tune-compile"), Console(stderr=True)
    try:
        finished = as_completed([pool.submit(serving.plan_for, problem, device) for problem, device in ordered])
        quiet = not console.is_terminal and not console.is_jupyter
        for each in track(finished, "Compiling kernels", len(ordered), console=console, transient=True, disable=quiet):
            each.result()
    finally:
        pool.shutdown(cancel_futures=True)
