"""vLLM's real engine and server on a GPU give the log-probabilities of the dequantized model.

All the engines that the selected tests need start side by side, so run this file without `-n`.
"""

import json
import re
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from importlib.util import find_spec
from types import SimpleNamespace

import pytest
import vllm_engine
from engines import UNITS, free_port, log_of, require_logprobs, results_of, starting
from served_checkpoints import write
from vllm_engine import ARGUMENTS, COMPILED, GRAPHS_ONLY

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not find_spec("vllm"), reason="needs vLLM")]
LIMIT = 480  # seconds for all the engines
# A case is a model and a kind of checkpoint, and then words for what else it covers.
CASES = [
    "llama int4 compiled bfloat16 reload",
    "llama modelopt compiled unfused",
    "llama modelopt sleep",
    "llama mxfp4",
    "qwen3 awq compiled offload",
    "qwen3 gptq prefetch",
    "llama gptq-act-order reload",
    "qwen3_moe nvfp4 compiled reload",
    "qwen3_moe int4 sleep",
    "qwen3_moe modelopt offload reload",
    "qwen3_moe mxfp4",
    "qwen3_moe gptq compiled newer reload",
    "qwen3_moe awq prefetch",
    "gpt_oss gpt-oss compiled bfloat16",
    "gpt_oss gpt-oss bfloat16 prefetch",
    "gpt_oss gpt-oss bfloat16 sleep",
    "qwen3_moe int4 compiled passes",
    "qwen3_moe nvfp4 compiled products-only",
    "llama modelopt compiled reload calibrated",
    "qwen3_moe int4 fp8",
]
# The engines are exact unless a case leaves that to the checkpoint or asks for FP8, which narrow layers never use.
COMPUTES, WIDE = {"calibrated": None, "fp8": "fp8"}, {"hidden_size": 2048, "intermediate_size": 8192}
FP8_UNIT = 0.1  # rounding the input of every layer of the reference gives 0.054
STEP_PASSES = {"pass_config": {"enable_qk_norm_rope_fusion": True, "fuse_norm_quant": True}}


def start_engine(start, folder, case):
    model_type, kind, *words = case.split()
    dtype = "bfloat16" if "bfloat16" in words else "float16"
    arguments = {"compilation_config": COMPILED if "compiled" in words else GRAPHS_ONLY}
    arguments |= {"enable_sleep_mode": "sleep" in words}
    arguments |= {"additional_config": {"fp4tune_swiglu": False}} if "unfused" in words else {}
    arguments |= {"additional_config": {"fp4tune_whole_step": False}} if "products-only" in words else {}
    arguments |= {"compilation_config": COMPILED | STEP_PASSES} if "passes" in words else {}
    if words and words[-1] in COMPUTES:
        arguments |= {"additional_config": {"fp4tune_compute": COMPUTES[words[-1]]}, "max_num_batched_tokens": 512}
    sizes = WIDE if "calibrated" in words else {}
    arguments |= {"cpu_offload_gb": 1} if "offload" in words else {}
    arguments |= {"offload_group_size": 1} if "prefetch" in words else {}
    layers = 2 if "prefetch" in words else 1  # which take turns in one set of buffers
    first, reference = write(folder / "first", model_type, kind, dtype=dtype, num_hidden_layers=layers, **sizes)
    job, references = {"first": str(first), "arguments": arguments}, {"started": reference}
    job |= {"version": "0.99.0"} if "newer" in words else {}
    if "reload" in words:
        second, references["reloaded"] = write(folder / "second", model_type, kind, dtype=dtype, seed=1, **sizes)
        job["second"] = str(second)
    if "sleep" in words:
        references |= {"woken": reference, "woken and reloaded": reference}
    (folder / "job.json").write_text(json.dumps(job))
    process = start(folder, vllm_engine.__file__, folder)
    return SimpleNamespace(process=process, folder=folder, references=references, dtype=dtype, layers=layers)


def start_server(start, folder):
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast

    model, reference = write(folder, "qwen3_moe", "int4", dtype="float16")
    words = Tokenizer(models.WordLevel({f"w{token}": token for token in range(128)}, "w0"))
    PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(model)
    port = free_port()
    settings = ARGUMENTS | {"host": "127.0.0.1", "port": port, "compilation_config": json.dumps(COMPILED)}
    flags = [word for name, value in settings.items() for word in (f"--{name.replace('_', '-')}", value)]
    process = start(folder, "-m", "vllm.entrypoints.cli.main", "serve", model, *flags)
    return SimpleNamespace(process=process, folder=folder, reference=reference, url=f"http://127.0.0.1:{port}")


@pytest.fixture(scope="module")
def started(request, tmp_path_factory):
    deadline, running = time.monotonic() + LIMIT, {}
    with starting(tmp_path_factory.mktemp("site")) as start:
        for item in request.session.items:
            if item.module is request.module:
                case, folder = item.callspec.params["case"], tmp_path_factory.mktemp("engine")
                running[case] = start_server(start, folder) if case == "serve" else start_engine(start, folder, case)
                running[case].deadline = deadline
        yield running


@pytest.mark.parametrize("case", CASES)
def test_the_engine_is_the_dequantized_model_all_its_life(started, case):
    engine = started[case]
    results = results_of(engine.process, engine.folder, engine.deadline - time.monotonic())
    model_type, _, *words = case.split()
    in_fp8 = not COMPUTES.keys().isdisjoint(words)
    for stage, reference in engine.references.items():
        assert stage in results, f"the engine was never {stage}:\n{log_of(engine.folder)[-3000:]}"
        require_logprobs(results[stage], reference, FP8_UNIT if in_fp8 else UNITS[engine.dtype])
    assert bool({"swiglu", "moe"} & set(results["in FP8"])) == in_fp8
    assert results["with their norm"] == ["swiglu"] * ("calibrated" in words)
    dense, experts = (engine.layers * n for n in {"qwen3_moe": (2, 1), "gpt_oss": (0, 1)}.get(model_type, (4, 0)))
    assert len(results["taken"]) == dense + experts
    step = {"linear16", *["route"] * bool(experts), *["rope"] * ("passes" not in words)}
    step |= set() if model_type == "llama" and "compiled" not in words else {"rms-norm"}
    step = set() if "products-only" in words or "newer" in words else step
    assert set(results["families"]) - {"linear", "swiglu", "moe"} == step
    passed = re.findall(r"self-test of (.*) has passed", log_of(engine.folder))
    assert "newer" not in words or passed == ["dense layers", "experts"]
    weights, addresses, on_gpu = results["placement"]
    assert weights == dense + 2 * experts and addresses == weights // engine.layers
    assert on_gpu == (0 if "offload" in words else weights)


@pytest.mark.parametrize("case", ["serve"])
def test_a_server_answers_concurrent_requests_of_mixed_lengths(started, case):
    server, direct = started[case], urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def is_up():
        with suppress(OSError), direct.open(f"{server.url}/health", timeout=5):
            return True

    def complete(prompt):
        new = 4 + len(prompt) % 13
        body = {"prompt": prompt, "max_tokens": new, "temperature": 0, "logprobs": 1}
        body |= {"ignore_eos": True, "return_token_ids": True}
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(f"{server.url}/v1/completions", json.dumps(body).encode(), headers)
        with direct.open(request, timeout=120) as response:
            (choice,) = json.load(response)["choices"]
        assert len(choice["token_ids"]) == new
        return prompt + choice["token_ids"], choice["logprobs"]["token_logprobs"]

    while not is_up():
        assert server.process.poll() is None and time.monotonic() < server.deadline, log_of(server.folder)[-3000:]
        time.sleep(1)
    with ThreadPoolExecutor(30) as pool:
        require_logprobs(list(pool.map(complete, 3 * vllm_engine.prompts())), server.reference, UNITS["float16"])
    assert "fp4tune runs 2 dense layers and 1" in log_of(server.folder)
