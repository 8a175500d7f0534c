"""`linear` and `swiglu` on the multistage mma.sync main loop, for many tokens on cards without wgmma."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from fp4tune.codegen.cost import SERIAL, SM_INTAKE, ModelledKernel, Work
from fp4tune.codegen.kernel import Config, Knob, Launch, Schedule
from fp4tune.codegen.problem import Problem
from fp4tune.codegen.target import Target
from fp4tune.families import gemm, gemv
from fp4tune.families.linear.common import OVERLAP, gemm_is_fastest
from fp4tune.families.packed import layout_of
from fp4tune.integers import ceil_div, round_up

SPLIT = Knob("split", (1, 2, 3, 4, 6, 8, 16), "split-K: the most blocks that divide the k of one tile in the last wave")
_MOST_WORKSPACE = 400 << 10  # bytes for each SM that the split-K of a default may take


class Waves(NamedTuple):
    """How the tiles fall into waves."""

    wave: int  # the blocks that the GPU runs at once
    waves: int  # that are full
    rest: int  # the tiles of the last wave, which alone is split along k


def _suits(m: int, tokens: int) -> bool:
    """Whether a tile is wide enough to decode the weights only a few times, and pads m by at most 15%."""
    return tokens >= min(m / 4, 64) and round_up(m, tokens) <= 1.15 * m


class LinearGemm(ModelledKernel):
    name = "gemm"
    template = "linear/gemm.cu.j2"
    knobs = (gemm.TOKENS, gemm.TILES, gemm.ROW_WARPS, gemm.K_WARPS, gemm.STAGES, SPLIT, OVERLAP)

    def __init__(self, *, gated: bool) -> None:
        self.matrices = 1 + gated

    def tiles(self, problem: Problem, config: Config) -> int:
        return ceil_div(problem["m"], config["tokens"]) * ceil_div(self.matrices * problem["n"], gemm.rows(config))

    def waves(self, problem: Problem, target: Target, config: Config) -> Waves:
        """A wave must fill every SM. If it left room, one SM might get two whole tiles and another none."""
        wave = target.sms * max(1, gemm.resident(problem, target, config))
        return Waves(wave, *divmod(self.tiles(problem, config), wave))

    def illegal(self, problem: Problem, target: Target, config: Config) -> str | None:
        if reason := gemv.cannot_overlap(target, config):
            return reason
        if config["split"] > layout_of(problem).k_tiles:
            return "k has fewer k-tiles than the split has parts"
        if config["split"] > 1 and target.sms == 1:
            return "one SM has no last wave to fill"
        return gemm.illegal(problem, config)

    def wasteful(self, problem: Problem, target: Target, config: Config) -> str | None:
        if not _suits(problem["m"], config["tokens"]):
            return "the tile's tokens do not match the problem's"
        if gemm.rows(config) >= max(128, 2 * self.matrices * problem["n"]):
            return "a smaller tile holds all the rows"
        if (split := config["split"]) > 1:
            if not 0 < self.waves(problem, target, config).rest * split <= 8 * target.sms:
                return "fewer blocks along k fill the last wave"
            if 2 * split > layout_of(problem).k_tiles:
                return "the parts of k would be too short for a pipeline"
        return gemm.wasteful(problem, target, config)

    def schedule(self, problem: Problem, target: Target, config: Config) -> Schedule:
        tiles, threads = self.tiles(problem, config), 32 * gemm.warps(config)
        shared = gemm.shared_bytes(problem, config)
        whole = Launch("linear", (tiles, 1, 1), threads, shared, overlap=bool(config["overlap"]))
        if config["split"] == 1:
            return Schedule((whole,))
        # A call with fewer tokens has a different last wave. The kernel splits that into at most `pieces` blocks.
        wave, waves, rest = self.waves(problem, target, config)
        pieces, sums = round_up(max(1, rest * config["split"]), wave), config["tokens"] * gemm.rows(config)
        grid = (ceil_div(sums // self.matrices, 4 * 256), min(tiles, wave - 1, pieces // 2), 1)
        add = Launch("add_splits", grid, 256, overlap=target.has("pdl"))
        return Schedule((replace(whole, grid=(wave, waves + pieces // wave, 1)), add), 4 * sums * pieces)

    def work(self, problem: Problem, target: Target, config: Config) -> Work:
        layout, split, m = layout_of(problem), config["split"], problem["m"]
        wave, waves, rest = self.waves(problem, target, config)
        whole, last = waves * wave // target.sms, ceil_div(rest * split, target.sms)  # blocks on the busiest SM
        k_tiles = whole * layout.k_tiles + last * ceil_div(layout.k_tiles, split)
        load = gemm.SmLoad(whole + last, k_tiles, layout.nbytes * self.matrices)
        work = gemm.work(problem, target, config, load)
        sums = rest * split * min(m, config["tokens"]) * gemm.rows(config) * (split > 1)
        work[SERIAL]["second_launch"] = 2.0 * (split > 1)
        work[SERIAL]["split_sums"] = 4e-3 * sums / (target.sms * SM_INTAKE * target.speeds.clock)
        return work

    def shortlist(self, problem: Problem, target: Target) -> Iterator[Config]:
        if not gemm_is_fastest(problem, target):
            return
        widths = (tokens for tokens in gemm.TOKENS.values if _suits(problem["m"], tokens))
        for tokens, (tiles, row_warps, k_warps) in itertools.product(widths, gemm.WARP_SHAPES):
            shape = {"tokens": tokens, "tiles": tiles, "row_warps": row_warps, "k_warps": k_warps}
            if gemm.illegal(problem, shape) or gemm.rows(shape) < min(tokens, 128):  # x would outweigh the weights
                continue
            for stages in gemm.useful_stages(problem, target, shape):
                config = {"kernel": self.name, **shape, "stages": stages}
                for split in self._splits(problem, target, config):
                    yield config | {"split": split, "overlap": int(target.has("pdl"))}

    def _splits(self, problem: Problem, target: Target, config: Config) -> list[int]:
        """1, and the split that shortens the last wave most. Each block counts as four more k-tiles."""
        k_tiles, (wave, _, rest) = layout_of(problem).k_tiles, self.waves(problem, target, config)
        waves = _MOST_WORKSPACE * target.sms // (4 * config["tokens"] * gemm.rows(config) * wave)
        most = min(k_tiles / 3, waves * wave / max(1, rest))
        splits = (split for split in SPLIT.values if split <= max(1, most))
        return sorted({1, min(splits, key=lambda split: ceil_div(rest * split, target.sms) * (k_tiles / split + 4))})
