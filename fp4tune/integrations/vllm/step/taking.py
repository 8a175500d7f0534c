"""One pass over a loaded model's modules."""

from collections import Counter
from typing import Any

import torch
from torch import nn
from vllm import envs
from vllm.logger import init_logger
from vllm.platforms import current_platform

from fp4tune.integrations.vllm.step.attention import take_attention
from fp4tune.integrations.vllm.step.linear8 import take_fp8_linear
from fp4tune.integrations.vllm.step.linear16 import take_head, take_linear
from fp4tune.integrations.vllm.step.normed_dense import take_normed_dense
from fp4tune.integrations.vllm.step.normed_router import take_normed_router
from fp4tune.integrations.vllm.step.norms import take_gemma_norm, take_plain_norms
from fp4tune.integrations.vllm.step.router import take_router
from fp4tune.integrations.vllm.step.shared_expert import take_shared_expert
from fp4tune.runtime.precompile import load_plans

logger = init_logger("vllm.fp4tune.step")
# Each changes a module if it knows its code, and then returns the problems that the module will launch. The
# last builds on the first.
_TAKERS = {
    "routers": take_router,
    "shared experts": take_shared_expert,
    "FP8 layers": take_fp8_linear,
    "16-bit layers": take_linear,
    "16-bit heads": take_head,
    "RoPE with the cache's write": take_attention,
    "Gemma's norms": take_gemma_norm,
    "norms within routers": take_normed_router,
}


def take_step(model: nn.Module, config: Any) -> None:
    if envs.VLLM_BATCH_INVARIANT:  # the order of the sums depends on the token count
        return
    problems, counts = take_plain_norms(config), Counter[str]()
    for name, take in _TAKERS.items():
        for module in model.modules():
            problems += (own := take(module, config))
            counts[name] += bool(own)
    take_normed_dense(model, config)
    if current_platform.is_cuda():
        load_plans((problem, torch.cuda.current_device()) for problem in problems)
    if taken := [f"{name}: {count}" for name, count in counts.items() if count]:
        logger.info("fp4tune also runs %s.", ", ".join(taken))
