"""Starts vLLM's engines in processes of their own, and judges what they generated."""

import json
import os
import signal
import socket
import subprocess
import sys
import tomllib
from contextlib import ExitStack, contextmanager, suppress

import pages
import torch
from vllm_ranks import OFFLINE

UNITS = {"float16": 0.01, "bfloat16": 0.06}  # the mean errors that are allowed


def require_logprobs(sequences, reference, unit):
    """Other weights are off by about 1. A few tokens may be too, because rounding tips their choice of experts."""
    errors = []
    for tokens, logprobs in sequences:
        ids = torch.tensor(tokens)
        expected = reference(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])[-len(logprobs) :, 0]
        errors.append((torch.tensor(logprobs) - expected).abs())
    every, medians = torch.cat(errors), [round(float(each.median()), 3) for each in errors]
    print(f"{len(every)} errors: mean {every.mean():.4f}, 95% below {every.quantile(0.95):.4f}, medians {medians}")
    assert every.mean() < unit and every.quantile(0.95) < 3 * unit and max(medians) < 3 * unit, errors[-1]


def path_with_plugin(site):
    """A PYTHONPATH on which vLLM finds the plug-in by the entry point in pyproject.toml."""
    points = tomllib.loads((pages.ROOT / "pyproject.toml").read_text())["project"]["entry-points"]
    (info := site / "fp4tune-0.dist-info").mkdir()
    (info / "METADATA").write_text("Name: fp4tune\nVersion: 0\n")
    (info / "entry_points.txt").write_text(
        f"[vllm.general_plugins]\nfp4tune = {points['vllm.general_plugins']['fp4tune']}"
    )
    return os.pathsep.join(filter(None, [str(site), str(pages.ROOT), os.environ.get("PYTHONPATH")]))


@contextmanager
def starting(site):
    """Gives a function to start a Python process that has the plug-in."""
    path = path_with_plugin(site)

    @contextmanager
    def running(folder, arguments, variables):
        own = {"PYTHONPATH": path, "VLLM_CACHE_ROOT": str(folder / "cache"), "OMP_NUM_THREADS": "1"}
        own |= {"TORCHINDUCTOR_COMPILE_THREADS": "2", "FP4TUNE_DB": str(folder / "store.db"), **variables}
        with (folder / "log").open("w") as log:
            options = {"stdout": log, "stderr": log, "env": os.environ | OFFLINE | own, "start_new_session": True}
            process = subprocess.Popen([sys.executable, *map(str, arguments)], **options)
        try:
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()

    with ExitStack() as stack:
        yield lambda folder, *arguments, **variables: stack.enter_context(running(folder, arguments, variables))


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


def log_of(folder):
    return (folder / "log").read_text(errors="replace")


def results_of(process, folder, seconds):
    """What vllm_engine.py has found, once it has ended or the time is up."""
    with suppress(subprocess.TimeoutExpired):
        process.wait(max(0, seconds))
    path = folder / "results.json"
    return json.loads(path.read_text()) if path.exists() else {}
