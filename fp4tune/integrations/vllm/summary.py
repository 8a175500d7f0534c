"""The table in vLLM's log: who runs each kind of layer, its share of a token's bytes, and its kernels' origin."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import Any

from torch import nn
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead, VocabParallelEmbedding

from fp4tune.checks import dtype_name
from fp4tune.integrations.vllm.methods import PackedMethod, logger
from fp4tune.layers.rounding import TOWER, Rounding, within
from fp4tune.layers.workload import buckets
from fp4tune.runtime.devices import local_target
from fp4tune.runtime.serving import plan_for

DENSE, EXPERTS, NOT_4_BIT = "dense", "experts", "not 4-bit"
_SOURCES = ("tuned", "shipped", "nearest", "default")


def log_summary(layers: Mapping[str, nn.Module], tally: Mapping[str, str]) -> None:
    """`tally` has DENSE or EXPERTS for the layers that fp4tune runs, and the reason for those that it has left."""
    groups: dict[tuple[str, str], list[Any]] = defaultdict(list)
    for name, layer in layers.items():
        kind = "towers" if within(name, TOWER) else _kind(name)
        groups[kind, _runner(layer, tally.get(name, NOT_4_BIT))].append(layer)
    sizes = {key: 0 if key[0] == "towers" else sum(map(_token_bytes, group)) for key, group in groups.items()}
    total, taken = sum(sizes.values()) or 1, [key for key, group in groups.items() if _is_ours(group[0])]
    rows = [("layer", "count", "bytes", "runs on", "kernels")]
    for key in sorted(groups, key=lambda key: -sizes[key]):
        kernels = _sources([layer.quant_method for layer in groups[key]]) if key in taken else ""
        rows.append((key[0], str(len(groups[key])), f"{sizes[key] / total:.1%}", key[1], kernels))
    a, b, c, d, _ = (max(map(len, column)) for column in zip(*rows, strict=True))
    counts = Counter(tally.get(name) for name in layers)
    lines = [
        f"fp4tune runs {counts[DENSE]} dense layers and {counts[EXPERTS]} layers of experts, which are "
        f"{sum(sizes[key] for key in taken) / total:.0%} of the {total / 1e6:,.0f} MB of weights that a token reads "
        "on this rank." + ("" if taken else " So --quantization fp4tune gains nothing here."),
        *(f"  {row[0]:{a}}  {row[1]:>{b}}  {row[2]:>{c}}  {row[3]:{d}}  {row[4]}".rstrip() for row in rows),
    ]
    launches = (each for key in taken if "int4" not in key[1] for each in groups[key][0].quant_method.launches)
    if any(each.device.type == "cuda" and local_target(each.device.index).has("fp4_mma") for each in launches):
        lines.append(
            "On Blackwell, vLLM's own FP4 kernels use FP4 tensor cores and may be faster at prefill: "
            "compare with fp4tune bench --vllm."
        )
    (logger.info if taken else logger.warning)("%s", "\n".join(lines))


def bytes_of_a_token(model: nn.Module) -> float:
    """The weights that decoding one token reads on this rank. Embeddings count only where they are the head too."""
    layers = [each for name, each in model.named_modules() if not within(name, TOWER)]
    if heads := [each for each in layers if isinstance(each, ParallelLMHead)]:
        layers = [each for each in layers if each in heads or not isinstance(each, VocabParallelEmbedding)]
    return sum(map(_token_bytes, layers))


def _is_ours(layer: Any) -> bool:
    return isinstance(getattr(layer, "quant_method", None), PackedMethod)


def _kind(name: str) -> str:
    """The name without the number of its block."""
    parts = name.split(".")
    after = max((place + 1 for place, part in enumerate(parts[:-1]) if part.isdigit()), default=len(parts) - 1)
    return ".".join(parts[after:])


def _runner(layer: Any, reason: str) -> str:
    if not _is_ours(layer):
        return f"vLLM: {reason}"
    method = layer.quant_method
    name = f"fp4tune: {'rounded to ' * isinstance(method.scheme, Rounding)}{method.scheme.format}"
    if method.compute == "exact":
        return name
    return f"{name}, FP8 allowed" if method.launches[0].compute == "fp8" else f"{name}, exact for its scales' range"


def _token_bytes(layer: Any) -> float:
    moe = getattr(layer, "moe_config", None)
    share = moe.experts_per_token / moe.num_experts if moe else 1
    return float(share * sum(each.nbytes for each in layer.parameters(recurse=False)))


def _sources(methods: list[Any]) -> str:
    """There is a kernel for each shape and each bucket of token counts. All of them are loaded by now."""
    problems = {
        (launch.problem(tokens, dtype_name(method.dtype)), launch.device.index)
        for method in methods
        for launch in method.launches
        if launch.device.type == "cuda"
        for tokens in buckets(method.most_tokens)
    }
    counts = Counter(plan_for(*each).choice.source for each in problems)
    return ", ".join(f"{counts[source]} {source}" for source in _SOURCES if counts[source]) or "the CPU's reference"
