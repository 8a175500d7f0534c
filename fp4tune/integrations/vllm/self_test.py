"""The test that a release of vLLM must pass at start-up, if fp4tune's own tests have not run on it.

Tiny layers get random tensors of the served checkpoint's kind through vLLM's loaders, as this rank's layers will. Their
results must be those of the same tensors as the readers alone see them. All of it happens on the CPU, with a copy of
the config and without communication, so it compiles nothing and leaves nothing behind.
"""

import copy
import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from vllm import distributed
from vllm.config import get_current_vllm_config, set_current_vllm_config
from vllm.model_executor.layers import fused_moe, linear
from vllm.model_executor.model_loader import reload, utils

from fp4tune.families.moe.activations import activate
from fp4tune.formats.weight import QuantizedWeight
from fp4tune.integrations.vllm import releases
from fp4tune.layers.scheme import Scheme
from fp4tune.layers.shard import Columns

_CLOSE = 0.02  # a relative error; bfloat16 gives up to 0.006, and a misplaced tensor about 1
_HEAD = 16  # rows
_CPU = torch.device("cpu")


class _Case(NamedTuple):
    layer: nn.Module
    load: Callable[[], Tensor]  # gives the layer new weights, and returns the result that it should then have
    run: Callable[[], Tensor]


def self_test(quant_config: Any, scheme: Scheme, is_dense: bool) -> str:
    """Raise ValueError unless such layers load and compute rightly. Return why they must not be reloaded, if so.

    `quant_config` must give every layer to fp4tune, with this scheme.
    """
    config = _private_copy(get_current_vllm_config())
    with _CPU, set_current_vllm_config(config), torch.no_grad():
        try:
            tiny = _TinyLayers(quant_config, scheme, config.model_config.dtype)
            cases = tiny.dense() if is_dense else tiny.experts(config.parallel_config.enable_expert_parallel)
            model = nn.ModuleList(case.layer for case in cases.values())
            reload.record_metadata_for_reloading(model)
            _compare(cases, lambda: utils.process_weights_after_loading(model, config.model_config, _CPU))
        except Exception as error:
            raise releases.refusal(f"its self-test failed ({type(error).__name__}: {error})") from error
        try:
            reload.start_reload(model)
            _compare(cases, lambda: reload.finish_reload(model, config.model_config, _CPU))
        except Exception as error:
            return f"on this release of vLLM, where its self-test of reloading failed ({type(error).__name__}: {error})"
    return ""


def _private_copy(config: Any) -> Any:
    """Layers enter themselves in the compilation config's tables, and ours add to the additional config."""
    own = copy.copy(config)
    own.additional_config, own.lora_config, own.offload_config = {}, None, type(config.offload_config)()
    own.compilation_config = copy.copy(config.compilation_config)
    tables = vars(own.compilation_config)
    tables.update({name: copy.copy(table) for name, table in tables.items() if isinstance(table, dict | list | set)})
    return own


def _compare(cases: dict[str, _Case], finish_loading: Callable[[], None]) -> None:
    expected = {name: case.load() for name, case in cases.items()}
    finish_loading()
    for name, case in cases.items():
        error = float((case.run().float() - expected[name]).norm() / expected[name].norm())
        if not error < _CLOSE:
            raise ValueError(f"{name} has a relative error of {error:.2f}")


class _TinyLayers:
    def __init__(self, quant_config: Any, scheme: Scheme, dtype: torch.dtype) -> None:
        self.scheme, self.options = scheme, {"quant_config": quant_config, "params_dtype": dtype}
        self.generator = torch.Generator().manual_seed(0)
        self.rank = distributed.get_tensor_model_parallel_rank()
        self.ranks = distributed.get_tensor_model_parallel_world_size()
        self.k = math.lcm(128, scheme.group_size)  # of one rank
        self.x = torch.randn(4, self.k, generator=self.generator).to(dtype)

    def matrix(self, n: int, k: int) -> tuple[dict[str, Tensor], Tensor]:
        """A checkpoint's tensors for a random matrix, and its values."""
        scheme, storage, tensors = self.scheme, self.scheme.storage, {}
        integers = partial(torch.randint, generator=self.generator)
        for part in scheme.parts:
            shape = scheme.shape(part, n, Columns.all(k))
            if part == storage.codes:
                tensor = integers(-8, 8, shape) if part.dtype == torch.int8 else integers(-(1 << 31), 1 << 31, shape)
            elif part == storage.zero_points:
                tensor = torch.full(shape, 0x77777777) & (-1 if scheme.symmetric else integers(1 << 31, shape))
            else:
                tensor = integers(120, 123, shape) if scheme.format == "mxfp4" else integers(8, 16, shape) / 512
            tensors[part.name] = tensor.to(part.dtype)
        if scheme.act_order:
            group = k if scheme.group_size == -1 else scheme.group_size
            tensors[storage.g_idx] = torch.randperm(k, generator=self.generator).int() // group
        if storage.global_scale:
            tensors[storage.global_scale] = integers(4, 16, ()).float() / 8
        return tensors, QuantizedWeight.from_state_dict(scheme.read("the self-test", tensors)).dequantize()

    def dense(self) -> dict[str, _Case]:
        k, n, ranks, whole = self.k, 2 * _HEAD, self.ranks, slice(None)
        rows, columns = (slice(self.rank * size, (self.rank + 1) * size) for size in (n, k))
        options = self.options | {"bias": False, "return_bias": False}

        def case(layer: Any, width: int, shards: dict[Any, tuple[int, Any]]) -> _Case:
            """For each shard id, the rows of its matrix, and the index of this rank's share."""

            def load() -> Tensor:
                shares = []
                for shard_id, (height, share) in shards.items():
                    tensors, values = self.matrix(height, width)
                    for name, tensor in tensors.items():
                        parameter = getattr(layer, name)
                        parameter.weight_loader(parameter, tensor, *(() if shard_id is None else (shard_id,)))
                    shares.append(values[share])
                return self.x.float() @ torch.cat(shares).T

            return _Case(layer, load, partial(layer, self.x))

        down = linear.RowParallelLinear(k * ranks, n, reduce_results=False, prefix="self_test.row", **options)
        merged = linear.MergedColumnParallelLinear(k, [n * ranks] * 2, prefix="self_test.merged", **options)
        qkv = linear.QKVParallelLinear(k, _HEAD, 2 * ranks, 1, prefix="self_test.qkv", **options)
        return {
            "a dense layer": case(down, k * ranks, {None: (n, (whole, columns))}),
            "a fused layer": case(merged, k, dict.fromkeys((0, 1), (n * ranks, rows))),
            "a fused q, k and v": case(qkv, k, {"q": (n * ranks, rows), "k": (_HEAD, whole), "v": (_HEAD, whole)}),
        }

    def experts(self, by_expert: bool) -> dict[str, _Case]:
        k, x, is_gpt_oss = self.k, self.x, self.scheme.method == "mxfp4"
        count, width = (2 * self.ranks, k) if by_expert else (2, k * self.ranks)
        options = self.options | {"dp_size": 1, "pcp_size": 1, "activation": "swigluoai" if is_gpt_oss else "silu"}
        layer = fused_moe.FusedMoEFactory(count, 2, k, width, prefix="self_test.experts", **options).routed_experts
        mine = [e for e in range(count) if layer.expert_map is None or layer.expert_map[e] >= 0]
        first = 0 if by_expert else self.rank * k
        ids = torch.tensor([mine, mine[::-1]] * 2, dtype=torch.int32)
        weights = torch.rand(ids.shape, generator=self.generator)
        shapes = {"gate": (width, k), "up": (width, k), "down": (k, width)}

        def load() -> Tensor:
            experts = [{role: self.matrix(*shape) for role, shape in shapes.items()} for _ in range(count)]
            if is_gpt_oss:
                _load_gpt_oss(layer, [experts[e] for e in mine], first, k)
            else:
                matrices = ((f"{e}.{role}_proj", each[role][0]) for e, each in enumerate(experts) for role in shapes)
                list(layer.load_weights((f"{at}.{name}", t) for at, parts in matrices for name, t in parts.items()))
            result, share = torch.zeros(x.shape, dtype=torch.float32), slice(first, first + k)
            for e in mine:
                gate, up, down = (values for _, values in experts[e].values())
                gate, up = (x.float() @ values[share].T for values in (gate, up))
                y = activate("gpt_oss" if is_gpt_oss else "silu", gate, up) @ down[:, share].T
                result += y * (weights * (ids == e)).sum(1, keepdim=True)
            return result

        return {"a layer of experts": _Case(layer, load, partial(layer.forward_modular, x, weights, ids))}


def _load_gpt_oss(layer: Any, experts: list[dict[str, Any]], first: int, size: int) -> None:
    """Its model hands the loader this rank's share of whole stacks, in which the rows of gate and up alternate."""
    for name, columns in (("weight", 2), ("weight_scale", 32)):
        gate, up, down = (torch.stack([each[role][0][name] for each in experts]) for role in ("gate", "up", "down"))
        w13 = torch.stack([gate, up], 2)[:, first : first + size].flatten(1, 2)
        for stack, tensor in (("w13", w13), ("w2", down.narrow(2, first // columns, size // columns))):
            parameter = getattr(layer, f"{stack}_{name}")
            parameter.weight_loader(parameter, tensor, weight_name=f"{stack}_{name}", shard_id=None, expert_id=None)
