"""The part of a launch that falls to one rank under tensor parallelism, divided as servers divide it."""

import math
import re
from dataclasses import replace
from typing import NamedTuple

from fp4tune.checkpoints.checkpoint import Checkpoint
from fp4tune.formats import get_format
from fp4tune.formats.layout import Layout
from fp4tune.layers.fuse import QKV
from fp4tune.layers.workload import LayerLaunch

# How a layer is divided, by the last part of its name: along k, along n, or not at all.
ALONG_K = re.compile(r"(o|out|down|c)_proj|down|proj|dense|dense_4h_to_h|(linear_)?fc2|w2|wo|output_linear")
_ALONG_N = re.compile(
    r"([qkv]|q_b|kv_b|qkv|gate|up|gate_up)_proj|in_proj(_\w+)?|qkv|query_key_value|c_attn|dense_h_to_4h|(linear_)?fc1"
    r"|c_fc|w[13qkv]|input_linear|lm_head|(gate|up)\.\d+"
)
_WHOLE = re.compile(r"q_a_proj|kv_a_proj_with_mqa|gate|router|shared_expert_gate")


class Columns(NamedTuple):
    """The columns of a matrix that one rank has under tensor parallelism."""

    first: int
    size: int
    whole: int

    @classmethod
    def all(cls, size: int) -> "Columns":
        return cls(0, size, size)


def unit_of(group_size: int, columns: Columns) -> int:
    """The size of the groups into which a rank's columns divide, so that each lies within a group of the whole."""
    if group_size == -1:
        return -1
    return math.gcd(group_size, 128, *([columns.size] if columns.size < columns.whole else []))


def shard(launch: LayerLaunch, checkpoint: Checkpoint, tp: int) -> LayerLaunch:
    if tp == 1:
        return launch
    return replace(launch, layers={name: _shard(checkpoint, name, each, tp) for name, each in launch.layers.items()})


def _shard(checkpoint: Checkpoint, name: str, layout: Layout, tp: int) -> Layout:
    *_, parent, child = ["", *name.split(".")]
    if child.isdigit():  # one of several experts that run one by one
        child = "down" if parent == "down" else f"{parent}.{child}"
    refusal = f"cannot divide {name} ({'x'.join(map(str, layout.shape))}) among {tp} ranks"
    unit = layout.group_size or get_format(layout.format).k_multiple
    if layout.experts:  # every rank has a part of every expert, and gate's and up's n is down's k
        if layout.n % (tp * unit):
            raise ValueError(f"{refusal}: each needs a multiple of {unit} of an expert's width")
        return replace(layout, n=layout.n // tp)
    if _WHOLE.fullmatch(child):
        return layout
    if ALONG_K.fullmatch(child):
        if layout.k % (tp * unit):
            raise ValueError(f"{refusal}: each needs a multiple of {unit} columns")
        return replace(layout, k=layout.k // tp)
    if not _ALONG_N.fullmatch(child):
        raise ValueError(f"{refusal}: its name does not tell along which side. Give its shape to `fp4tune search`")
    heads = checkpoint.setting("num_attention_heads")
    kv_heads = checkpoint.setting("num_key_value_heads") or heads
    if heads and child in (*QKV, "qkv_proj") and not re.search("vision|visual|audio", name):
        if heads % tp or (kv_heads % tp and tp % kv_heads):
            raise ValueError(f"{refusal}: the model has {heads} heads, and {kv_heads} for keys and values")
        queries, others = {"q_proj": (1, 0), "qkv_proj": (1, 2)}.get(child, (0, 1))
        head_size = layout.n // (queries * heads + others * kv_heads)
        # With more ranks than heads of keys and values, each rank gets a copy of one.
        return replace(layout, n=head_size * (queries * heads // tp + others * max(1, kv_heads // tp)))
    if layout.n % tp:
        raise ValueError(f"{refusal}: its rows do not divide evenly")
    return replace(layout, n=layout.n // tp)
