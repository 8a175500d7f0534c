"""The expert layer's kernels, and which of them serves a problem that has not been tuned.

They have no cost model: on measured layers one chose no better than these rules, and did not shorten a search.
"""

from fp4tune.codegen.kernel import Config
from fp4tune.codegen.problem import Problem
from fp4tune.codegen.target import Target
from fp4tune.families import wgmma
from fp4tune.families.moe.bulk import MoeBulk
from fp4tune.families.moe.direct import MoeDirect
from fp4tune.families.moe.gemm import MoeGemm
from fp4tune.families.moe.launches import mean_tokens
from fp4tune.families.moe.ring import MoeRing
from fp4tune.families.moe.wgmma import MoeWgmma

KERNELS = DIRECT, BULK, RING, WGMMA, GEMM = MoeDirect(), MoeBulk(), MoeRing(), MoeWgmma(), MoeGemm()


def default(problem: Problem, target: Target) -> Config:
    if problem["m"] == 1 and problem["top"] <= 32:  # a down block has a warp for each choice
        return DIRECT.default(problem, target)
    if mean_tokens(problem) >= 8 and problem["m"] > 16 and not wgmma.unavailable(problem, target):
        return WGMMA.default(problem, target)
    if mean_tokens(problem) >= 16 and problem["m"] > 16 and not target.has("wgmma"):
        config = GEMM.default(problem, target)
        if all(launch.grid[0] < 1 << 31 for launch in GEMM.schedule(problem, target, config).launches):
            return config
    return (BULK if target.has("tma") else RING).default(problem, target)
