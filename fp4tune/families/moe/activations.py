"""What an expert computes between its products."""

import math

from fp4tune.lazy_torch import Tensor

ACTIVATIONS = ("silu", "gelu_tanh", "relu2", "clamped_silu", "gpt_oss", "situ", "swiglustep")
# The activations that clamp, with the limit that their models use. They need a gate.
LIMITS = {"clamped_silu": 10.0, "gpt_oss": 7.0, "situ": 4.0, "swiglustep": 7.0}
SITU_UP_LIMIT = 25.0  # Kimi K3's activation_situ_linear_beta. Its activation_situ_beta is the limit.
_STEEPEST = 1.13  # the largest slope of any activation but relu2: that of GELU


def require_activation(activation: object, *, gated: bool) -> None:
    if activation not in ACTIVATIONS:
        raise ValueError(f"activation must be one of {', '.join(ACTIVATIONS)}, not {activation!r}")
    if not gated and activation in LIMITS:
        raise ValueError(f"the activation {activation} needs a gate")


def activate(activation: str, gate: Tensor | None, up: Tensor, limit: float | None = None) -> Tensor:
    """The input of an expert's down matrix, from the results of its gate (if it has one) and up matrices."""
    require_activation(activation, gated=gate is not None)
    limit = LIMITS.get(activation) if limit is None else limit
    if gate is None:
        return curve(activation, up, limit)
    return curve(activation, gate, limit) * multiplier(activation, up, limit)


def curve(activation: str, gate: Tensor, limit: float | None) -> Tensor:
    """The nonlinear function of the gate."""
    if activation == "relu2":
        return gate.relu().square()
    if activation == "gelu_tanh":
        return gate * (math.sqrt(8 / math.pi) * (gate + 0.044715 * gate**3)).sigmoid()  # 1 + tanh(z) = 2 sigmoid(2 z)
    if activation == "situ" and limit:
        return _soft_clamp(gate, min(limit, 1e18)) * gate.sigmoid()
    if activation == "swiglustep":
        return (gate * gate.sigmoid()).clamp(max=limit)
    if activation in LIMITS:
        gate = gate.clamp(max=limit)
    return gate * (1.702 * gate if activation == "gpt_oss" else gate).sigmoid()


def multiplier(activation: str, up: Tensor, limit: float | None) -> Tensor:
    """What the curve is multiplied by. Its slope is at most 1."""
    if activation not in LIMITS or limit is None:
        return up
    if activation == "situ":
        return _soft_clamp(up, SITU_UP_LIMIT)
    return up.clamp(-limit, limit) + (activation == "gpt_oss")


def _soft_clamp(values: Tensor, limit: float) -> Tensor:
    return limit * (values / limit).tanh()


def steepest(activation: str, gate: Tensor, distance: Tensor) -> Tensor | float:
    """A bound on the slope of the curve within some distance of `gate`."""
    return 2 * (gate + distance).relu() if activation == "relu2" else _STEEPEST
