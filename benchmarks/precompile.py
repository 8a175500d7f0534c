"""The seconds that `precompile` takes for Llama-3.1-8B's shape up to 2048 tokens, from an empty cache. It needs a GPU.

    python benchmarks/precompile.py [--formats nvfp4 int4 mxfp4] [--model qwen3-30b-a3b]

One layer has all the shapes of the model. Each format gets a new process and new caches, and then runs every bucket.
"""

import argparse
import multiprocessing
import os
import tempfile
import time
from pathlib import Path


def measure(model_name: str, format: str, max_tokens: int, folder: str) -> None:
    os.environ.update(FP4TUNE_CACHE=folder, CUDA_CACHE_DISABLE="1")  # NVRTC has a cache of its own
    import torch
    from decode_model import SHAPES, random_model

    import fp4tune

    torch.set_grad_enabled(False)
    model = random_model(SHAPES[model_name] | {"num_hidden_layers": 1}, format, torch.device("cuda"))
    started = time.perf_counter()
    fp4tune.precompile(model, max_tokens=max_tokens)
    seconds, cubins = time.perf_counter() - started, set(Path(folder).glob("*.cubin"))
    print(f"{format}: {len(cubins)} kernels in {seconds:.1f} s on {len(os.sched_getaffinity(0))} cores", flush=True)
    torch.backends.cuda.enable_cudnn_sdp(False)  # cuDNN would build a plan for each length, which takes seconds
    for tokens in sorted({min(max_tokens, round(1.25**power)) for power in range(80)}):
        model.model(torch.ones(1, tokens, dtype=torch.long, device="cuda"))
    torch.cuda.synchronize()
    print(f"{format}: later calls compiled {len(set(Path(folder).glob('*.cubin')) - cubins)}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", choices=("llama-3.1-8b", "qwen3-30b-a3b"), default="llama-3.1-8b")
    parser.add_argument("--formats", nargs="+", default=["nvfp4", "int4"])
    parser.add_argument("--max-tokens", type=int, default=2048)
    arguments, failed = parser.parse_args(), False
    for format in arguments.formats:
        with tempfile.TemporaryDirectory() as folder:
            options = (arguments.model, format, arguments.max_tokens, folder)
            process = multiprocessing.get_context("spawn").Process(target=measure, args=options)
            process.start()
            process.join()
            failed |= bool(process.exitcode)
    return int(failed)


if __name__ == "__main__":
    raise SystemExit(main())
