"""One side of decode.py: a model, and its compiled and graphed steps."""

import argparse
import gc
import inspect
import os
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.integrations.sdpa_attention import sdpa_attention_forward

import fp4tune

LLAMA_8B = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "vocab_size": 128256}
LLAMA_8B |= {"num_attention_heads": 32, "num_key_value_heads": 8}
TINY = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 4, "vocab_size": 256}
TINY |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.1}
WORST_ERROR = 0.3  # of the logits' norm. Rounding to bf16 through 32 layers gives less; unrelated logits give 1.4


def attention(module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, **options: Any) -> Any:
    """transformers' sdpa, except for one token: there it copies the cache for each head, and fills few SMs."""
    batch, heads, tokens, size = query.shape
    if tokens > 1 or mask is None:
        return sdpa_attention_forward(module, query, key, value, mask, **options)
    groups = query.reshape(batch, key.shape[1], -1, 1, size).float()
    scores = (groups * key[:, :, None].float()).sum(-1) * options["scaling"]
    weights = scores.masked_fill(~mask, -torch.inf).softmax(-1)
    mixed = (weights[..., None] * value[:, :, None].float()).sum(-2)
    return mixed.to(query.dtype).reshape(batch, 1, heads, size), None


class LayerCache:
    """One layer's static cache. transformers' own is indexed by layer, so that no two layers share compiled code."""

    def __init__(self, config: Any, positions: Tensor, length: int) -> None:
        shape = (1, config.num_key_value_heads, length, config.head_dim)
        self.keys, self.values = (torch.zeros(shape, dtype=torch.bfloat16, device=positions.device) for _ in "kv")
        self.positions = positions

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        self.keys[:, :, self.positions] = keys
        self.values[:, :, self.positions] = values
        return self.keys, self.values


class Stacked(nn.Module):
    """Stands for one of several bf16 layers with one input. The first multiplies for all of them, in one launch."""

    def __init__(self, outputs: list[Tensor], layers: list[nn.Linear], index: int) -> None:
        super().__init__()
        self.outputs, self.sizes, self.first = outputs, [layer.out_features for layer in layers], index == 0
        self.weight = nn.Parameter(torch.cat([layer.weight for layer in layers]), False) if self.first else None

    def forward(self, x: Tensor) -> Tensor:
        if self.first:
            self.outputs.extend(nn.functional.linear(x, self.weight).split(self.sizes, -1))
        return self.outputs.pop(0)


def stack(module: nn.Module, *names: str) -> None:
    outputs, layers = [], [getattr(module, name) for name in names]
    for index, name in enumerate(names):
        setattr(module, name, Stacked(outputs, layers, index))


class Contender:
    """Each public method is a stage, and returns its figures and a line of text."""

    def __init__(self, name: str, arguments: argparse.Namespace, folder: str) -> None:
        self.name, self.arguments, self.folder = name, arguments, os.path.join(folder, name)
        self.on_gpu = torch.cuda.is_available() or not arguments.tiny
        self.device = torch.device("cuda" if self.on_gpu else "cpu")

    def build(self) -> dict[str, Any]:
        torch.manual_seed(0)
        transformers.logging.disable_progress_bar()
        config = transformers.LlamaConfig(**TINY if self.arguments.tiny else LLAMA_8B, tie_word_embeddings=False)
        with self.device:
            self.model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
        layer_bytes, note = sum(each.nbytes for each in self.model.model.layers[0].parameters()), ""
        if self.name == "bf16":
            for layer in self.model.model.layers:
                stack(layer.self_attn, "q_proj", "k_proj", "v_proj")
                stack(layer.mlp, "gate_proj", "up_proj")
        else:
            fp4tune.quantize_model(self.model, self.name)
            try:
                note = self._save_and_load(layer_bytes)
            except Exception as error:  # the model in memory is as good to time
                note = f"; saving and loading FAILED: {error!r}"
        transformers.AttentionInterface.register("decode", attention)
        for layer in self.model.model.layers:
            layer.self_attn.layer_idx = 0  # each has a cache to itself
        held = self._allocated() or sum(each.nbytes for each in self.model.state_dict().values())
        where = torch.cuda.get_device_name() if self.on_gpu else "the CPU"
        return {"bytes": held, "text": f"weights: {held / 1e6:.1f} MB on {where}{note}"}

    def _allocated(self) -> int:
        if not self.on_gpu:
            return 0
        gc.collect()
        torch.cuda.empty_cache()
        return torch.cuda.memory_allocated()

    def _save_and_load(self, layer_bytes: int) -> str:
        self._allocated()
        self.model.save_pretrained(self.folder)
        self._allocated()
        if self.on_gpu:
            torch.cuda.reset_peak_memory_stats()
        started = time.monotonic()
        loaded = fp4tune.load_model(self.folder, device=self.device)
        text = f"; loaded in {time.monotonic() - started:.1f} s"
        if self.on_gpu:
            excess = torch.cuda.max_memory_allocated() - self._allocated()
            text += f", with a peak {excess / 1e6:.1f} MB above that (a bf16 layer is {layer_bytes / 1e6:.1f} MB)"
        self.model = loaded
        return text

    def _forward(self, positions: Tensor, length: int, block: int) -> Callable[[Tensor], Tensor]:
        """From tokens at `positions` to the last one's logits. `block` layers are compiled once, and serve for all."""
        model, body, layers = self.model, self.model.model, list(self.model.model.layers)
        caches = [LayerCache(model.config, positions, length) for _ in layers]
        keyword = "cache" if "cache" in inspect.signature(layers[0].forward).parameters else "past_key_values"
        model.config._attn_implementation = "sdpa" if self.arguments.stock_attention else "decode"

        @torch.compile(fullgraph=True, dynamic=False)
        def first(tokens: Tensor) -> Any:
            hidden = body.embed_tokens(tokens)
            mask = (torch.arange(length, device=tokens.device) <= positions[:, None])[None, None]
            return hidden, body.rotary_emb(hidden, positions[None]), mask if len(positions) == 1 else None

        @torch.compile(fullgraph=True, dynamic=False)
        def middle(layers: list[Any], caches: list[LayerCache], hidden: Tensor, rotary: Any, mask: Any) -> Tensor:
            for layer, cache in zip(layers, caches, strict=True):
                hidden = layer(hidden, attention_mask=mask, position_embeddings=rotary, **{keyword: cache})
            return hidden

        @torch.compile(fullgraph=True, dynamic=False)
        def last(hidden: Tensor) -> Tensor:
            return model.lm_head(body.norm(hidden[:, -1]))

        def forward(tokens: Tensor) -> Tensor:
            hidden, rotary, mask = first(tokens)
            for at in range(0, len(layers), block):
                hidden = middle(layers[at : at + block], caches[at : at + block], hidden, rotary, mask)
            return last(hidden)

        return forward

    def _graphed(self, step: Callable[[], None]) -> tuple[Callable[[], None], str]:
        started, counts = time.monotonic(), torch._dynamo.utils.counters["stats"]
        before = counts["unique_graphs"]
        step()
        step()
        text = f"{counts['unique_graphs'] - before} graphs compiled in {time.monotonic() - started:.0f} s"
        if not self.on_gpu:
            return step, text
        torch.cuda.synchronize()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            step()

        def replay(step: object = step) -> None:  # the graph uses the tensors that `step` keeps alive
            graph.replay()

        return replay, text

    def compile_decode(self) -> dict[str, Any]:
        length = self.arguments.cache
        position = self.position = torch.zeros(1, dtype=torch.int64, device=self.device)
        tokens = self.tokens = torch.ones(1, length + 1, dtype=torch.int64, device=self.device)
        token = self.token = torch.ones(1, 1, dtype=torch.int64, device=self.device)
        forward = self._forward(position, length, 2 if self.arguments.tiny else 4)

        @torch.compile(fullgraph=True, dynamic=False)
        def choose(logits: Tensor) -> None:
            best, places = logits.view(256, -1).max(-1)  # in two stages, so that the first fills the GPU
            chosen = (places + torch.arange(256, device=logits.device) * (logits.numel() // 256))[best.argmax()[None]]
            token.copy_(chosen[None])
            tokens[:, position + 1] = chosen[None]
            position.add_(1)

        def step() -> None:
            self.logits = forward(token)
            choose(self.logits)

        self.step, text = self._graphed(step)
        return {"text": f"decode: {text}"}

    def _seconds(self, run: Callable[[], None], calls: int) -> float:
        synchronize = torch.cuda.synchronize if self.on_gpu else lambda: None
        synchronize()
        started = time.perf_counter()
        for _ in range(calls):
            run()
        synchronize()
        return (time.perf_counter() - started) / calls

    def _generate(self, count: int) -> float:
        self.position.zero_()
        self.token.fill_(1)
        return self._seconds(self.step, count)

    def decode(self) -> dict[str, Any]:
        self._generate(self.arguments.cache // 4)
        times = [self._generate(self.arguments.cache) for _ in range(3)]
        seconds, spread = statistics.median(times), f"{min(times) * 1e3:.3f} to {max(times) * 1e3:.3f} ms a token"
        return {"rate": 1 / seconds, "text": f"decode: {1 / seconds:.1f} tokens/s ({spread})"}

    def check(self) -> dict[str, Any]:
        """The last graphed step against transformers' own eager pass over all the tokens that were generated."""
        self.model.config._attn_implementation = "sdpa"
        wanted = self.model(self.tokens[:, :-1], use_cache=False, logits_to_keep=1).logits[:, -1].float()
        error = float((self.logits.float() - wanted).norm() / wanted.norm())
        if not error < WORST_ERROR or self.logits[0, self.tokens[0, -1]] != self.logits.max():
            raise AssertionError(f"the timed steps are wrong: their logits are off by {error:.3f} of the norm")
        return {"text": f"check: the last logits are within {error:.3f} of an eager pass, relative to their norm"}

    def compile_prefill(self) -> dict[str, Any]:
        length = self.arguments.prefill
        tokens = torch.randint(self.model.config.vocab_size, (1, length), device=self.device)
        forward = self._forward(torch.arange(length, device=self.device), length, 1)
        self.prompt, text = self._graphed(lambda: forward(tokens))
        return {"text": f"prefill: {text}"}

    def prefill(self) -> dict[str, Any]:
        length, seconds = self.arguments.prefill, statistics.median(self._seconds(self.prompt, 4) for _ in range(5))
        text = f"prefill: {length / seconds:.0f} tokens/s ({length} in {seconds * 1e3:.2f} ms)"
        return {"rate": length / seconds, "text": text}

    def profile(self) -> dict[str, Any]:
        kind = torch.profiler.ProfilerActivity.CUDA if self.on_gpu else torch.profiler.ProfilerActivity.CPU
        with torch.profiler.profile(activities=[kind]) as profiler:
            self._generate(4)
        kernels = [
            (
                (each.self_device_time_total or each.self_cpu_time_total * (not self.on_gpu)) / 4,
                each.count / 4,
                each.key,
            )
            for each in profiler.key_averages()
        ]
        lines = [f"{us:9.1f} us {count:5.0f} x {name[:70]}" for us, count, name in sorted(kernels, reverse=True)[:16]]
        return {"text": "\n".join(["kernels of a step; overlapped ones include their waiting", *lines])}
