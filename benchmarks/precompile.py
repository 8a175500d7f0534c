"""The seconds that `precompile` takes for Llama-3.1-8B's shape up to 2048 tokens, from an empty cache. It needs a GPU.

    python benchmarks/precompile.py [--formats nvfp4 int4 mxfp4]

Every decoder layer has the same four launches. Each format gets a new process and new caches, then runs every bucket.
"""

import argparse
import multiprocessing
import os
import tempfile
import time
from pathlib import Path


def measure(format: str, max_tokens: int, folder: str) -> None:
    os.environ.update(FP4TUNE_CACHE=folder, CUDA_CACHE_DISABLE="1")  # NVRTC has a cache of its own
    import torch

    import fp4tune

    def layer(n: int, k: int) -> torch.nn.Module:
        return fp4tune.nn.Linear(fp4tune.quantize(torch.randn(n, k, dtype=torch.bfloat16, device="cuda"), format))

    gate_up = fp4tune.nn.SwiGLU(layer(14336, 4096), layer(14336, 4096))
    qkv, rest = layer(6144, 4096), torch.nn.Sequential(layer(4096, 4096), gate_up, layer(4096, 14336))
    print(f"{format}: compiling on {len(os.sched_getaffinity(0))} cores", flush=True)
    started = time.perf_counter()
    fp4tune.precompile([qkv, rest], max_tokens=max_tokens)
    seconds, cubins = time.perf_counter() - started, set(Path(folder).glob("*.cubin"))
    print(f"{format}: {len(cubins)} kernels in {seconds:.1f} s", flush=True)
    x = torch.zeros(max_tokens, 4096, dtype=torch.bfloat16, device="cuda")
    for tokens in {min(max_tokens, round(1.2**power)) for power in range(100)}:
        qkv(x[:tokens]), rest(x[:tokens])
    torch.cuda.synchronize()
    print(f"{format}: later calls compiled {len(set(Path(folder).glob('*.cubin')) - cubins)}", flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--formats", nargs="+", default=["nvfp4", "int4"])
    parser.add_argument("--max-tokens", type=int, default=2048)
    arguments, failed = parser.parse_args(), False
    for format in arguments.formats:
        with tempfile.TemporaryDirectory() as folder:
            options = (format, arguments.max_tokens, folder)
            process = multiprocessing.get_context("spawn").Process(target=measure, args=options)
            process.start()
            process.join()
            failed |= bool(process.exitcode)
    return int(failed)


if __name__ == "__main__":
    raise SystemExit(main())
