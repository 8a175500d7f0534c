"""Fewer launches in a transformer: one for an MLP's gate and up, and one for an attention's q, k and v."""

from __future__ import annotations

import copy
import inspect
import operator
from collections.abc import Callable, Sequence
from itertools import accumulate

import torch
from torch import Tensor, fx, nn

from fp4tune.formats.weight import QuantizedWeight
from fp4tune.integrations.torch.modules import Linear, SwiGLU, moved, product

QKV = ("q_proj", "k_proj", "v_proj")
MLP = ("gate_proj", "up_proj", "down_proj")
_BY_ROW = ("codes", "scales", "zero_points")  # the plain tensors that have a row for each of the weight's


def fuse(module: nn.Module) -> nn.Module:
    """The module, or an equal one to put in its place. Its `state_dict` keeps its names."""
    layers = [getattr(module, name, None) for name in QKV]
    linears = [layer for layer in layers if type(layer) is Linear]
    if len(set(linears)) == len(QKV) and (whole := _stacked([layer.weight for layer in linears])):
        shared = Projections(whole, [layer.out_features for layer in linears])
        for index, (name, layer) in enumerate(zip(QKV, linears, strict=True)):
            setattr(module, name, Projection(shared, index, layer))
        module.register_forward_pre_hook(shared.open)
        module.register_forward_hook(shared.close)
    return GatedMlp(module) if _is_gated_mlp(module) else module


class GatedMlp(SwiGLU):
    def __init__(self, mlp: nn.Module) -> None:
        gate, up, down = (getattr(mlp, name) for name in MLP)
        super().__init__(gate, up)
        self.down_proj, self.training = down, mlp.training

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.down_proj(super().forward(x))
        return y


def _operations(mlp: nn.Module) -> list[fx.Node]:
    """What `forward` does to a stand-in. Unlike fx's own tracing, this patches nothing that other threads use."""
    tracer, probe = fx.proxy.GraphAppendingTracer(fx.Graph()), copy.copy(mlp)
    for name in MLP:
        vars(probe)[name] = lambda x, name=name: tracer.create_proxy("call_module", name, (x,), {})
    tracer.create_proxy("output", "output", (probe.forward(tracer.create_proxy("placeholder", "x", (), {})),), {})
    return list(tracer.graph.nodes)


def _is_gated_mlp(module: nn.Module) -> bool:
    """Whether it computes `down(silu(gate(x)) * up(x))` and no more. Names do not tell: some clamp, scale or norm."""
    children = dict(module.named_children())
    if "down_proj" not in children or any(type(children.get(name)) is not Linear for name in MLP[:2]):
        return False
    if any(each._forward_hooks or each._forward_pre_hooks for each in module.modules()) or "forward" in vars(module):
        return False
    if any(not name.startswith(tuple(f"{each}." for each in MLP)) for name, _ in module.named_parameters()):
        return False
    if len(inspect.signature(module.forward).parameters) != 1:
        return False
    try:
        nodes = _operations(module)
    except Exception:  # code that cannot be traced is not that simple
        return False

    def formula(node: object) -> object:
        if not isinstance(node, fx.Node) or node.op == "placeholder":
            return "x" if node is nodes[0] else None
        arguments = tuple(map(formula, node.args))
        return node.target, frozenset(arguments) if node.target is operator.mul else arguments

    gated = frozenset([(nn.functional.silu, (("gate_proj", ("x",)),)), ("up_proj", ("x",))])
    return len(nodes) == 7 and formula(nodes[-1]) == ("output", (("down_proj", ((operator.mul, gated),)),))


def plain_rows(weight: QuantizedWeight, rows: slice) -> dict[str, Tensor]:
    return {name: (each[rows] if name in _BY_ROW else each).clone() for name, each in weight.state_dict().items()}


def _stacked(weights: Sequence[QuantizedWeight]) -> QuantizedWeight | None:
    """One weight with the rows of all, if that changes no value."""
    if len({(each.shape[1], *each._layout.variant.values(), each._order, each.device) for each in weights}) > 1:
        return None
    states = [weight.state_dict() for weight in weights]
    if len({float(state.get("global_scale", 1)) for state in states}) > 1:
        return None
    stacked = {
        name: torch.cat([state[name].flatten().view(torch.uint8) for state in states])
        .view(first.dtype)
        .view(-1, first.shape[1])
        for name, first in states[0].items()
        if name in _BY_ROW
    }
    return QuantizedWeight.from_state_dict(states[0] | stacked)


class Projections:
    """The weights of q, k and v as one. While their attention module runs, the last product is kept for the others."""

    def __init__(self, whole: QuantizedWeight, sizes: Sequence[int]) -> None:
        self.weights = [whole]  # or one for each, once weights that cannot be stacked have been loaded
        self.bounds = (0, *accumulate(sizes))
        self._recent: tuple[Tensor, ...] | None = None  # an input and its product; None outside the attention module

    def open(self, *_: object) -> None:
        self._recent = ()

    def close(self, *_: object) -> None:
        self._recent = None

    def apply(self, index: int, x: Tensor) -> Tensor:
        if len(self.weights) > 1:
            return product(x, self.weights[index], None)
        recent = self._recent
        if recent and recent[0] is x:
            y = recent[1]
        else:
            y = product(x, self.weights[0], None)
            if recent is not None:
                self._recent = (x, y)
        return y[..., self.bounds[index] : self.bounds[index + 1]]

    def plain(self, index: int) -> dict[str, Tensor]:
        if len(self.weights) > 1:
            return self.weights[index].state_dict()
        return plain_rows(self.weights[0], slice(*self.bounds[index : index + 2]))

    def replace(self, index: int, weight: QuantizedWeight) -> None:
        apart = [weight if i == index else QuantizedWeight.from_state_dict(self.plain(i)) for i in range(len(QKV))]
        whole = _stacked(apart)
        self.weights = [whole] if whole else apart


class Projection(Linear):
    """A `Linear` whose weight is some rows of `Projections`."""

    def __init__(self, shared: Projections, index: int, layer: Linear) -> None:
        nn.Module.__init__(self)
        self._shared, self._index, self.training = shared, index, layer.training
        self.out_features, self.in_features = layer.out_features, layer.in_features
        self.register_parameter("bias", layer._parameters["bias"])

    @property
    def weight(self) -> QuantizedWeight:
        """A copy."""
        return QuantizedWeight.from_state_dict(self._plain())

    @weight.setter
    def weight(self, weight: QuantizedWeight) -> None:
        if weight.shape != (self.out_features, self.in_features):
            raise ValueError(f"the weight must be {self.out_features}x{self.in_features}, not {weight!r}")
        self._shared.replace(self._index, weight)

    def forward(self, x: Tensor) -> Tensor:
        y = self._shared.apply(self._index, x)
        return (y if self.bias is None else y + self.bias.to(y.dtype)).contiguous()

    def extra_repr(self) -> str:
        return f"{self.out_features}x{self.in_features}, {self._shared.weights[0].format}, bias={self.bias is not None}"

    def _move(self, convert: Callable[[Tensor], Tensor]) -> None:
        self._shared.weights = [moved(weight, convert) for weight in self._shared.weights]

    def _plain(self) -> dict[str, Tensor]:
        return self._shared.plain(self._index)
