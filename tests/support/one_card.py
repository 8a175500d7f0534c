"""Changes to vLLM and Triton that let several engines, and several ranks of one, start quickly on one card."""

import os

import torch
from torch import distributed


class GlooInPlaceOfNccl:
    """NCCL refuses two ranks on one card. These are the collectives of vLLM's wrapper of it, through the host."""

    disabled = False

    def __init__(self, group, device):
        self.group, self.rank, self.world_size = group, distributed.get_rank(group), distributed.get_world_size(group)

    def _of_all(self, tensor):
        assert tensor.is_contiguous()  # NCCL gets only its address
        parts = [None] * self.world_size
        distributed.all_gather_object(parts, tensor.cpu().clone(), self.group)
        return parts

    def all_reduce(self, tensor):
        return torch.stack(self._of_all(tensor)).sum(0).to(tensor)

    def all_gatherv(self, out, tensor, sizes=None):
        parts = self._of_all(tensor)
        assert list(map(len, parts)) == (sizes or [len(tensor)] * self.world_size)
        out.copy_(torch.cat(parts))

    def reduce_scatterv(self, out, tensor, sizes=None):
        out.copy_(self.all_reduce(tensor).split(sizes or len(out))[self.rank])

    all_gather, reduce_scatter = all_gatherv, reduce_scatterv
    group_start = group_end = destroy = lambda _: None


def share_with_other_ranks():
    from vllm.distributed.device_communicators import pynccl
    from vllm.platforms import current_platform

    os.environ.update(VLLM_ALLREDUCE_USE_SYMM_MEM="0", VLLM_ALLREDUCE_USE_FLASHINFER="0")
    pynccl.PyNcclCommunicator, type(current_platform).dist_backend = GlooInPlaceOfNccl, "gloo"


def start_quickly():
    """vLLM compiles only the kernels that the requests need, each in one config, and none with the CuTe DSL."""
    from triton.runtime.autotuner import Autotuner
    from vllm.model_executor.kernels.linear.cute_dsl import ll_bf16, ll_fp32w
    from vllm.model_executor.layers.mamba.mamba_mixer2 import MambaMixer2
    from vllm.model_executor.models import registry
    from vllm.v1.sample.ops import topk_topp_triton
    from vllm.v1.worker import gpu_worker

    Autotuner.prune_configs = lambda *arguments, prune=Autotuner.prune_configs: prune(*arguments)[:1]
    topk_topp_triton.is_supported = lambda *_: False  # which take over a minute, and greedy decoding never runs them
    topk_topp_triton.register_warmups = gpu_worker.kernel_warmup = MambaMixer2._warmup_ssd_kernels = lambda *_: None
    registry._run_in_subprocess = lambda inspect: inspect()
    ll_bf16.is_available = ll_fp32w.is_available = lambda: False
