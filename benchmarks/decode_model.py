"""One process of decode.py: it builds a model in one format, and times `generate` on it."""

import argparse
import gc
import os
import statistics
import time
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
import transformers
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity

import fp4tune

_LLAMA = {"model_type": "llama", "hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32}
_LLAMA |= {"vocab_size": 128256, "num_attention_heads": 32, "num_key_value_heads": 8}
_QWEN = {"model_type": "qwen3_moe", "hidden_size": 2048, "moe_intermediate_size": 768, "num_hidden_layers": 48}
_QWEN |= {"vocab_size": 151936, "num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128}
_QWEN |= {"num_experts": 128, "num_experts_per_tok": 8, "norm_topk_prob": True}
_TINY = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "vocab_size": 256, "head_dim": 32}
_TINY |= {"num_attention_heads": 4, "num_key_value_heads": 2}
SHAPES = {
    "llama-3.1-8b": _LLAMA,
    "qwen3-30b-a3b": _QWEN,
    "tiny": _LLAMA | _TINY,
    "tiny-moe": _QWEN | _TINY | {"moe_intermediate_size": 128, "num_experts": 4, "num_experts_per_tok": 2},
}
WORST_ERROR = 0.5  # of the logits' norm. Rounding to bf16 through all layers gives less; unrelated logits give 1.4
PROFILED_STEPS = 8


def random_model(shape: dict[str, Any], format: str, device: torch.device) -> Any:
    """transformers' model, quantized one layer at a time so that its 16-bit weights never all exist together."""
    config = transformers.AutoConfig.for_model(**shape, tie_word_embeddings=False)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    body = model.model
    body.rotary_emb = type(body.rotary_emb)(config).to(device)
    experts = None
    for module in (body.embed_tokens, body.norm, model.lm_head, *body.layers):
        for parameter in module.to_empty(device=device).parameters():
            parameter.normal_(std=0.02) if parameter.dim() > 1 else parameter.fill_(1)
        del parameter
        if format != "bf16" and module in body.layers:
            if experts:  # rounding every layer's would take a minute, so the others get copies of the first's
                module.mlp.experts = fp4tune.nn.Experts(*(stack.to(device) for stack in experts))
            # The last call takes the whole model, which prepares it for save_pretrained.
            fp4tune.quantize_model(model if module is body.layers[-1] else module, format)
            if not experts and (first := getattr(module.mlp, "experts", None)):
                experts = [stack.to("cpu") for stack in (first.gate, first.up, first.down)]
    return model


class EachStep(transformers.StoppingCriteria):
    """Calls a function after each token, and never stops the generation."""

    def __init__(self, function: Callable[[], object], device: torch.device) -> None:
        self.function, self.never = function, torch.zeros(1, dtype=torch.bool, device=device)

    def __call__(self, *_: Any, **__: Any) -> torch.Tensor:
        self.function()
        return self.never


class Worker:
    """Each public method is a stage, and returns its figures and a line of text."""

    def __init__(self, format: str, arguments: argparse.Namespace, folder: str) -> None:
        self.format, self.arguments, self.folder = format, arguments, os.path.join(folder, format)
        self.on_gpu = torch.cuda.is_available() or not arguments.model.startswith("tiny")
        self.device = torch.device("cuda" if self.on_gpu else "cpu")

    def build(self) -> dict[str, Any]:
        torch.manual_seed(0)
        transformers.logging.disable_progress_bar()
        shape = SHAPES[self.arguments.model]
        shape = shape | {"num_hidden_layers": self.arguments.layers or shape["num_hidden_layers"]}
        self.model = random_model(shape, self.format, self.device)
        note = self._save_and_load() if self.arguments.load and self.format != "bf16" else ""
        self.prompt = torch.randint(3, shape["vocab_size"], (1, self.arguments.prompt), device=self.device)
        held = self._allocated() or sum(each.nbytes for each in self.model.state_dict().values())
        where = torch.cuda.get_device_name() if self.on_gpu else "the CPU"
        return {"bytes": held, "text": f"weights: {held / 1e6:.1f} MB on {where}{note}"}

    def _allocated(self) -> int:
        if not self.on_gpu:
            return 0
        gc.collect()
        torch.cuda.empty_cache()
        return torch.cuda.memory_allocated()

    def _save_and_load(self) -> str:
        self.model.save_pretrained(self.folder)
        del self.model
        if self.on_gpu:
            self._allocated()
            torch.cuda.reset_peak_memory_stats()
        started = time.monotonic()
        self.model = fp4tune.load_model(self.folder, device=self.device)
        text = f"; loaded in {time.monotonic() - started:.1f} s"
        if self.on_gpu:
            text += f", with a peak {(torch.cuda.max_memory_allocated() - self._allocated()) / 1e6:.1f} MB above that"
        return text

    def _generate(self, cache: str, **options: Any) -> Any:
        if cache == "static":
            options["cache_implementation"] = "static"
            if not self.on_gpu:  # transformers compiles by itself only on a GPU
                options["compile_config"] = transformers.CompileConfig(backend="aot_eager", mode=None)
                options["compile_config"]._compile_all_devices = True
        count = self.arguments.tokens
        options = {"max_new_tokens": count, "min_new_tokens": count, "do_sample": False, "pad_token_id": 0} | options
        return self.model.generate(self.prompt, attention_mask=torch.ones_like(self.prompt), **options)

    def _seconds(self, cache: str) -> float:
        started = time.perf_counter()
        self._generate(cache).cpu()
        return time.perf_counter() - started

    def compile(self) -> dict[str, Any]:
        seconds, counters = self._seconds("static"), torch._dynamo.utils.counters
        self._seconds("static")
        text = f"first call: {seconds:.0f} s, {counters['stats']['unique_graphs']} graphs, "
        text += f"{counters['graph_break'].total()} graph breaks, "
        return {"text": text + f"{counters['inductor']['cudagraph_skips']} left out of CUDA graphs"}

    def _rate(self, cache: str, calls: int) -> dict[str, Any]:
        rates = sorted(self.arguments.tokens / self._seconds(cache) for _ in range(calls))
        rate = statistics.median(rates)
        return {"rate": rate, "text": f"{cache} cache: {rate:.1f} tokens/s ({rates[0]:.1f} to {rates[-1]:.1f})"}

    def static(self) -> dict[str, Any]:
        return self._rate("static", 3)

    def dynamic(self) -> dict[str, Any]:
        self._generate("dynamic")  # cuDNN plans its attention once for each length
        return self._rate("dynamic", 2)

    def check(self) -> dict[str, Any]:
        """Compare the logits of the timed steps with one eager pass over all the tokens."""
        result = self._generate(self.arguments.caches[0], output_logits=True, return_dict_in_generate=True)
        logits = torch.stack(result.logits, 1)
        wanted = self.model(result.sequences[:, :-1], use_cache=False, logits_to_keep=logits.shape[1]).logits.float()
        error = float((logits - wanted).norm() / wanted.norm())
        if not error < WORST_ERROR:
            raise AssertionError(f"the timed steps are wrong: their logits are off by {error:.3f} of the norm")
        return {"text": f"check: the logits are within {error:.3f} of an eager pass, relative to their norm"}

    def profile(self) -> dict[str, Any]:
        cache, times = self.arguments.caches[0], [time.perf_counter()]
        self._generate(cache, stopping_criteria=[EachStep(lambda: times.append(time.perf_counter()), self.device)])
        steps = [1e3 * (b - a) for a, b in pairwise(times)]
        lines = [f"{cache} cache: the prompt takes {steps[0]:.1f} ms, the next two steps {sum(steps[1:3]):.1f} ms"]
        lines[0] += f" together, and the median step {statistics.median(steps):.2f} ms. Of a step, under the profiler:"
        activities = [ProfilerActivity.CPU] + [ProfilerActivity.CUDA] * self.on_gpu
        schedule = torch.profiler.schedule(wait=3, warmup=2, active=PROFILED_STEPS, repeat=1)
        with torch.profiler.profile(activities=activities, schedule=schedule) as profiler:
            self._generate(cache, stopping_criteria=[EachStep(profiler.step, self.device)])
        kernels, host = [], []
        for event in profiler.key_averages():
            if event.device_type == DeviceType.CPU:
                host.append((event.self_cpu_time_total, event.count, event.key))
            elif not event.is_user_annotation:
                kernels.append((event.self_device_time_total, event.count, event.key))
        lines += _largest("kernels, where those launched with PDL include their wait", kernels, 14)
        lines += _largest("host, where ProfilerStep is the Python outside any operator", host, 8)
        return {"text": "\n".join(lines)}


def _largest(title: str, events: list[tuple[float, int, str]], most: int) -> list[str]:
    total = (sum(event[0] for event in events), sum(event[1] for event in events), f"ALL: {title}")
    rows = [total, *sorted(events, reverse=True)[:most]]
    return [f"{us / PROFILED_STEPS:8.0f} us {count / PROFILED_STEPS:4.0f} x {name[:64]}" for us, count, name in rows]
