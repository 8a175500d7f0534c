"""With FP8 compute, an Inductor pass that joins each residual add and norm to the 4-bit layer that alone reads it."""

from operator import getitem
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor, fx, nn
from vllm import ir
from vllm.compilation.passes.inductor_pass import InductorPass
from vllm.compilation.passes.pass_manager import PostGradPassManager
from vllm.platforms import current_platform

from fp4tune.integrations.vllm.linear import Fp4tuneLinearMethod
from fp4tune.integrations.vllm.step.norms import PROVIDER, add_rms_norm
from fp4tune.layers.dense import described, opaque_operator, product
from fp4tune.layers.normed import normed_product

_with_fp8: WeakValueDictionary[int, Any] = WeakValueDictionary()  # those models' compilation configs, by their ids


def take_normed_dense(model: nn.Module, config: Any) -> None:
    """vLLM's setting for such a pass is copied before a model of transformers has any layer, so it comes too late."""
    methods = (getattr(module, "quant_method", None) for module in model.modules())
    if any(isinstance(each, Fp4tuneLinearMethod) and each.compute == "fp8" for each in methods):
        _with_fp8[id(config.compilation_config)] = config.compilation_config
        PostGradPassManager.configure = _configure


def _configure(manager: Any, config: Any, vllms: Any = PostGradPassManager.configure) -> None:
    """Ours follows vLLM's own fusions, such as that with an all-reduce. It would hide the norms from a user's pass."""
    vllms(manager, config)
    compilation = config.compilation_config
    if id(compilation) in _with_fp8 and current_platform.pass_key not in compilation.inductor_compile_config:
        manager.add(JoinNorms())


class JoinNorms(InductorPass):
    def __call__(self, graph: fx.Graph) -> None:
        for dense in graph.find_nodes(op="call_function", target=torch.ops.fp4tune_vllm.dense.default):
            x, *layer = dense.args
            is_given = all(each.op == "placeholder" for each in layer if isinstance(each, fx.Node))
            if not is_given or x.target is not getitem or x.args[1] != 0 or len(x.users) > 1:
                continue
            norm = x.args[0]
            is_only = all(each is x or (each.target is getitem and each.args[1] == 1) for each in norm.users)
            if is_only and (operands := _operands_of_norm(norm)):
                norm.target, norm.args = _operator, (*operands, *layer)
                norm.meta, x.meta = {"val": (dense.meta["val"], norm.meta["val"][1])}, {"val": dense.meta["val"]}
                dense.replace_all_uses_with(x)
                graph.erase_node(dense)


def _operands_of_norm(node: fx.Node) -> tuple[Any, ...] | None:
    """Those of `add_rms_norm`, if that is what the node would run."""
    if node.target is torch.ops.fp4tune_vllm.add_rms_norm.default:
        return node.args
    if node.target is not ir.ops.fused_add_rms_norm.torch_op:
        return None
    chosen = ir.ops.fused_add_rms_norm.dispatch(*fx.map_arg(node.args, lambda each: each.meta["val"]))
    return (*node.args[:4], "plain") if chosen.provider == PROVIDER else None


def _norm_and_dense(x: Tensor, residual: Tensor, weight: Tensor, eps: float, norm: str, *layer: Any) -> Any:
    data, order, bias, tag, n = layer
    if both := normed_product(described(order, tag, n), data, bias, x, residual, weight, eps, norm):
        return both
    x, total = add_rms_norm(x, residual, weight, eps, norm)
    return product(x, *layer), total


def _empty_results(x: Tensor, *more: Any) -> tuple[Tensor, Tensor]:
    return x.new_empty(*x.shape[:-1], more[-1]), x.new_empty(x.shape)


_NORM = "Tensor x, Tensor residual, Tensor weight, float eps, str norm"
_SCHEMA = f"norm_and_dense({_NORM}, Tensor data, Tensor? order, Tensor? bias, Tensor tag, int n) -> (Tensor, Tensor)"
_operator = opaque_operator(_SCHEMA, _norm_and_dense, _empty_results)
