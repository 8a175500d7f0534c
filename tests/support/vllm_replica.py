"""vLLM's data parallelism in one process."""

from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import torch
from vllm_ranks import Rank


class Replica(Rank):
    """A rank of data parallelism. Each collective sees what the other ranks brought to it on the round before."""

    def __init__(self, folder, place, tp, brought, **arguments):
        self.place, self.tp, self.brought = place, tp, brought
        super().__init__(folder, place % tp, tensor_parallel_size=tp, data_parallel_size=2, **arguments)
        self.config.parallel_config.data_parallel_rank = place // tp

    def group(self, places):
        index = places.index(self.place)

        def of_all(tensor, sizes=None):
            self.brought[self.place, (call := next(self.calls))] = tensor.clone()
            shapes = [(size, *tensor.shape[1:]) for size in sizes or [len(tensor)] * len(places)]
            return [self.brought.get((at, call), tensor.new_zeros(s)) for at, s in zip(places, shapes, strict=True)]

        return SimpleNamespace(
            **{"world_size": len(places), "rank_in_group": index, "rank": self.place},
            device_group=SimpleNamespace(size=lambda: len(places), rank=lambda: index),
            all_reduce=lambda x: sum(of_all(x)),
            all_gather=lambda x, dim: torch.cat(of_all(x), dim),
            all_gatherv=lambda tensors, dim, sizes: [torch.cat(of_all(x, sizes), dim) for x in tensors],
            reduce_scatterv=lambda x, dim, sizes: sum(of_all(x)).split(sizes, dim)[index],
        )

    @contextmanager
    def active(self):
        from vllm.distributed import parallel_state
        from vllm.distributed.device_communicators.all2all import AgRsAll2AllManager

        places, self.calls = range(2 * self.tp), iter(range(100))
        tp, dp, ep = map(
            self.group, (places[self.place - self.index :][: self.tp], places[self.index :: self.tp], places)
        )
        manager = object.__new__(AgRsAll2AllManager)
        vars(manager).update(dp_world_size=2, tp_group=tp, use_ep=self.config.parallel_config.enable_expert_parallel)
        ep.dispatch, ep.combine = manager.dispatch, manager.combine
        with super().active(), mock.patch.multiple(parallel_state, _TP=tp, _DP=dp, _EP=ep):
            yield
