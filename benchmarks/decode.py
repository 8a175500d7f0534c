"""Tokens a second of `model.generate` at batch 1, for a model with random weights in bf16, NVFP4 and INT4.

    python benchmarks/decode.py                                             # needs 32 GB of GPU memory
    python benchmarks/decode.py --model qwen3-30b-a3b --formats bf16 int4   # needs 80 GB
    python benchmarks/decode.py --model tiny                                # runs on the CPU too

It times whole calls of `generate`, prompt included, on transformers' own model as `quantize_model` or `load_model`
leaves it: with the static cache, where transformers compiles the step into a CUDA graph, and with the default cache.
Each format has its own process. They build and compile side by side, and are timed in turn.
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
MODELS = ("llama-3.1-8b", "qwen3-30b-a3b", "tiny", "tiny-moe")
CACHES = ("static", "dynamic")


def serve(pipe: Connection, name: str, arguments: argparse.Namespace, folder: str) -> None:
    """Run the stages that the parent names. One that fails answers None."""
    share = max(1, min(16, os.cpu_count() or 1) // len(arguments.formats))
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", str(share))
    import torch
    from decode_model import Worker

    torch.set_grad_enabled(False)
    torch.set_num_threads(share)
    worker = Worker(name, arguments, folder)
    while stage := pipe.recv():
        try:
            pipe.send(getattr(worker, stage)())
        except Exception:
            traceback.print_exc()
            pipe.send(None)


class Workers:
    """One process for each format. One that dies or runs out of time is dropped, and the others go on."""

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
        """Run a stage in several processes at once, print each result as it comes, and return them by format."""
        waiting, results = {self.pipes[name]: name for name in names if name in self.pipes}, {}
        deadline = min(time.monotonic() + patience, self.started + self.limit)
        for pipe in waiting:
            with contextlib.suppress(OSError):  # a process that has died is reported below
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
        return {name: result for name in names for result in self.together(stage, [name], 60).values()}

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


def run(workers: Workers, arguments: argparse.Namespace) -> None:
    ready = workers.together("build", arguments.formats, arguments.limit)
    workers.compare(ready, "bytes", "weights take {:.1%} of bf16's memory")
    if "static" in arguments.caches:
        ready = workers.together("compile", ready, arguments.limit)
    for cache in arguments.caches:
        workers.compare(workers.in_turn(cache, ready), "rate", f"{cache} cache: {{:.2f}} x bf16")
    workers.together("check", ready, 60)
    if arguments.profile:  # last, since a profiler may slow whatever runs after it
        workers.in_turn("profile", sorted(ready, key="bf16".__eq__))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", choices=MODELS, default=MODELS[0], help="whose shape to take")
    parser.add_argument("--layers", type=int, help="fewer layers than the model has, for a quick look")
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=FORMATS)
    parser.add_argument("--caches", nargs="+", choices=CACHES, default=CACHES)
    parser.add_argument("--prompt", type=int, default=16, help="tokens in the prompt")
    parser.add_argument("--tokens", type=int, default=128, help="tokens to generate in each call")
    parser.add_argument("--load", action="store_true", help="save each 4-bit model, and time what load_model returns")
    parser.add_argument("--profile", action="store_true", help="end with one step's time, by kernel and on the host")
    parser.add_argument("--limit", type=float, default=600, help="seconds after which to give up")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        workers = Workers(arguments, folder)
        try:
            run(workers, arguments)
        finally:
            for name in list(workers.pipes):
                workers.drop(name)
    return int(workers.failed)


if __name__ == "__main__":
    sys.exit(main())
