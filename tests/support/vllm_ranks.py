"""vLLM's own models, built, loaded and run by its own code in this process, one rank at a time and without an engine.

Three things are replaced: the sum over the ranks, attention (which needs the engine's KV cache), and on a CPU the
kernels that pick each token's experts and that run 16-bit ones.
"""

import os
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest import mock

import torch
from safetensors.torch import load_file, save_file

# By default vLLM reports its usage, and connects a socket to a public address to learn its own.
OFFLINE = {
    **dict.fromkeys(("HF_HUB_OFFLINE", "VLLM_NO_USAGE_STATS", "VLLM_DO_NOT_TRACK", "DO_NOT_TRACK"), "1"),
    **dict.fromkeys(("VLLM_HOST_IP", "VLLM_LOOPBACK_IP", "MASTER_ADDR"), "127.0.0.1"),
    **dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), "lo"),
}
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
TOKENS = torch.arange(3, 19)
CLOSE = 0.012  # float16 gives up to 0.009, most of it through the router


@contextmanager
def registered(cache):
    """vLLM, offline and with the plug-in."""
    settings = OFFLINE | {"VLLM_CACHE_ROOT": str(cache)} | ({"VLLM_TARGET_DEVICE": "cpu"} if DEVICE == "cpu" else {})
    # On a CPU with these instructions vLLM would call kernels that its wheel, which is for CUDA, does not have.
    lacking = {f"_is_{name}_supported": lambda: False for name in ("avx512_bf16", "amx_tile")}
    with mock.patch.dict(os.environ, settings), mock.patch.multiple(torch.cpu, **lacking):
        from fp4tune.integrations.vllm import register

        register()
        yield


def engine_config(folder, **arguments):
    from vllm import EngineArgs
    from vllm.platforms import current_platform

    defaults = {"quantization": "fp4tune", "skip_tokenizer_init": True, "enforce_eager": True}
    defaults |= {"max_model_len": 8, "max_num_batched_tokens": 8, "max_num_seqs": 2}  # fewer than TOKENS
    defaults |= {"compilation_config": {"custom_ops": ["none"]}, "distributed_executor_backend": "mp"}
    defaults |= {"attention_backend": "TRITON_ATTN"} if DEVICE == "cuda" else {}
    with (
        mock.patch.object(type(current_platform), "device_count", return_value=8, create=True),
        mock.patch.object(type(current_platform), "check_and_update_config"),  # which prepares for an engine
        mock.patch("vllm.model_executor.models.registry._run_in_subprocess", lambda inspect: inspect()),
    ):
        return EngineArgs(str(folder), **defaults | arguments).create_engine_config()


class Rank:
    def __init__(self, folder, index=0, **arguments):
        from vllm.model_executor.layers.rotary_embedding import _ROPE_DICT
        from vllm.model_executor.model_loader import get_model

        _ROPE_DICT.clear()  # a process's models share these modules, and a reload that fails leaves them empty
        self.config, self.index = engine_config(folder, **arguments), index
        with self.active():
            self.model = get_model(vllm_config=self.config)

    @contextmanager
    def active(self, all_reduce=None):
        from vllm.config import set_current_vllm_config
        from vllm.distributed import parallel_state

        def group(size=1, index=0):
            more = {"is_first_rank": index == 0, "is_last_rank": index == size - 1}
            more["device_group"] = SimpleNamespace(size=lambda: size, rank=lambda: index)
            return SimpleNamespace(world_size=size, rank_in_group=index, rank=index, all_reduce=all_reduce, **more)

        ranks = group(self.config.parallel_config.tensor_parallel_size, self.index)
        groups = {"_TP": ranks, "_EP": ranks, **{name: group() for name in ("_PP", "_DP", "_PCP", "_DCP")}}
        with ExitStack() as stack:
            stack.enter_context(mock.patch.multiple(parallel_state, **groups))
            stack.enter_context(set_current_vllm_config(self.config))
            stack.enter_context(mock.patch("gc.collect"))  # which takes longer than loading
            stack.enter_context(mock.patch("vllm.model_executor.layers.attention.Attention.forward", _attention))
            if DEVICE == "cpu":
                stack.enter_context(mock.patch("torch.accelerator.empty_cache"))
                stack.enter_context(mock.patch("vllm._custom_ops.topk_softmax", _topk_softmax))
                stack.enter_context(mock.patch.multiple(_FLOAT_EXPERTS, **_ON_CPU))
            yield

    def reload(self, folder):
        """As a worker's `reload_weights` does."""
        from vllm.model_executor.model_loader.reload import finish_reload, start_reload

        with self.active():
            start_reload(self.model)
            self.model.load_weights(load_file(folder / "model.safetensors").items())
            finish_reload(self.model, self.config.model_config, torch.device(DEVICE))

    def forward(self, embeddings, all_reduce=None):
        from vllm.forward_context import set_forward_context

        x, positions = embeddings.to(DEVICE, self.config.model_config.dtype), torch.arange(len(embeddings))
        with self.active(all_reduce), set_forward_context(None, self.config), torch.inference_mode():
            ids = torch.zeros_like(positions).to(DEVICE) if "ert" in type(self.model).__name__ else None  # BERT's types
            return self.model(ids, positions.to(DEVICE), inputs_embeds=x).float().cpu()


def _attention(layer, query, key, value, *_, **__):
    q, k, v = (each.float().unflatten(1, (-1, layer.head_size)).transpose(0, 1) for each in (query, key, value))
    k, v = (each.repeat_interleave(len(q) // len(k), 0) for each in (k, v))
    scores = q @ k.mT * layer.impl.scale
    if layer.attn_type == "decoder":
        scores += q.new_full((len(query),) * 2, -torch.inf).triu(1)
    if (sinks := getattr(layer.impl, "sinks", None)) is not None:
        scores = torch.cat([scores, sinks.float()[:, None, None].expand(-1, len(query), 1)], -1)
    return (scores.softmax(-1)[..., : len(query)] @ v).transpose(0, 1).flatten(1).to(query.dtype)


def _topk_softmax(weights, ids, _, logits, renormalize=False, *__, **___):
    chosen = logits.float().softmax(-1).topk(ids.shape[1])
    weights.copy_(chosen.values / chosen.values.sum(-1, keepdim=True) if renormalize else chosen.values)
    ids.copy_(chosen.indices)


def _float_experts(method, layer, x, topk_weights, topk_ids, *_, **__):
    gate, up = torch.einsum("tk,tenk->ten", x.float(), layer.w13_weight[topk_ids].float()).chunk(2, -1)
    curve = {"silu": torch.nn.SiLU(), "gelu_tanh": torch.nn.GELU("tanh")}[layer.activation.value]
    y = torch.einsum("ten,tekn,te->tk", curve(gate) * up, layer.w2_weight[topk_ids].float(), topk_weights.float())
    return y.to(x.dtype)


_FLOAT_EXPERTS = "vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method.UnquantizedFusedMoEMethod"
_ON_CPU = {"apply": _float_experts, "is_monolithic": False, "process_weights_after_loading": lambda *_: None}


def hidden_states(ranks, embeddings):
    """The last hidden states. The ranks run in turn, again and again, and each round settles one more sum."""
    sums = []
    while True:
        shares = []
        for rank in ranks:
            shares.append(own := [])

            def all_reduce(x, own=own):
                own.append(x.clone())
                return sums[len(own) - 1].clone() if len(own) <= len(sums) else x

            result = rank.forward(embeddings, all_reduce)
        if len(sums) == len(shares[0]):
            return result
        terms = [own[len(sums)] for own in shares]
        sums.append(sum(term.float() for term in terms).to(terms[0].dtype))


def ranks_of(folder, size=1, **arguments):
    return [Rank(folder, index, tensor_parallel_size=size, **arguments) for index in range(size)]


def error_of(ranks, reference):
    """The relative error of the last hidden state, for the token where it is largest."""
    embeddings = reference.get_input_embeddings()(TOKENS)
    expected = reference.model(inputs_embeds=embeddings[None]).last_hidden_state[0]
    return float(((hidden_states(ranks, embeddings) - expected).norm(dim=1) / expected.norm(dim=1)).max())


def methods(rank):
    found = (getattr(module, "quant_method", None) for module in rank.model.modules())
    return [method for method in found if type(method).__name__.startswith("Fp4tune")]


def edit_tensors(folder, change):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save_file(tensors, folder / "model.safetensors")
