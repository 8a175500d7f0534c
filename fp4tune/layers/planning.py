"""A checkpoint's launches as the names of its layers tell them, so that no host need be installed."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch

from fp4tune.checkpoints.checkpoint import Checkpoint
from fp4tune.checkpoints.layer import Layer, Summary
from fp4tune.checkpoints.locating import Location
from fp4tune.checkpoints.plan import CheckpointPlan, plan_checkpoint
from fp4tune.checkpoints.stacks import expert_role
from fp4tune.codegen.operands import ELEMENTS
from fp4tune.formats.layout import Layout
from fp4tune.formats.variants import common_variant
from fp4tune.integers import ceil_div, round_up
from fp4tune.layers.act_order import share_of
from fp4tune.layers.fuse import GATE_UP, QKV, SIDE_BY_SIDE, can_activate, runs_of
from fp4tune.layers.shard import ALONG_K, Columns, shard, unit_of
from fp4tune.layers.workload import LayerLaunch, Use, uses_of

_META = torch.device("meta")
_FUSED_WITH = {name: names for names in SIDE_BY_SIDE for name in names}
_TOP_SETTINGS = ("num_experts_per_tok", "num_experts_per_token", "top_k_experts", "moe_topk")
_VOCABULARY_STEP = 64  # to which a server pads the rows of lm_head
# In these the SiLU is known to join gate and up. In other models the server's code decides, so both forms are listed.
_WITH_PLAIN_MLPS = ("llama", "mistral", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe")
_ACTIVATIONS = {"silu": "silu", "swish": "silu", "gelu_pytorch_tanh": "gelu_tanh", "relu2": "relu2"}
_ACTIVATIONS |= {"situ": "situ", "swigluoai": "gpt_oss"}


def activation_dtype(checkpoint: Checkpoint, given: torch.dtype | str | None, *, on_gpu: bool) -> str:
    allowed = [name for name in ELEMENTS if name != "float32" or not on_gpu]
    if given in (None, "auto"):
        stated = checkpoint.setting("dtype") or checkpoint.setting("torch_dtype")
        return str(stated) if stated in allowed else "bfloat16"
    if (name := str(given).removeprefix("torch.")) not in allowed:
        raise ValueError(f"dtype must be {' or '.join(allowed)}{' on a GPU' * on_gpu}, not {given}")
    return name


def module_launches(checkpoint: Checkpoint, plan: CheckpointPlan) -> Iterator[LayerLaunch]:
    """Those of a torch model whose code is unknown. q, k and v, and gate and up, are one launch if they can be."""
    done: set[Layer] = set()
    for name, layer in plan.layers.items():
        if layer.experts:
            layer.refuse("it is a stack of experts, and only the model's code tells how they are called")
        if layer in done:
            continue
        leaf, family, parts = name.rpartition(".")[2], "linear", [layer]
        names = [name.removesuffix(leaf) + each for each in _FUSED_WITH.get(leaf, ())]
        found = [plan.layers[each] for each in names if each in plan.layers]
        if leaf in QKV and len(found) == len(QKV) and len(runs_of(found)) == 1:
            parts = found
        elif leaf in GATE_UP and len(found) == 2 and _has_silu(checkpoint) and can_activate(*found):
            has_bias = any((bias := each.bias()) is not None and bias.any() for each in found)
            family, parts = (family, parts) if has_bias else ("swiglu", found)
        done.update(parts)
        layouts = {each.name or "layer": each.layout for each in parts}
        yield LayerLaunch(family, layouts, _META, act_order=layer.order is not None)


def _has_silu(checkpoint: Checkpoint) -> bool:
    return _ACTIVATIONS.get(checkpoint.setting("hidden_activation") or checkpoint.setting("hidden_act")) == "silu"


def workload(
    source: Location,
    tokens: Sequence[int],
    tp: int = 1,
    dtype: str | None = None,
    *,
    expert_parallel: bool = False,
    ignore_settings: Sequence[str] | None = None,
    compute: str | None = None,
) -> list[Use]:
    """The distinct problems of a server's `tp` ranks, by token count. `compute` overrides the layers' calibration."""
    checkpoint = Checkpoint(source, ignore_settings=ignore_settings)
    dtype = dtype or activation_dtype(checkpoint, None, on_gpu=True)
    return uses_of(_launches(checkpoint, tp, expert_parallel), tokens, dtype, compute)


def _launches(checkpoint: Checkpoint, tp: int, expert_parallel: bool) -> Iterator[LayerLaunch]:
    dense: dict[tuple[str, tuple[str, ...]], dict[str, Layer]] = defaultdict(dict)
    experts: dict[str, dict[str, list[Layer]]] = defaultdict(lambda: defaultdict(list))
    for name, layer in plan_checkpoint(checkpoint).layers.items():
        parent, _, leaf = name.rpartition(".")
        if place := expert_role(layer):
            experts[place[0]][place[1]] += layer.matrices()
        elif leaf == "lm_head":
            padded = replace(layer.layout, n=round_up(layer.layout.n, _VOCABULARY_STEP), compute=layer.compute)
            yield shard(LayerLaunch("linear", {name: padded}, _META), checkpoint, tp)
        elif leaf != "embed_tokens":
            dense[parent, _FUSED_WITH.get(leaf, (leaf,))][leaf] = layer
    for (_, order), layers in dense.items():
        parts = {leaf: layers[leaf] for leaf in order if leaf in layers}
        yield from (each.allowing(next(iter(parts.values())).compute) for each in _dense(checkpoint, parts, tp))
    for roles in experts.values():
        yield from _experts(checkpoint, roles, tp, expert_parallel)


def _dense(checkpoint: Checkpoint, layers: dict[str, Layer], tp: int) -> Iterator[LayerLaunch]:
    """The launches of the layers, by the last parts of their names, that a server holds as one."""
    stored, names = list(layers.values()), [layer.name for layer in layers.values()]
    if tp > 1 and ALONG_K.fullmatch(next(iter(layers))):
        yield from (LayerLaunch("linear", {names[0]: layout}, _META) for layout in _along_k(stored[0], tp))
        return
    layouts = common_variant(layer.layout for layer in stored)
    parts = [Summary(layout, layer.order, layer.global_scale) for layout, layer in zip(layouts, stored, strict=True)]
    is_mlp = tuple(layers) in (GATE_UP, ("gate_up_proj",)) and _has_silu(checkpoint)
    if is_mlp and not checkpoint.setting("mlp_bias") and can_activate(parts[0], parts[-1]):
        half = replace(layouts[0], n=sum(layout.n for layout in layouts) // 2)
        yield shard(LayerLaunch("swiglu", dict.fromkeys(names, half), _META), checkpoint, tp)
        if checkpoint.setting("model_type") in _WITH_PLAIN_MLPS:
            return
    for run in runs_of(parts):
        yield shard(LayerLaunch("linear", dict(zip(names[run], layouts[run], strict=True)), _META), checkpoint, tp)


def _along_k(layer: Layer, tp: int) -> dict[Layout, None]:
    """The distinct layouts of the ranks, which differ only with act-order."""
    layout = layer.layout
    if layout.k % (8 * tp):
        raise ValueError(f"cannot divide the {layout.k} columns of {layer.name} among {tp} ranks")
    ranks = [Columns(first, layout.k // tp, layout.k) for first in range(0, layout.k, layout.k // tp)]
    if layer.order is None:
        return {replace(_regrouped(layout, ranks[0]), k=ranks[0].size): None}
    permutation = torch.frombuffer(bytearray(layer.order), dtype=torch.int64)
    shares = (share_of(permutation, layout.group_size, columns) for columns in ranks)
    return dict.fromkeys(replace(layout, k=len(share.stored), group_size=share.group_size) for share in shares)


def _regrouped(layout: Layout, columns: Columns) -> Layout:
    if layout.format != "int4" or not layout.group_size:
        return layout
    return replace(layout, group_size=unit_of(layout.group_size, columns))


def _experts(
    checkpoint: Checkpoint, roles: dict[str, list[Layer]], tp: int, expert_parallel: bool
) -> Iterator[LayerLaunch]:
    down, setting = roles["down"], checkpoint.setting
    is_gpt_oss, gated = setting("model_type") == "gpt_oss", "gate" in roles or "gate_up" in roles
    stated = setting("mlp_hidden_act") or setting("hidden_activation") or setting("hidden_act") or "silu"
    activation = "gpt_oss" if is_gpt_oss or setting("swiglu_alpha") == 1.702 else _ACTIVATIONS.get(stated)
    if activation == "silu" and setting("swiglu_limit"):
        activation = "clamped_silu"
    top = next(filter(None, map(setting, _TOP_SETTINGS)), None)
    if not down or not activation or not top:
        name = next(layer.name for layers in roles.values() for layer in layers)
        raise ValueError(f"cannot tell how the experts of {name} are called: give their shape to `fp4tune search`")
    (hidden, width), ranks = down[0].shape, 1 if expert_parallel else tp
    if width % ranks:
        raise ValueError(f"cannot divide the {width} columns of {down[0].name} among {tp} ranks")
    size = round_up(ceil_div(width, ranks), 32) if is_gpt_oss else width // ranks
    layers = [layer for each in roles.values() for layer in each]
    # Reading every expert's zero points takes long, and most checkpoints have none.
    zero_points = any(layer.planned_layout.zero_points and layer.layout.zero_points for layer in layers)
    up = next(layer for role in ("up", "gate_up") for layer in roles.get(role, ())).planned_layout
    layout = replace(_regrouped(up, Columns(0, size, ranks * size)), n=size, k=hidden, zero_points=zero_points)
    for count in {len(down) // tp, ceil_div(len(down), tp)} - {0} if expert_parallel else {len(down)}:
        stack = replace(layout, experts=count, compute=down[0].compute)
        yield LayerLaunch("moe", {"experts": stack}, _META, top, activation, gated)
