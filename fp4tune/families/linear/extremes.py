"""Hopper's defaults for `linear` and `swiglu` on matrices with few rows, or very short ones.

Latency sets the time of these, so each kernel's own rule, which balances bytes, does badly on them.
The thresholds are fitted to H100 timings of matrices such as `benchmarks/defaults.py --draw` makes.
"""

from fp4tune.codegen.kernel import Config
from fp4tune.codegen.problem import Problem
from fp4tune.codegen.target import Target
from fp4tune.families import gemv
from fp4tune.families.linear.kernels import MmaKernel, RingKernel, layout_of
from fp4tune.formats.layout import FEW_TOKENS
from fp4tune.integers import ceil_div


def default(mma: MmaKernel, ring: RingKernel, problem: Problem, target: Target) -> Config | None:
    """None if the matrix is an ordinary one."""
    return _in_registers(mma, problem, target) if problem["m"] <= 4 else _in_a_ring(ring, problem, target)


def _in_registers(mma: MmaKernel, problem: Problem, target: Target) -> Config | None:
    all_tiles, all_k_tiles, loads = mma.tiles(problem), layout_of(problem).k_tiles, {"vector": 16, "cache": "wide"}
    if all_k_tiles <= 2 and all_tiles > 16 * target.sms:  # too short to share among warps
        return mma.fitted(problem, target, tiles=2, k_warps=1, unroll=1, prefetch=all_k_tiles - 1, split=1, **loads)
    if all_tiles > 1.4 * target.sms or all_k_tiles > 400:
        return None
    # Split-K within a cluster cuts k so fine that a warp has about one iteration.
    tiles = 2 if all_tiles > 16 and all_tiles * all_k_tiles > 8 * target.sms else 1
    blocks = ceil_div(all_tiles, tiles)
    split = gemv.at_most(min(gemv.LARGEST_CLUSTER, all_k_tiles / 3, 4 * target.sms / blocks), gemv.SPLIT)
    k_tiles = ceil_div(all_k_tiles, split)
    k_warps = 16 if k_tiles > 16 or blocks * split <= target.sms / 2 else 8
    unroll = 2 if k_tiles > k_warps else 1
    knobs = {"tiles": tiles, "k_warps": k_warps, "unroll": unroll, "prefetch": int(k_tiles > k_warps * unroll)}
    return mma.fitted(problem, target, split=split, **knobs, **loads)


def _in_a_ring(ring: RingKernel, problem: Problem, target: Target) -> Config | None:
    m, tiles, k_tiles = problem["m"], ring.tiles(problem), layout_of(problem).k_tiles
    blocks, knobs = tiles * ceil_div(m, 32), {"tokens": min(m, 32), "stages": 3 if m <= 16 else 2}
    if m <= FEW_TOKENS and k_tiles <= 3 and tiles > 8 * target.sms:  # too short to share among warps
        row_warps = 6 if m > 16 and 20 * target.sms < blocks <= 24 * target.sms else 4  # 6 puts two blocks on each SM
        return ring.fitted(problem, target, tiles=2, row_warps=row_warps, k_warps=1, split=1, **knobs)
    # Otherwise a tile has its own blocks, if that leaves no SM more than one, or if wgmma would be mostly idle.
    if m <= 16:
        split = gemv.at_most(min(gemv.LARGEST_CLUSTER, k_tiles / 6, 1.5 * target.sms / blocks), gemv.SPLIT)
        k_warps, suits = 16, blocks * split <= target.sms and blocks * k_tiles <= 54 * target.sms
    else:
        split = gemv.at_most(min(16, k_tiles / 3, 1.5 * target.sms / blocks), gemv.SPLIT)
        k_warps, suits = 8 if blocks * split <= target.sms else 4, blocks <= (target.sms if k_tiles <= 4 else 12)
    return ring.fitted(problem, target, tiles=1, row_warps=1, k_warps=k_warps, split=split, **knobs) if suits else None
