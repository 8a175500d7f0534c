"""Models of published kinds, deployed in the usual ways, give the log-probabilities of the dequantized model.

All the engines that the selected tests need start side by side on one GPU, so run this file without `-n`.
"""

import copy
import json
import time
from importlib.util import find_spec
from types import SimpleNamespace

import pytest
import torch
import vllm_engine
from engines import UNITS, free_port, log_of, require_logprobs, results_of, starting
from model_kinds import MODELS, write_adapter, write_model
from served_checkpoints import write

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not find_spec("vllm"), reason="needs vLLM")]
LIMIT = 300  # seconds for all the engines
SMALL = {"max_model_len": 128, "max_num_batched_tokens": 128, "language_model_only": True}
SMALL |= {"kernel_config": {"enable_jit_warmup": False}}
SMALL |= {"compilation_config": vllm_engine.GRAPHS_ONLY | {"cudagraph_capture_sizes": [1, 2, 8]}}
EAGER = {"enforce_eager": True, "compilation_config": {}}
RANKS = {"distributed_executor_backend": "external_launcher", "disable_custom_all_reduce": True}
# A case is a model, perhaps its kind of checkpoint, and then words for how it is deployed. They add these arguments.
WORDS = {
    "qwen3.6": {"gdn_prefill_backend": "triton"},
    # The only prefill of latent attention that needs no other library is the one in plain torch.
    "deepseek-v3": {"attention_backend": "TRITON_MLA", "attention_config": {"mla_prefill_backend": "CPU"}}
    | {"enable_chunked_prefill": False, **EAGER},
    "drafter": {"disable_log_stats": False, **EAGER},
    "lora": {"enable_lora": True, "max_lora_rank": 8, **EAGER},
    "dummy": {"load_format": "dummy"},
    "tp": RANKS | EAGER | {"tensor_parallel_size": 2},
    "dp": RANKS | EAGER | {"data_parallel_size": 2},
    "ep": {"enable_expert_parallel": True},
}
# With each case, what must have run beside the 4-bit products.
CASES = {
    "qwen3.6": {"route", "rms-norm", "linear16", "linear8", "shared-expert", "moe-shared"},
    "nemotron-h": {"route", "rms-norm", "linear16"},
    "gemma-4": {"linear16"},
    "deepseek-v3": {"route", "rms-norm", "linear16"},
    "qwen3_moe auto-round-v2 tp": {"route", "rms-norm", "rope"},
    "qwen3_moe modelopt dp ep": {"route", "rms-norm", "rope"},
    "qwen3_moe int4 tp dp ep": {"route", "rms-norm", "rope"},  # which vLLM runs with sequence parallelism
    "gpt-oss drafter": {"route", "rms-norm", "linear16", "rope"},
    "gpt-oss dummy": {"route", "rms-norm", "linear16", "rope"},
    "qwen3_moe gptq lora": {"rms-norm", "rope"},
}


def start_ranks(start, folder, case):
    name, *words = case.split()
    if name in MODELS:
        (model, reference), taken, unit = write_model(folder, name), MODELS[name].taken, 0.04
    else:
        (model, reference), taken, unit = write(folder, name, words[0], dtype="float16"), 3, UNITS["float16"]
    arguments = SMALL | {key: value for word in case.split() for key, value in WORDS.get(word, {}).items()}
    job = {"first": str(model), "arguments": arguments, "seconds": LIMIT - 30}
    references = {"started": reference}
    if "drafter" in words:  # a model that drafts for itself is nearly always right
        arguments["speculative_config"] = {"method": "draft_model", "model": str(model), "num_speculative_tokens": 2}
        arguments["speculative_config"]["attention_backend"] = "TRITON_ATTN"
    if "dummy" in words:
        job["second"], references = str(model), {"reloaded": reference}
    if "lora" in words:
        references["adapted"] = adapted = copy.deepcopy(reference)
        job["adapter"] = write_adapter(folder / "attention", adapted, ["self_attn.v_proj", "self_attn.o_proj"])
        job["adapter of experts"] = write_adapter(folder / "experts", reference, ["mlp.experts.1.up_proj"])
    ranks, count, port = {}, 2 ** len({"tp", "dp"}.intersection(words)), free_port()
    for rank in range(count):
        (own := folder / f"rank{rank}").mkdir()
        (own / "job.json").write_text(json.dumps(job))
        variables = {"RANK": rank, "LOCAL_RANK": 0, "WORLD_SIZE": count, "MASTER_PORT": port} if count > 1 else {}
        ranks[own] = start(own, vllm_engine.__file__, own, **{key: str(value) for key, value in variables.items()})
    return SimpleNamespace(ranks=ranks, references=references, taken=taken, unit=unit)


@pytest.fixture(scope="module")
def started(request, tmp_path_factory):
    deadline = time.monotonic() + LIMIT
    cases = [item.callspec.params["case"] for item in request.session.items if item.module is request.module]
    with starting(tmp_path_factory.mktemp("site")) as start, torch.no_grad():
        folders = {case: tmp_path_factory.mktemp(case.replace(" ", "-")) for case in cases}
        yield {case: start_ranks(start, folder, case) for case, folder in folders.items()}, deadline


@pytest.mark.parametrize("case", CASES)
def test_every_rank_is_the_dequantized_model(started, case):
    engines, deadline = started
    engine = engines[case]
    for folder, process in engine.ranks.items():
        results = results_of(process, folder, deadline - time.monotonic())
        for stage, reference in engine.references.items():
            assert stage in results, f"{folder.name} was never {stage}:\n{log_of(folder)[-5000:]}"
            require_logprobs(results[stage], reference, engine.unit)
        assert len(results["taken"]) == engine.taken, results["taken"]
        assert CASES[case] <= set(results["families"])
        if "drafter" in case:
            drafted, accepted = results["drafts"]
            assert len(results["taken of the drafter"]) == engine.taken and accepted > 0.8 * drafted > 0
        if "lora" in case:
            assert "fp4tune's experts take no adapter" in results["refusal"]
