"""The problems that vLLM launches for a checkpoint. They follow from the layers' names, so vLLM need not be here."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby

import torch

from fp4tune.checkpoints.checkpoint import Checkpoint
from fp4tune.checkpoints.layer import Layer
from fp4tune.checkpoints.locating import Location
from fp4tune.checkpoints.plan import plan_checkpoint
from fp4tune.checkpoints.stacks import expert_role
from fp4tune.formats.layout import Layout
from fp4tune.integers import ceil_div, round_up
from fp4tune.integrations.torch.fusing import SIDE_BY_SIDE
from fp4tune.integrations.torch.launches import LayerLaunch, Use, uses_of
from fp4tune.integrations.transformers import tensor_parallel
from fp4tune.integrations.transformers.loading import activation_dtype
from fp4tune.integrations.vllm.act_order import share_of
from fp4tune.integrations.vllm.schemes import Columns, unit_of

_META = torch.device("meta")
_FUSED_WITH = {name: names for names in SIDE_BY_SIDE for name in names}
_LEFT_TO_VLLM = ("lm_head", "embed_tokens")
# In these the SiLU is known to join gate and up. In other models that depends on vLLM's code, so both forms are listed.
_WITH_PLAIN_MLPS = ("llama", "mistral", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe")
_ACTIVATIONS = {"silu": "silu", "swish": "silu", "gelu_pytorch_tanh": "gelu_tanh", "relu2": "relu2"}


def workload(
    source: Location,
    tokens: Sequence[int],
    tp: int = 1,
    dtype: str | None = None,
    *,
    expert_parallel: bool = False,
    ignore_settings: Sequence[str] | None = None,
) -> list[Use]:
    """The distinct problems of `tp` ranks, by token count."""
    checkpoint = Checkpoint(source, ignore_settings=ignore_settings)
    dtype = dtype or activation_dtype(checkpoint, None, on_gpu=True)
    return uses_of(_launches(checkpoint, tp, expert_parallel), tokens, dtype)


def _launches(checkpoint: Checkpoint, tp: int, expert_parallel: bool) -> Iterator[tuple[str, LayerLaunch]]:
    dense: dict[tuple[str, tuple[str, ...]], dict[str, Layer]] = defaultdict(dict)
    experts: dict[str, dict[str, list[Layer]]] = defaultdict(lambda: defaultdict(list))
    for name, layer in plan_checkpoint(checkpoint).layers.items():
        parent, _, leaf = name.rpartition(".")
        if place := expert_role(layer):
            experts[place[0]][place[1]] += layer.matrices()
        elif leaf not in _LEFT_TO_VLLM:
            dense[parent, _FUSED_WITH.get(leaf, (leaf,))][leaf] = layer
    for (_, order), layers in dense.items():
        parts = {leaf: layers[leaf] for leaf in order if leaf in layers}
        if can_activate := _can_activate(checkpoint, parts):
            yield "+".join(parts), tensor_parallel.shard(_swiglu(parts), checkpoint, tp)
        if not can_activate or checkpoint.setting("model_type") not in _WITH_PLAIN_MLPS:
            yield from _dense(checkpoint, parts, tp)
    for roles in experts.values():
        for launch in _experts(checkpoint, roles, tp, expert_parallel):
            yield "experts", launch


def _can_activate(checkpoint: Checkpoint, parts: dict[str, Layer]) -> bool:
    """Whether these are gate and up, and their weights allow the SiLU in their launch."""
    stated = checkpoint.setting("hidden_activation") or checkpoint.setting("hidden_act")
    is_mlp = tuple(parts) in (("gate_proj", "up_proj"), ("gate_up_proj",)) and _ACTIVATIONS.get(stated) == "silu"
    has_bias = checkpoint.setting("mlp_bias")
    return is_mlp and not has_bias and len({layer.order for layer in parts.values()}) == 1


def _swiglu(parts: dict[str, Layer]) -> LayerLaunch:
    zero_points, layers = any(layer.layout.zero_points for layer in parts.values()), parts.values()
    rows = sum(layer.layout.n for layer in layers) // 2
    layouts = {each.name: replace(each.layout, n=rows, zero_points=zero_points) for each in layers}
    return LayerLaunch("swiglu", layouts, _META)


def _dense(checkpoint: Checkpoint, parts: dict[str, Layer], tp: int) -> Iterator[tuple[str, LayerLaunch]]:
    """A launch for each run of parts that agree in their global scale and in the order of their columns."""
    zero_points = any(layer.layout.zero_points for layer in parts.values())
    for _, group in groupby(parts, lambda leaf: (parts[leaf].global_scale, parts[leaf].order)):
        leaves = list(group)
        layouts = {parts[leaf].name: replace(parts[leaf].layout, zero_points=zero_points) for leaf in leaves}
        if tp > 1 and tensor_parallel.is_divided_along_k(leaves[0]):
            for layout in _along_k(parts[leaves[0]], tp):
                yield leaves[0], LayerLaunch("linear", {"": layout}, _META)
        else:
            yield "+".join(leaves), tensor_parallel.shard(LayerLaunch("linear", layouts, _META), checkpoint, tp)


def _along_k(layer: Layer, tp: int) -> dict[Layout, None]:
    """The distinct layouts of the ranks, which differ only with act-order."""
    layout = layer.layout
    if layout.k % (8 * tp):
        raise ValueError(f"cannot divide the {layout.k} columns of {layer.name} among {tp} ranks")
    ranks = [Columns(first, layout.k // tp, layout.k) for first in range(0, layout.k, layout.k // tp)]
    if not isinstance(layer.order, bytes):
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
    activation = "gpt_oss" if is_gpt_oss else _ACTIVATIONS.get(stated)
    if activation == "silu" and setting("swiglu_limit"):
        activation = "clamped_silu"
    top = setting("num_experts_per_tok") or setting("top_k_experts") or setting("moe_topk")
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
    options = {"activation": activation, "gated": "yes" if gated else "no"}
    for count in {len(down) // tp, ceil_div(len(down), tp)} - {0} if expert_parallel else {len(down)}:
        yield LayerLaunch("moe", {"": replace(layout, experts=count)}, _META, top, options)
