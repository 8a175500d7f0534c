"""Runs vLLM's engine through its life cycle: vllm_engine.py FOLDER, where job.json is.

After each stage it adds to results.json the sequences that it generated, each with its tokens' log-probabilities.
"""

import faulthandler
import json
import os
import random
import sys
import time
from pathlib import Path
from unittest import mock

# The prompts reach every bucket, and the batch shrinks through every captured size as its sequences end.
LENGTHS = (1, 2, 3, 5, 9, 17, 33, 65, 130, 300)
ARGUMENTS = {"quantization": "fp4tune", "max_model_len": 320, "max_num_batched_tokens": 256, "max_num_seqs": 16}
ARGUMENTS |= {"kv_cache_memory_bytes": 1 << 26, "gpu_memory_utilization": 0.02, "attention_backend": "TRITON_ATTN"}
NO_ASSERTS = dict.fromkeys(("size_asserts", "alignment_asserts", "scalar_asserts"), False)
COMPILED, GRAPHS_ONLY = {"inductor_compile_config": NO_ASSERTS}, {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"}


def prompts(longest=LENGTHS[-1]):
    draw = random.Random(0)
    return [draw.choices(range(3, 128), k=length) for length in LENGTHS if length <= longest]


def generate(llm, **options):
    """Ranks of data parallelism get different numbers of tokens, and so each is sometimes left with none."""
    from vllm import SamplingParams

    config = llm.llm_engine.vllm_config
    rank, texts = config.parallel_config.data_parallel_rank, prompts(config.model_config.max_model_len - 20)
    texts = texts[::-1] if rank % 2 else texts

    def run(tokens):
        settings = {"temperature": 0, "logprobs": 0, "prompt_logprobs": 0, "ignore_eos": True, "detokenize": False}
        sampling = [SamplingParams(max_tokens=2 + index + rank, **settings) for index in range(len(tokens))]
        for result in llm.generate(
            [{"prompt_token_ids": each} for each in tokens], sampling, use_tqdm=False, **options
        ):
            sequence = [*result.prompt_token_ids, *result.outputs[0].token_ids]
            tables = [*result.prompt_logprobs[1:], *result.outputs[0].logprobs]
            yield sequence, [table[token].logprob for token, table in zip(sequence[1:], tables, strict=True)]

    return [*run(texts), *(sequence for prompt in texts for sequence in run([prompt]))]


def placement(model):
    """Of the packed weights: how many there are, how many addresses they have, and how many are in the GPU's memory."""
    import torch

    packed = [each.data_ptr() for each in model.parameters() if each.dtype == torch.uint8]
    segments = [range(each["address"], each["address"] + each["total_size"]) for each in torch.cuda.memory_snapshot()]
    return len(packed), len(set(packed)), sum(any(address in each for each in segments) for address in packed)


def taken(model):
    methods = ((name, getattr(module, "quant_method", None)) for name, module in model.named_modules())
    return list({id(method): name for name, method in methods if type(method).__name__.startswith("Fp4tune")}.values())


def try_adapters(llm, job, results):
    from vllm.lora.request import LoRARequest

    try:
        llm.llm_engine.add_lora(LoRARequest("of experts", 1, job["adapter of experts"]))
    except ValueError as error:
        results["refusal"] = str(error)
    return {"lora_request": LoRARequest("of attention", 2, job["adapter"])}


def main(folder):
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # so that the engine sees the patch below
    job, results = json.loads((folder / "job.json").read_text()), {}
    faulthandler.dump_traceback_later(job.get("seconds", 450))  # to show where an engine is that never ends
    import one_card
    import torch
    import vllm

    from fp4tune.layers import normed
    from fp4tune.runtime import dispatch, serving

    one_card.start_quickly()
    if job["arguments"].get("distributed_executor_backend") == "external_launcher":
        one_card.share_with_other_ranks()
    vllm.__version__ = job.get("version", vllm.__version__)
    arguments = ARGUMENTS | job["arguments"]
    arguments["additional_config"] = {"fp4tune_compute": "exact"} | arguments.get("additional_config", {})
    normed.with_norm = joining = mock.Mock(wraps=normed.with_norm)
    llm = vllm.LLM(job["first"], skip_tokenizer_init=True, enable_prefix_caching=False, **arguments)

    def too_late(problem, *_):
        os.write(2, f"{problem} was compiled during a request\n".encode())
        os._exit(1)  # an exception would only make fp4tune try another config

    def note(stage, **options):
        results[stage] = generate(llm, **options)
        results["families"] = sorted({family for family, *_ in dispatch._calls})
        served = (each.problem for each in serving._serving.values())
        results["in FP8"] = sorted({problem.family for problem in served if problem.compute == "fp8"})
        if "speculative_config" in job["arguments"]:
            counts = {each.name: each.value for each in llm.get_metrics() if hasattr(each, "value")}
            results["drafts"] = [counts[f"vllm:spec_decode_num_{kind}_tokens"] for kind in ("draft", "accepted")]
            (results["taken of the drafter"],) = llm.collective_rpc(lambda worker: taken(worker.get_draft_model()))
        print(stage, time.strftime("at %X"), flush=True)
        (folder / "results.json").write_text(json.dumps(results))

    serving.load_plan = normed.with_norm = too_late
    results["with their norm"] = sorted({call.args[0].family for call in joining.call_args_list})
    (results["placement"],) = llm.apply_model(placement)
    (results["taken"],) = llm.apply_model(taken)
    note("started")
    if "adapter" in job:
        note("adapted", **try_adapters(llm, job, results))
    if "load_format" in job["arguments"]:
        llm.collective_rpc("update_config", args=({"load_config": {"load_format": "auto"}},))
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
