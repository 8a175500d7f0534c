"""A call as a torch operator, which is how torch.compile and torch.export see it. Eager calls skip that cost."""

from collections.abc import Sequence

import torch
from torch import Tensor

_PYTHON = torch.DispatchKey.Python


def traced(
    family: str,
    inputs: tuple[Tensor | None, ...],
    out: Tensor | None,
    factors: tuple[float, ...] = (),
    layout: str | None = None,
) -> Tensor:
    """`dispatch`, for code that is being compiled or recorded."""
    result: Tensor = torch.ops.fp4tune.run(family, list(inputs), list(factors), layout)
    if out is None:
        return result
    if (out.shape, out.dtype, out.device) != (result.shape, result.dtype, result.device):
        raise ValueError("out must have the shape, dtype and device of the result")
    return out.copy_(result)


def is_recorded(tensors: Sequence[Tensor]) -> bool:
    """Whether a transform, a tracer or a tensor subclass is watching torch's operators, and would miss a launch.

    A view with a pending negation counts too, since only an operator's call carries it out.
    """
    if torch._C._are_functorch_transforms_active() or torch.jit.is_tracing():
        return True
    return any(isinstance(t, Tensor) and (t.is_neg() or torch._C._dispatch_keys(t).has(_PYTHON)) for t in tensors)
