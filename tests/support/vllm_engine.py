"""Runs vLLM's engine through its life cycle: vllm_engine.py FOLDER, where job.json is.

After each stage it adds to results.json the sequences that it generated, each with its tokens' log-probabilities.
"""

import json
import os
import random
import sys
from pathlib import Path

# The prompts reach every bucket, and the batch shrinks through every captured size as its sequences end.
LENGTHS = (1, 2, 3, 5, 9, 17, 33, 65, 130, 300)
ARGUMENTS = {"quantization": "fp4tune", "max_model_len": 320, "max_num_batched_tokens": 256, "max_num_seqs": 16}
ARGUMENTS |= {"kv_cache_memory_bytes": 1 << 26, "gpu_memory_utilization": 0.02, "attention_backend": "TRITON_ATTN"}
NO_ASSERTS = dict.fromkeys(("size_asserts", "alignment_asserts", "scalar_asserts"), False)
COMPILED, GRAPHS_ONLY = {"inductor_compile_config": NO_ASSERTS}, {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"}


def prompts():
    draw = random.Random(0)
    return [draw.choices(range(3, 128), k=length) for length in LENGTHS]


def generate(llm):
    from vllm import SamplingParams

    def run(tokens):
        settings = {"temperature": 0, "logprobs": 0, "prompt_logprobs": 0, "ignore_eos": True, "detokenize": False}
        sampling = [SamplingParams(max_tokens=2 + index, **settings) for index in range(len(tokens))]
        for result in llm.generate([{"prompt_token_ids": each} for each in tokens], sampling, use_tqdm=False):
            sequence = [*result.prompt_token_ids, *result.outputs[0].token_ids]
            tables = [*result.prompt_logprobs[1:], *result.outputs[0].logprobs]
            yield sequence, [table[token].logprob for token, table in zip(sequence[1:], tables, strict=True)]

    return [*run(prompts()), *(sequence for prompt in prompts() for sequence in run([prompt]))]


def placement(model):
    """Of the packed weights: how many there are, how many addresses they have, and how many are in the GPU's memory."""
    import torch

    packed = [each.data_ptr() for each in model.parameters() if each.dtype == torch.uint8]
    segments = [range(each["address"], each["address"] + each["total_size"]) for each in torch.cuda.memory_snapshot()]
    return len(packed), len(set(packed)), sum(any(address in each for each in segments) for address in packed)


def main(folder):
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # so that the engine sees the patch below
    import torch
    import vllm

    from fp4tune.runtime import serving

    job, results = json.loads((folder / "job.json").read_text()), {}
    vllm.__version__ = job.get("version", vllm.__version__)
    llm = vllm.LLM(job["first"], skip_tokenizer_init=True, enable_prefix_caching=False, **ARGUMENTS | job["arguments"])

    def too_late(problem, *_):
        os.write(2, f"{problem} was compiled during a request\n".encode())
        os._exit(1)  # an exception would only make fp4tune try another config

    def note(stage):
        results[stage] = generate(llm)
        (folder / "results.json").write_text(json.dumps(results))

    serving.load_plan = too_late
    (results["placement"],) = llm.apply_model(placement)
    note("started")
    if "second" in job:
        llm.collective_rpc("reload_weights", kwargs={"weights_path": job["second"]})
        note("reloaded")
    if job["arguments"].get("enable_sleep_mode"):
        # vLLM asserts that sleeping frees memory on the card, where other engines are allocating meanwhile.
        torch.accelerator.get_memory_info = lambda *_, now=torch.accelerator.get_memory_info(): now  # noqa: B008
        llm.sleep(level=1)
        llm.wake_up()
        note("woken")
        llm.sleep(level=2)  # which discards the weights
        llm.wake_up(["weights"])
        llm.collective_rpc("reload_weights", kwargs={"weights_path": job["first"]})
        llm.wake_up(["kv_cache"])
        note("woken and reloaded")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
