"""Fewer launches in a transformer: one for an MLP's gate and up, and one for an attention's q, k and v."""

from __future__ import annotations

import copy
import inspect
import operator
from typing import Any

from torch import Tensor, fx, nn

from fp4tune.integrations.torch.modules import Linear, SwiGLU
from fp4tune.integrations.torch.projections import Projection, Projections
from fp4tune.integrations.torch.replaceable import is_altered
from fp4tune.layers.fuse import GATE_UP, QKV, concatenated

MLP = (*GATE_UP, "down_proj")
_HOOK_ID = -1  # torch counts its own from 0


def fuse(module: nn.Module) -> nn.Module:
    """The module, or an equal one to put in its place. Its `state_dict` keeps its names."""
    layers = [getattr(module, name, None) for name in QKV]
    linears = [layer for layer in layers if type(layer) is Linear and not is_altered(layer)]
    agree = len(set(linears)) == len(QKV) and len({layer.compute for layer in linears}) == 1
    if agree and (whole := concatenated([layer.weight for layer in linears])):
        shared = Projections(whole, [layer.out_features for layer in linears], linears[0].compute)
        for index, (name, layer) in enumerate(zip(QKV, linears, strict=True)):
            setattr(module, name, Projection(shared, index, layer))
        vars(module)["_projections"] = shared
        module.register_forward_pre_hook(_open)
        # This is `register_forward_hook(always_call=True)` with one id for every module. torch.compile guards on the
        # id of such a hook, and would otherwise compile each layer anew.
        module._forward_hooks[_HOOK_ID], module._forward_hooks_always_called[_HOOK_ID] = _close, True
    return GatedMlp(module) if _is_gated_mlp(module) else module


# The hooks are functions because, for a bound method, torch.compile checks on every call and in Python which object
# it is bound to.
def _open(attention: Any, *_: object) -> None:
    attention._projections.open()


def _close(attention: Any, *_: object) -> None:
    attention._projections.close()


class GatedMlp(SwiGLU):
    """`down_proj(silu(gate_proj(x)) * up_proj(x))`."""

    _absorbed: tuple[str, ...] = ("act_fn",)  # the original's other children, whose work the launch does

    def __init__(self, mlp: nn.Module) -> None:
        gate, up, down = (getattr(mlp, name) for name in MLP)
        super().__init__(gate, up)
        self.down_proj, self.training = down, mlp.training
        self._absorbed = tuple(name for name in mlp._modules if name not in MLP) + self._absorbed

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._absorbed:
            raise AttributeError(f"cannot set {name}: this MLP is fused, with SiLU. Set it before quantize_model")
        super().__setattr__(name, value)

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.down_proj(self._gated(x))
        return y


def _operations(mlp: nn.Module, training: bool) -> list[fx.Node]:
    """The fx graph of `forward`. `fx.symbolic_trace` would patch `nn.Module` for all threads; this patches a copy."""
    tracer, probe = fx.proxy.GraphAppendingTracer(fx.Graph()), copy.copy(mlp)
    probe.training = training
    for name in MLP:
        vars(probe)[name] = lambda x, name=name: tracer.create_proxy("call_module", name, (x,), {})
    tracer.create_proxy("output", "output", (probe.forward(tracer.create_proxy("placeholder", "x", (), {})),), {})
    return list(tracer.graph.nodes)


def _is_gated_mlp(module: nn.Module) -> bool:
    """Whether it computes exactly `down(silu(gate(x)) * up(x))`. Some MLPs with these names clamp or scale too."""
    children = dict(module.named_children())
    if "down_proj" not in children or any(type(children.get(name)) is not Linear for name in GATE_UP):
        return False
    if any(map(is_altered, module.modules())) or "forward" in vars(module):
        return False
    if any(not name.startswith(tuple(f"{each}." for each in MLP)) for name, _ in module.named_parameters()):
        return False
    if len(inspect.signature(module.forward).parameters) != 1:
        return False
    try:
        nodes, when_training = _operations(module, False), _operations(module, True)
    except Exception:  # the plain formula can always be traced
        return False

    def formula(node: object) -> object:
        if not isinstance(node, fx.Node) or node.op == "placeholder":
            return "x" if isinstance(node, fx.Node) else None
        arguments = tuple(map(formula, node.args))
        return node.target, frozenset(arguments) if node.target is operator.mul else arguments

    gated = frozenset([(nn.functional.silu, (("gate_proj", ("x",)),)), ("up_proj", ("x",))])
    wanted = ("output", (("down_proj", ((operator.mul, gated),)),))
    return all(len(each) == 7 and formula(each[-1]) == wanted for each in (nodes, when_training))
