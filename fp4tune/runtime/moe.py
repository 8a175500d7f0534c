"""The public operation for a whole layer of a mixture of experts."""

import numbers
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from fp4tune.codegen.operands import Arguments
from fp4tune.families.moe import shared as shared_family
from fp4tune.families.moe.activations import LIMITS, require_activation
from fp4tune.formats.weight import QuantizedWeight
from fp4tune.runtime.dispatch import dispatch, traced
from fp4tune.runtime.ops import _require_tensors, _require_weights, in_fp8, linear, swiglu
from fp4tune.runtime.step import add_shared_expert

can_join = torch.compiler.assume_constant_result(shared_family.can_join)
_FLOAT32 = torch.float32
_WIDENED_IDS = frozenset((torch.uint8, torch.int8, torch.uint16, torch.int16, torch.uint32, torch.uint64))


def moe(
    x: Tensor,
    gate: QuantizedWeight | None,
    up: QuantizedWeight,
    down: QuantizedWeight,
    topk_ids: Tensor,
    topk_weights: Tensor,
    *,
    activation: str = "silu",
    limit: float | None = None,
    gate_bias: Tensor | None = None,
    up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    weighted_input: bool = False,
    shared: Sequence[QuantizedWeight] | None = None,
    shared_router: Tensor | None = None,
    compute: str = "exact",
    out: Tensor | None = None,
) -> Tensor:
    """For each token, the weighted sum of `down(activation(gate(x)) * up(x))` over the experts that it chose.

    `x` is bf16 or fp16 `[..., k]`, and so is the result. `gate` and `up` are stacks `[experts, n, k]`, and `down` is
    `[experts, k, n]`. With `gate=None`, an expert is `down(activation(up(x)))`. `topk_ids` and `topk_weights` are
    `[..., top]`. An id outside `[0, experts)`, such as -1, contributes nothing. The biases are `[experts, n]`, and
    `[experts, k]` for down.

    `activation` is "silu", "gelu_tanh", "relu2", or one that clamps at `limit`: "clamped_silu" (DeepSeek's, at 10 by
    default), "gpt_oss" (at 7), "situ" (Kimi K3's, at 4) and "swiglustep" (at 7). With `weighted_input`, as in Llama 4,
    each token chooses one expert, and the weight multiplies that expert's input and not its result.

    `shared` is the dense gate, up and down of an expert with "silu" that every token takes too. Its weight is 1, or the
    sigmoid of `x @ shared_router`.

    `compute="fp8"` allows FP8 tensor cores where they are faster, with each product's input rounded to E4M3.
    """
    try:
        own_x, weights = weigh_input(x, topk_weights) if weighted_input else (x, topk_weights)
        inputs, factors, description = arguments_of(
            own_x, gate, up, down, topk_ids, weights, activation, limit, (gate_bias, up_bias, down_bias), compute
        )
        if shared is not None or shared_router is not None:
            return _with_shared(x, Arguments(inputs, factors, description), shared, shared_router, compute, out)
        return (traced if is_compiling() else dispatch)("moe", inputs, out, factors, description)
    except (AttributeError, TypeError):
        _require_weights(**({} if gate is None else {"gate": gate}), up=up, down=down)
        biases = {"gate_bias": gate_bias, "up_bias": up_bias, "down_bias": down_bias}
        given = {name: each for name, each in (biases | {"shared_router": shared_router}).items() if each is not None}
        _require_tensors(out, x=x, topk_ids=topk_ids, topk_weights=topk_weights, **given)
        require_activation(activation, gated=gate is not None)
        raise


def _with_shared(
    x: Tensor,
    routed: Arguments,
    shared: Sequence[QuantizedWeight] | None,
    router: Tensor | None,
    compute: str,
    out: Tensor | None,
) -> Tensor:
    """One token's shared expert joins the others' launches if it is like them. Otherwise it has launches of its own."""
    if not isinstance(shared, tuple | list) or len(shared) != 3:
        raise ValueError("shared must be the shared expert's gate, up and down, which shared_router needs too")
    (gate, up, down), run, text = shared, traced if is_compiling() else dispatch, str(routed.layout)
    _require_weights(**{"the shared gate": gate, "the shared up": up, "the shared down": down})
    is_in_order = all(each._permutation is None for each in shared)
    is_one_token = x.numel() == x.shape[-1] and x is routed.inputs[0]
    layouts = (up._layout_text, gate._layout_text, down._layout_text)
    if is_one_token and is_in_order and can_join(text, layouts, routed.inputs[4].shape[-1]):
        return run("moe-shared", (*routed.inputs, up._data, gate._data, down._data, router), out, routed.factors, text)
    own = linear(swiglu(x, gate, up, compute=compute), down, compute=compute)
    others = run("moe", routed.inputs, None, routed.factors, text)
    result = add_shared_expert(others, own, None if router is None else x, router)
    return result if out is None else out.copy_(result)


def weigh_input(x: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """The input with each token's one weight applied, and the weights that are left for the results."""
    if weights.shape != (wanted := (*x.shape[:-1], 1)):
        raise ValueError(f"with weighted_input, topk_weights must have shape {list(wanted)}, not {list(weights.shape)}")
    return (x * weights).to(x.dtype), torch.ones_like(weights)


def arguments_of(
    x: Tensor,
    gate: QuantizedWeight | None,
    up: QuantizedWeight,
    down: QuantizedWeight,
    ids: Tensor,
    weights: Tensor,
    activation: str,
    limit: float | None,
    biases: Sequence[Tensor | None],
    compute: str = "exact",
) -> tuple[tuple[Any, ...], tuple[float], str]:
    """The fields of a call's `Arguments`, with what the kernels cannot take converted. The family checks the rest."""
    if ids.dtype in _WIDENED_IDS:
        ids = ids.long()
    if weights.dtype != _FLOAT32 and weights.dtype != x.dtype and weights.is_floating_point():
        weights = weights.float()
    if biases[0] is not None or biases[1] is not None or biases[2] is not None:
        biases = _of_one_dtype(x.dtype, biases)
    gate_data, gate_text = (None, "") if gate is None else (gate._data, gate._layout_text)
    up_text = up._fp8_text if compute != "exact" and in_fp8(compute, gate, up, down) else up._layout_text
    return (
        (x.contiguous(), up._data, gate_data, down._data, ids.contiguous(), weights.contiguous(), *biases),
        (LIMITS.get(activation, 0.0) if limit is None else checked_limit(activation, limit),),
        f"{gate_text}|{up_text}|{down._layout_text}|{activation}",  # a Description, which is slower to make
    )


def checked_limit(activation: str, limit: float) -> float:
    if activation not in LIMITS:
        raise ValueError(f"only the activations {', '.join(LIMITS)} take a limit, not {activation!r}")
    if type(limit) is not float and not isinstance(limit, numbers.Real):
        raise TypeError(f"limit must be a number, not {type(limit).__name__}")
    if not limit > 0:
        raise ValueError(f"limit must be positive, not {limit}")
    return float(limit)


def _of_one_dtype(dtype: torch.dtype, biases: Sequence[Tensor | None]) -> list[Tensor | None]:
    """The biases as the kernels take them: dense, and all in `dtype` or else all in float32."""
    for bias in biases:
        if bias is not None and bias.dtype != dtype and bias.is_floating_point():
            biases = tuple(each.float() if each is not None and each.is_floating_point() else each for each in biases)
            break
    return [None if bias is None else bias.contiguous() for bias in biases]
