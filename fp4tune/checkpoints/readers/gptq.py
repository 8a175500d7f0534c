"""GPTQ, as AutoGPTQ, GPTQModel and transformers write it: integers packed along k."""

from typing import Any

import torch
from torch import Tensor

from fp4tune.checkpoints.checkpoint import FLOATS
from fp4tune.checkpoints.integers import Integers, checked_bits, column_groups, group_count, parse_integers, unpack
from fp4tune.checkpoints.parsed import CheckpointReader, Parsed
from fp4tune.checkpoints.settings import COMMON, Keys, known, refused
from fp4tune.checkpoints.storage import Storage, StoredTensor
from fp4tune.checkpoints.tensors import LayerTensors, as_bytes
from fp4tune.integers import ceil_div

# How the weights were calibrated and rounded, which leaves the meaning of the tensors as it is.
_CALIBRATION = known(
    "meta damp_percent damp_auto_increment true_sequential act_group_aware mse gptaq foem v2 v2_alpha hessian fallback "
    "failsafe dataset tokenizer batch_size pad_token_id model_seqlen cache_block_outputs block_name_to_quantize "
    "module_name_preceding_first_block modules_in_block_to_quantize lm_head model_name_or_path model_file_base_name "
    "device pack_impl smooth smoother preprocessors gptaq_alpha v2_memory_device mock_quantization offload_to_disk "
    "offload_to_disk_path parallel_packing"
)
# AutoRound adds its own settings to the GPTQ and AWQ configs that it exports. Those named act_ and static_ are for
# activations and the KV cache, which stay in 16 bits.
AUTO_ROUND = known(
    "autoround_version amp batch_size dataset enable_minmax_tuning enable_norm_bias_tuning enable_quanted_input "
    "enable_alg_ext enable_torch_compile gradient_accumulate_steps iters lr minmax_lr low_gpu_mem_usage nsamples "
    "n_samples seqlen scale_dtype train_bs data_type quant_block_list to_quant_block_names block_name_to_quantize "
    "regex_config act_bits act_data_type act_dynamic act_group_size act_sym static_kv_dtype static_kv_granularity "
    "static_attention_dtype static_attention_granularity supported_types use_quant_input ignored_layers"
) | dict.fromkeys(("super_bits", "super_group_size"), refused("quantizes the scales again, which is not supported"))
# Which kernels another runtime should choose.
_RUNTIME = known(
    "backend use_cuda_fp16 use_exllama disable_exllama exllama_config max_input_length do_fuse fuse_max_seq_len "
    "modules_to_fuse activation runtime_format"
)
_OF_A_LAYER: Keys = {
    **COMMON,
    **_CALIBRATION,
    **AUTO_ROUND,
    **_RUNTIME,
    **known("bits w_bit wbits group_size q_group_size sym desc_act static_groups method format checkpoint_format"),
    **known("pack_dtype is_marlin_format version zero_point pack_method"),
    "awq_gemm_checkpoint": refused("says that its tensors are AWQ's, not GPTQ's"),
}
SETTINGS: Keys = {**_OF_A_LAYER, "dynamic": {"*": _OF_A_LAYER}}  # AWQ's too, since its writers are much the same


def layer_settings(stored: LayerTensors) -> dict[str, Any]:
    """The config, with the first of GPTQModel's `dynamic` overrides that matches the layer."""
    for pattern, overrides in stored.config.get("dynamic", {}).items():
        if not pattern.startswith("-:") and stored.matches(pattern.removeprefix("+:")):
            return stored.config | overrides
    return stored.config


def packing_of(stored: LayerTensors, config: dict[str, Any], readable: tuple[str, ...], *more: str) -> str:
    """The one packing that the config's several keys name. The first readable one is the default."""
    packings = {str(config[key]).lower() for key in ("checkpoint_format", "format") if key in config} | set(more)
    packings |= {"marlin"} if config.get("is_marlin_format") else set()
    if odd := packings - set(readable):
        stored.refuse(f"it is packed for {min(odd)}, and only {' and '.join(readable)} can be read")
    if len(packings) > 1:
        stored.refuse("its config calls it both gptq and gptq_v2, whose zero points differ")
    return packings.pop() if packings else readable[0]


def bits_and_group_size(stored: LayerTensors, config: dict[str, Any]) -> tuple[int, Any]:
    bits = checked_bits(stored, next((config[key] for key in ("bits", "w_bit", "wbits") if key in config), 4))
    if "group_size" not in config and "q_group_size" not in config:
        stored.refuse("its config has no group_size")
    return bits, config.get("group_size", config.get("q_group_size"))


def parse_gptq(stored: LayerTensors, config: dict[str, Any], *, is_v2: bool) -> Parsed:
    bits, size = bits_and_group_size(stored, config)
    words, n = stored.require("qweight", ["I32"], None, None)
    k, symmetric = words * 32 // bits, bool(config.get("sym"))
    groups = group_count(stored, k, size)
    if bits != 4 and stored.header("scales").shape != (groups, n):
        stored.refuse(f"its config says {bits}-bit weights, but the shapes of qweight and scales disagree")
    stored.require("scales", FLOATS, groups, n)
    if "qzeros" in stored.parts or not symmetric:
        stored.require("qzeros", ["I32"], groups, ceil_div(n * bits, 32))

    def zero_points() -> Tensor | None:
        if "qzeros" not in stored.parts:
            return None
        packed, largest = stored.tensor("qzeros"), (1 << bits) - 1
        fields = unpack(packed, bits)[:, :n]
        if symmetric:  # the zero point is the middle of the range, whichever version the file is labelled with
            middle = 1 << bits - 1
            if not (bool((fields == middle).all()) or bool((fields == middle - 1).all())):
                stored.refuse(f"its config says sym, but its zero points are not {middle}")
            return None
        if is_v2:
            return fields.T
        if "gptqmodel" not in str(config.get("meta")) and _overwritten(unpack(packed, bits), bits):
            stored.refuse(
                "it is GPTQ v1 with zero points of 0, and AutoGPTQ overwrote their neighbours when it packed them. "
                "Quantize the model again with GPTQModel, or with sym=True"
            )
        # Version 1 subtracts 0x11111111 from each whole word, so a zero point of 0 borrows from its neighbour.
        return unpack((packed.long() + 0xFFFFFFFF // largest).int(), bits)[:, :n].T

    def codes(rows: slice, device: torch.device) -> Tensor:
        return as_bytes(stored.tensor("qweight")[:, rows].to(device).T)

    reordered = bool(config.get("desc_act")) and not config.get("static_groups") and groups > 1
    found = Integers(
        shape=(n, k),
        bits=bits,
        group_size=size,
        codes=codes,
        scale_dtype=stored.header("scales").dtype,
        scales=lambda: stored.finite("scales").T,
        zero_points=zero_points,
        symmetric=symmetric,
        g_idx=column_groups(stored, "g_idx", k, required=reordered),
    )
    return parse_integers(stored, found)


def _overwritten(fields: Tensor, bits: int) -> bool:
    """Whether version 1 zero points look as AutoGPTQ left them: after a field of all ones, its word has only those.

    GPTQModel stores all ones for a zero point of 0 too, but keeps the later fields.
    """
    ones = (fields == (1 << bits) - 1).unflatten(1, (-1, 32 // bits))
    earlier, later = ones[..., :-1], ones[..., 1:]
    return bool(earlier.any()) and not bool((earlier & ~later).any())


def _parse(stored: LayerTensors) -> Parsed:
    config = layer_settings(stored)
    return parse_gptq(stored, config, is_v2=packing_of(stored, config, ("gptq", "gptq_v2")) == "gptq_v2")


STORAGE = Storage(
    StoredTensor("qweight", torch.int32, row_axis=1, columns=8),
    StoredTensor("scales", torch.float32, row_axis=1),
    StoredTensor("qzeros", torch.int32, row_axis=1, rows=8),
    g_idx="g_idx",
    config=lambda size, symmetric, act_order: {"group_size": size, "sym": symmetric, "desc_act": act_order},
)
READER = CheckpointReader(("gptq",), ("qweight",), SETTINGS, _parse, storage={"int4": STORAGE})
