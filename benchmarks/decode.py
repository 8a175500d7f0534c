"""Tokens a second at batch 1 for a model of Llama-3.1-8B's shape with random weights: bf16, NVFP4 and INT4.

    python benchmarks/decode.py            # needs about 60 GB of GPU memory, and 12 GB in the temporary folder
    python benchmarks/decode.py --tiny     # the same code on a toy model, on the CPU if there is no GPU

All sides are treated alike: transformers' Llama layers, q, k and v in one launch, gate and up in one, a static cache,
torch.compile, and the whole step in one CUDA graph. The 4-bit models are saved and then loaded by `load_model`, and use
the store's winners, if it has any. Each model has its own process. They compile side by side and are timed in turn.
"""

import argparse
import contextlib
import multiprocessing
import os
import sys
import tempfile
import time
import traceback
from collections.abc import Iterable
from multiprocessing.connection import Connection, wait
from typing import Any

FORMATS = ("bf16", "nvfp4", "int4")


def serve(pipe: Connection, name: str, arguments: argparse.Namespace, folder: str) -> None:
    """Run the stages that the parent names. One that fails answers None."""
    share = min(4, max(1, (os.cpu_count() or 1) // 4))
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", str(share))
    import torch
    from decode_model import Contender

    torch.set_grad_enabled(False)
    torch.set_num_threads(share)
    contender = Contender(name, arguments, folder)
    while stage := pipe.recv():
        try:
            pipe.send(getattr(contender, stage)())
        except Exception:
            traceback.print_exc()
            pipe.send(None)


class Field:
    """The processes that are still in the race."""

    def __init__(self, arguments: argparse.Namespace, folder: str) -> None:
        self.started, self.limit, self.failed = time.monotonic(), arguments.limit, False
        self.pipes: dict[str, Connection] = {}
        self.processes = {}
        context = multiprocessing.get_context("spawn")
        for name in arguments.formats:
            self.pipes[name], theirs = context.Pipe()
            self.processes[name] = context.Process(target=serve, args=(theirs, name, arguments, folder))
            self.processes[name].start()
            theirs.close()

    @property
    def seconds(self) -> float:
        return time.monotonic() - self.started

    def say(self, name: str, text: str) -> None:
        print(f"[{self.seconds:5.0f} s] {name:6}{text}", flush=True)

    def together(self, stage: str, names: Iterable[str], patience: float) -> dict[str, dict[str, Any]]:
        """The figures of those that get through a stage. Their text is printed as it comes."""
        waiting, results = {self.pipes[name]: name for name in names if name in self.pipes}, {}
        deadline = min(time.monotonic() + patience, self.started + self.limit)
        for pipe in waiting:
            with contextlib.suppress(OSError):  # its end shows below
                pipe.send(stage)
        while waiting and (ready := wait(list(waiting), max(0, deadline - time.monotonic()))):
            for pipe in (each for each in list(waiting) if each in ready):
                name = waiting.pop(pipe)
                try:
                    result = pipe.recv()
                except (EOFError, OSError):
                    self.drop(name, f"{stage}: the process died")
                    continue
                self.say(name, result["text"] if result else f"{stage}: FAILED")
                self.failed |= not result
                results |= {name: result} if result else {}
        for name in waiting.values():
            self.drop(name, f"{stage}: out of time")
        return results

    def in_turn(self, stage: str, names: Iterable[str]) -> dict[str, dict[str, Any]]:
        return {name: result for name in names for result in self.together(stage, [name], 30).values()}

    def drop(self, name: str, reason: str | None = None) -> None:
        pipe = self.pipes.pop(name)
        if reason:
            self.say(name, reason)
            self.failed = True
        else:
            with contextlib.suppress(OSError):
                pipe.send(None)
            self.processes[name].join(3)
        self.processes[name].kill()
        self.processes[name].join()

    def compare(self, results: dict[str, dict[str, Any]], figure: str, text: str) -> None:
        for name, result in results.items():
            if name != "bf16" and "bf16" in results:
                self.say(name, text.format(result[figure] / results["bf16"][figure]))


def race(field: Field, arguments: argparse.Namespace) -> None:
    built = field.together("build", arguments.formats, 0.6 * arguments.limit)
    field.compare(built, "bytes", "weights take {:.1%} of bf16's memory (at most 40% is wanted)")
    ready = field.together("compile_decode", built, 0.8 * (arguments.limit - field.seconds))
    field.compare(field.in_turn("decode", ready), "rate", "DECODES AT {:.2f} x bf16 (at least 2 is wanted)")
    field.together("check", ready, 60)
    ready_to_prefill = field.together("compile_prefill", built, 0.8 * (arguments.limit - field.seconds))
    field.compare(field.in_turn("prefill", ready_to_prefill), "rate", "prefills at {:.2f} x bf16")
    if arguments.profile:  # last, since a profiler may slow whatever runs after it
        field.in_turn("profile", ready)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tiny", action="store_true", help="a toy model, to try this script")
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=FORMATS)
    parser.add_argument("--cache", type=int, default=256, help="tokens in the cache; each step attends to all of it")
    parser.add_argument("--prefill", type=int, default=512, help="tokens in the prompt")
    parser.add_argument("--stock-attention", action="store_true", help="decode with transformers' own sdpa")
    parser.add_argument("--profile", action="store_true", help="end with the time of each kernel in a decode step")
    parser.add_argument("--limit", type=float, default=600, help="seconds after which to give up")
    arguments = parser.parse_args()
    if arguments.tiny:
        arguments.cache = arguments.prefill = 16
    with tempfile.TemporaryDirectory() as folder:
        field = Field(arguments, folder)
        try:
            race(field, arguments)
        finally:
            for name in list(field.pipes):
                field.drop(name)
    return int(field.failed)


if __name__ == "__main__":
    sys.exit(main())
