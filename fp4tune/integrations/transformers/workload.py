"""The problems that a checkpoint's model launches, worked out from its headers."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from fp4tune.checkpoints.checkpoint import Checkpoint, Source
from fp4tune.checkpoints.reading import Layer, find_layers
from fp4tune.codegen.problem import Problem
from fp4tune.families import get_family
from fp4tune.formats.layout import Layout
from fp4tune.integrations.torch.converting import by_parent
from fp4tune.integrations.torch.fusing import MLP, QKV
from fp4tune.integrations.transformers.loading import activation_dtype

# How tensor parallelism divides a layer: along k, along n, or not at all.
_ALONG_K = re.compile(r"o_proj|out_proj|down_proj|dense|dense_4h_to_h|fc2|c_proj|w2|wo")
_ALONG_N = re.compile(
    r"([qkv]|q_b|kv_b|qkv|gate|up|gate_up)_proj|query_key_value|dense_h_to_4h|fc1|c_fc|w[13qkv]|lm_head"
)
_WHOLE = re.compile(r"q_a_proj|kv_a_proj_with_mqa|gate|router|shared_expert_gate")


@dataclass(frozen=True)
class Use:
    """A problem, and how often one forward pass launches it."""

    problem: Problem
    layers: tuple[str, ...]  # the last parts of their names, joined by + where they are one launch
    calls: int


def workload(source: Source, tokens: Sequence[int], tp: int = 1, dtype: str | None = None) -> list[Use]:
    """The distinct problems of one of `tp` ranks, by token count."""
    checkpoint = Checkpoint(source)
    dtype = dtype or activation_dtype(checkpoint, None, on_gpu=True)
    launches = Counter(_launches(checkpoint, tp))
    found: dict[Problem, dict[tuple[str, Layout], int]] = defaultdict(dict)
    for m in sorted(tokens):
        for (label, family, layout), calls in launches.items():
            problem = get_family(family).problem((m, layout.n, layout.k), dtype=dtype, **layout.variant)
            found[problem][label, layout] = calls  # token counts that share a problem count once
    return [Use(problem, tuple(name for name, _ in uses), sum(uses.values())) for problem, uses in found.items()]


def _launches(checkpoint: Checkpoint, tp: int) -> Iterator[tuple[str, str, Layout]]:
    """A label, a family and a weight's layout for each launch, fused as `load_model` fuses them."""
    layers = find_layers(checkpoint)
    is_silu = (checkpoint.setting("hidden_activation") or checkpoint.setting("hidden_act")) in ("silu", "swish")
    for parent, children in by_parent(layers).items():
        names = {child: f"{parent}.{child}".lstrip(".") for child in children}
        here = {child: layers[name] for child, name in names.items()}
        shards = {child: _shard(checkpoint, name, layers[name].layout, tp) for child, name in names.items()}
        if set(QKV) <= set(here) and _stack([here[name] for name in QKV]):
            parts = [shards.pop(name) for name in QKV]
            yield "+".join(QKV), "linear", replace(parts[0], n=sum(part.n for part in parts))
        if is_silu and set(MLP[:2]) <= set(here) and _gate(*(here[name] for name in MLP[:2])):
            gate, _ = (shards.pop(name) for name in MLP[:2])
            yield "+".join(MLP[:2]), "swiglu", gate
        yield from ((child, "linear", layout) for child, layout in shards.items())


def _stack(layers: list[Layer]) -> bool:
    return len({(replace(each.layout, n=0), each.order, each.global_scale) for each in layers}) == 1


def _gate(gate: Layer, up: Layer) -> bool:
    biased = any(bias is not None and bias.any() for bias in (gate.bias(), up.bias()))
    return (gate.layout, gate.order) == (up.layout, up.order) and not biased


def _shard(checkpoint: Checkpoint, name: str, layout: Layout, tp: int) -> Layout:
    child = name.rpartition(".")[2]
    if tp == 1 or _WHOLE.fullmatch(child):
        return layout
    refusal = f"cannot divide {name} ({layout.n}x{layout.k}) among {tp} ranks"
    if _ALONG_K.fullmatch(child):
        if layout.k % (tp * (unit := layout.group_size or 8)):
            raise ValueError(f"{refusal}: each needs a multiple of {unit} columns")
        return replace(layout, k=layout.k // tp)
    if not _ALONG_N.fullmatch(child):
        raise ValueError(f"{refusal}: its name does not tell along which side. Give its shape to `fp4tune search`")
    heads = checkpoint.setting("num_attention_heads")
    kv_heads = checkpoint.setting("num_key_value_heads") or heads
    if heads and child in (*QKV, "qkv_proj"):
        if heads % tp or (kv_heads % tp and tp % kv_heads):
            raise ValueError(f"{refusal}: the model has {heads} heads, and {kv_heads} for keys and values")
        queries, others = {"q_proj": (1, 0), "qkv_proj": (1, 2)}.get(child, (0, 1))
        head_size = layout.n // (queries * heads + others * kv_heads)
        # With more ranks than heads of keys and values, each rank gets a copy of one.
        return replace(layout, n=head_size * (queries * heads // tp + others * max(1, kv_heads // tp)))
    if layout.n % tp:
        raise ValueError(f"{refusal}: its rows do not divide evenly")
    return replace(layout, n=layout.n // tp)
