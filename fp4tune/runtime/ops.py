"""The public operations. CUDA tensors run a kernel on torch's current stream; CPU tensors run the reference."""

import numbers

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from fp4tune.formats.layout import require_compute
from fp4tune.formats.weight import QuantizedWeight
from fp4tune.runtime import operators as operators  # importing it registers them
from fp4tune.runtime.dispatch import dispatch, traced


def nvfp4_gemv(
    a: Tensor, b: Tensor, sfa: Tensor, sfb: Tensor, *, alpha: float | Tensor = 1.0, out: Tensor | None = None
) -> Tensor:
    """`alpha * a @ b[0]` for NVFP4 operands, as fp16 `[m, 1, l]`.

    Codes are `[rows, k/2, l]` (uint8 or float4_e2m1fn_x2) and scales `[rows, k/16, l]` (float8_e4m3fn), with k fastest
    and l slowest in memory. Only row 0 of `b` is read. Inputs without the l axis give a result without it.
    """
    factor, on_device = (alpha, None) if type(alpha) is float else _split_alpha("alpha", alpha)
    try:
        return (traced if is_dynamo_compiling() else dispatch)(
            "nvfp4-gemv", (a, b, sfa, sfb, on_device), out, (factor,)
        )
    except AttributeError:
        _require_tensors(out, a=a, b=b, sfa=sfa, sfb=sfb)
        raise


def int4_gemv(weights: Tensor, scales: Tensor, x: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`weights @ x` for a signed INT4 matrix, as `[m]` in the dtype of `x`.

    `weights` is int32 `[m, k/8]`, lowest nibble first. `scales` is float32, one for each 128 consecutive elements of
    the flattened matrix. `x` is `[k]`, in float32, float16 or bfloat16.
    """
    try:
        return (traced if is_dynamo_compiling() else dispatch)("int4-gemv", (weights, scales, x), out)
    except AttributeError:
        _require_tensors(out, weights=weights, scales=scales, x=x)
        raise


def nvfp4_dual_gemm(
    a: Tensor,
    b1: Tensor,
    b2: Tensor,
    sfa: Tensor,
    sfb1: Tensor,
    sfb2: Tensor,
    *,
    alpha1: float | Tensor = 1.0,
    alpha2: float | Tensor = 1.0,
    out: Tensor | None = None,
) -> Tensor:
    """`silu(alpha1 * a @ b1.T) * (alpha2 * a @ b2.T)` for NVFP4 operands, as fp16 `[m, n, l]`.

    The operands are laid out as for `nvfp4_gemv`: `a` has m rows, and `b1` and `b2` have n.
    """
    factor1, on_device1 = (alpha1, None) if type(alpha1) is float else _split_alpha("alpha1", alpha1)
    factor2, on_device2 = (alpha2, None) if type(alpha2) is float else _split_alpha("alpha2", alpha2)
    inputs = (a, b1, b2, sfa, sfb1, sfb2, on_device1, on_device2)
    try:
        return (traced if is_dynamo_compiling() else dispatch)("nvfp4-dual-gemm", inputs, out, (factor1, factor2))
    except AttributeError:
        _require_tensors(out, a=a, b1=b1, b2=b2, sfa=sfa, sfb1=sfb1, sfb2=sfb2)
        raise


def linear(
    x: Tensor, weight: QuantizedWeight, bias: Tensor | None = None, *, compute: str = "exact", out: Tensor | None = None
) -> Tensor:
    """`x @ weight.T + bias`, for bf16 or fp16 `x` of shape `[..., k]`. `bias` is `[n]`, in x's dtype or float32.

    `compute="fp8"` allows FP8 tensor cores where they are faster, with x rounded to E4M3.
    """
    try:
        inputs = (_in_stored_order(x, weight), weight._data, bias if bias is None else bias.contiguous())
        layout = weight._fp8_text if compute != "exact" and in_fp8(compute, weight) else weight._layout_text
        return (traced if is_dynamo_compiling() else dispatch)("linear", inputs, out, (), layout)
    except AttributeError:
        _require_weights(weight=weight)
        _require_tensors(out, x=x, **({} if bias is None else {"bias": bias}))
        raise


def swiglu(
    x: Tensor, gate: QuantizedWeight, up: QuantizedWeight, *, compute: str = "exact", out: Tensor | None = None
) -> Tensor:
    """`silu(x @ gate.T) * (x @ up.T)`, in one launch. The two weights must agree in shape, format and column order."""
    try:
        if gate._wide_text != up._wide_text:
            raise ValueError(f"gate and up must agree in shape and format, but gate is {gate!r} and up is {up!r}")
        if gate._order != up._order:
            raise ValueError("gate and up have different permutations of k: call linear for each")
        inputs = (_in_stored_order(x, gate), gate._data, up._data)
        layout = gate._layout_text if gate._layout_text == up._layout_text else gate._wide_text
        if compute != "exact" and in_fp8(compute, gate, up):
            layout = gate._fp8_text
        return (traced if is_dynamo_compiling() else dispatch)("swiglu", inputs, out, (), layout)
    except AttributeError:
        _require_weights(gate=gate, up=up)
        _require_tensors(out, x=x)
        raise


def in_fp8(compute: str, *weights: QuantizedWeight | None) -> bool:
    """Whether a call allows FP8, and all its weights have the range for it."""
    require_compute(compute)
    return compute == "fp8" and all(weight is None or weight._fp8_text for weight in weights)


def _in_stored_order(x: Tensor, weight: QuantizedWeight) -> Tensor:
    """A dense x, with its columns in the order in which an act-order weight stores its own."""
    permutation = weight._permutation
    if permutation is None or x.shape[-1:] != permutation.shape or x.device != permutation.device:
        return x.contiguous()  # if x does not fit the weight, the dispatcher says how
    return x.index_select(-1, permutation)


def _require_weights(**weights: object) -> None:
    for name, value in weights.items():
        if not isinstance(value, QuantizedWeight):
            raise TypeError(f"{name} must be a QuantizedWeight, not {type(value).__name__}: see quantize") from None


def _split_alpha(name: str, alpha: float | Tensor) -> tuple[float, Tensor | None]:
    """A kernel multiplies by a number and by an optional tensor, so a tensor's value never has to come to the host."""
    if isinstance(alpha, Tensor):
        return 1.0, alpha
    if not isinstance(alpha, numbers.Real):
        raise TypeError(f"{name} must be a number or a tensor, not {type(alpha).__name__}")
    return float(alpha), None


def _require_tensors(out: object, **inputs: object) -> None:
    """Called only once a call has failed, so that good calls do not pay for it."""
    for name, value in (inputs if out is None else inputs | {"out": out}).items():
        if not isinstance(value, Tensor):
            raise TypeError(f"{name} must be a tensor, not {type(value).__name__}") from None
