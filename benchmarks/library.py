"""An exported library, built with CMake, beside the dispatcher. Fails if a bit differs, or a time by over 3%.

Arguments such as `linear:1x4096x4096:weights=int4` choose the layers. The usual ones are those of Llama-3-8B and the
experts of Qwen3-30B-A3B and gpt-oss-20b.
"""

import argparse
import ctypes
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import torch
from harness import heading, row

from fp4tune import cli
from fp4tune.codegen.operands import Arguments
from fp4tune.codegen.problem import Problem
from fp4tune.families import get_family
from fp4tune.runtime.devices import local_target
from fp4tune.runtime.dispatch import dispatch
from fp4tune.tuner.measure.timing import MOST_COPIES, Replay, launches_needed, quantized_copies_needed, time_together

MOST_RATIO = 1.03
LAYERS = (
    "linear:1x6144x4096:weights=int4",
    "linear:1x4096x4096:weights=nvfp4",
    "swiglu:1x14336x4096:weights=nvfp4",
    "linear:1x4096x14336:weights=int4:zero_points=yes:dtype=float16",
    "moe:1x768x2048x128x8:weights=int4",
    "moe:1x2880x2880x32x4:weights=mxfp4:activation=gpt_oss",
)


def build(folder: Path, layers: Sequence[str], tokens: str, jobs: int) -> None:
    """Export into `folder`, and build a shared library and its self-checks in its folder `build`."""
    folder.mkdir(parents=True, exist_ok=True)
    (shapes := folder / "shapes.txt").write_text("\n".join(layers).replace(":", " "))
    if cli.run(["export", "--shapes", str(shapes), "--tokens", tokens, "--format", "library", "-o", str(folder)]):
        sys.exit(1)
    started = time.monotonic()
    for arguments in (
        ["-S", folder, "-B", folder / "build", "-DBUILD_SHARED_LIBS=ON"],
        ["--build", folder / "build", "-j", str(jobs), "--target", "fp4_kernels"],
    ):
        subprocess.run(["cmake", *arguments], check=True, stdout=subprocess.DEVNULL)
    print(f"Built in {time.monotonic() - started:.1f} s, with {jobs} jobs")


class Calls:
    """Calls of one layer at one token count, which cycle through its routings and through copies of its weights."""

    def __init__(self, library: ctypes.CDLL, name: str, problem: Problem) -> None:
        self.problem, self.family = problem, get_family(problem.family)
        generator = torch.Generator("cuda").manual_seed(0)
        calls = self.family.timed_calls(problem, self.family.example(problem, generator), generator)
        cold = [operand.cold for operand in self.family.signature(problem).inputs]
        sizes = self.family.bytes_read(problem, calls), len(calls) * self.family.flops(problem)
        count = min(quantized_copies_needed(*sizes, self.family.operand_bytes(problem)), -(-MOST_COPIES // len(calls)))
        weights = [
            [t.clone() if t is not None and is_cold else None for t, is_cold in zip(calls[0].inputs, cold, strict=True)]
            for _ in range(count)
        ]
        self.arguments: list[Arguments] = [
            call._replace(inputs=tuple(t if w is None else w for t, w in zip(call.inputs, copy, strict=True)))
            for call in calls
            for copy in weights
        ]
        binding = self.family.bind(calls[0], None)
        self.out = torch.empty(binding.out_shape, dtype=binding.out_dtype, device="cuda")
        self.function, size = getattr(library, name), getattr(library, f"{name}_workspace_bytes")
        size.restype = ctypes.c_size_t
        self.workspace = torch.empty(size(ctypes.c_int64(problem["m"])), dtype=torch.uint8, device="cuda")
        torch.cuda.synchronize()

    def exported(self, index: int) -> None:
        arguments = self.arguments[index]
        pointers = (ctypes.c_void_p(None if t is None else t.data_ptr()) for t in (*arguments.inputs, self.out))
        numbers = (ctypes.c_int64(self.problem["m"]), *map(ctypes.c_float, arguments.factors))
        rest = map(ctypes.c_void_p, (self.workspace.data_ptr(), torch.cuda.current_stream().cuda_stream))
        if error := self.function(*pointers, *numbers, *rest):
            sys.exit(f"{self.problem}: CUDA error {error}")

    def dispatched(self, index: int) -> None:
        inputs, factors, layout = self.arguments[index]
        dispatch(self.family.name, inputs, self.out, factors, layout)

    def are_equal(self) -> bool:
        """Whether both give the same finite bits, on the first routing and on the last."""

        def result(call, index):
            self.out.fill_(float("nan"))
            call(index)
            return self.out.clone()

        pairs = [(result(self.exported, index), result(self.dispatched, index)) for index in (0, -1)]
        return all(a.isfinite().all() and torch.equal(a.view(torch.int16), b.view(torch.int16)) for a, b in pairs)

    def times(self) -> list[float]:
        """Of the library, of the dispatcher, and of a second graph of the dispatcher, which shows the noise."""
        launches = launches_needed(self.family.flops(self.problem), self.family.read_bytes(self.problem))
        calls = (self.exported, self.dispatched, self.dispatched)
        rounds = 24 if self.problem["m"] > 256 else 6  # at the power limit, the clock wanders by several percent
        return [
            each.us for each in time_together([Replay(call, len(self.arguments), launches) for call in calls], rounds)
        ]


def compare(folder: Path, tokens: Sequence[int], *, timed: bool) -> bool:
    library, passed = ctypes.CDLL(str(folder / "build" / "libfp4_kernels.so")), True
    columns = ("Library, us", "Dispatched, us", "Ratio", "Control") if timed else ()
    heading(f"A library on {local_target().name}", "Layer", "Weights", "Tokens", "Bits", *columns)
    for name, layer in json.loads((folder / "manifest.json").read_text())["functions"].items():
        for count in tokens:
            problem = get_family(layer["family"]).problem({"m": count} | layer["shape"], **layer["variant"])
            calls = Calls(library, name, problem.with_size("m", count))
            cells = [
                f"`{name}`",
                problem.option("weights"),
                count,
                "equal" if (same := calls.are_equal()) else "DIFFER",
            ]
            ours, theirs, again = calls.times() if timed else (1, 1, 1)
            row(*cells, *([ours, theirs, f"{ours / theirs:.3f}", f"{again / theirs:.3f}"] if timed else []))
            passed &= same and ours <= MOST_RATIO * theirs
    return passed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("layers", nargs="*", default=LAYERS)
    parser.add_argument("--tokens", nargs="+", type=int, default=[1, 16, 100, 2048], help="the counts to compare at")
    parser.add_argument("--exported", default="1-4096", help="the counts that the library has kernels for")
    parser.add_argument("--folder", type=Path, help="keep the library here; a second run builds only what has changed")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    parser.add_argument("--no-timing", action="store_true", help="only compare the results")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        build(folder := given.folder or Path(scratch), given.layers, given.exported, given.jobs)
        sys.exit(not compare(folder, given.tokens, timed=not given.no_timing))


if __name__ == "__main__":
    main()
