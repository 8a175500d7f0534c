"""What `mma` and `ring` share. Both multiply a few tokens by tiles of 16 rows of weights, with mma.sync."""

import math
from abc import abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from fp4tune.codegen.cost import ModelledKernel
from fp4tune.codegen.kernel import Config, Knob, Launch, Schedule
from fp4tune.codegen.problem import Problem
from fp4tune.codegen.target import Target
from fp4tune.families import gemv, wgmma
from fp4tune.families.linear.common import decoder_of, gemm_is_fastest
from fp4tune.families.packed import layout_of
from fp4tune.formats.layout import CODE_BYTES, FEW_TOKENS
from fp4tune.integers import ceil_div, round_up

TOKENS = Knob("tokens", (8, 16, 32, 64), "the most tokens in a block")
TILES = Knob("tiles", (1, 2, 3, 4), "tiles of 16 rows of weights for each warp")
SPLIT = replace(gemv.SPLIT, values=(1, 2, 4, 8, 16))


class FewTokensKernel(ModelledKernel):
    def __init__(self, *, gated: bool) -> None:
        self.gated = gated

    @abstractmethod
    def staged_bytes(self, problem: Problem, config: Config) -> int:
        """The shared memory in which the warps of one k-slice stage their operands."""

    def tiles(self, problem: Problem) -> int:
        return ceil_div(problem["n"], 8 if self.gated else 16)

    def blocks(self, problem: Problem, config: Config) -> int:
        across = ceil_div(self.tiles(problem), config["tiles"] * config.get("row_warps", 1))
        return across * ceil_div(problem["m"], config["tokens"])

    def illegal(self, problem: Problem, target: Target, config: Config) -> str | None:
        if reason := gemv.cannot_overlap(target, config):
            return reason
        if config["tokens"] * config["tiles"] > 128:
            return "the accumulators would not fit in registers"
        return None

    def wasteful(self, problem: Problem, target: Target, config: Config) -> str | None:
        m = problem["m"]
        if config["tokens"] != min(max(m, 8), 64) and (m <= 32 or config["tokens"] != 32):
            return "the block's tokens do not match the problem's"
        blocks, tiles = self.blocks(problem, config), config["tiles"] * config.get("row_warps", 1)
        if tiles >= 2 * self.tiles(problem):
            return "a smaller block holds all the rows"
        if gemv.is_large(problem["n"] * problem["k"], target):
            waves, warps = blocks * config["split"] / target.sms, config["k_warps"] * config.get("row_warps", 1)
            if m > FEW_TOKENS and not wgmma.unavailable(problem, target):
                return "wgmma is far faster on this many tokens"
            if waves < 0.7 * math.ceil(waves) and (tiles > 1 or config["split"] > 1):
                return "the blocks would leave too many SMs idle"
            if math.ceil(waves) * warps < 7:
                return "too few warps would be at work"
            if 8 * tiles < min(m, config["tokens"]) and self.tiles(problem) > 1.4 * target.sms:
                return "the activations would outweigh the weights too far"
        return gemv.wasteful(layout_of(problem).k_tiles, blocks, target, config)

    def schedule(self, problem: Problem, target: Target, config: Config) -> Schedule:
        k_slices, row_warps = gemv.divide(layout_of(problem).k_tiles, config).warps, config.get("row_warps", 1)
        tokens, rows = min(problem["m"], config["tokens"]), 16 * config["tiles"] * row_warps
        shared = k_slices * max(self.staged_bytes(problem, config), round_up(4 * tokens * (rows + 4), 128))
        grid, threads = (self.blocks(problem, config), 1, 1), 32 * k_slices * row_warps
        whole = Launch("linear", grid, threads, shared, overlap=bool(config["overlap"]))
        return gemv.schedule(whole, tokens * rows, problem["m"] * problem["n"], target, config, 1 + self.gated)

    def stream(self, problem: Problem, config: Config, depth: int, registers: float) -> gemv.Stream:
        layout, tiles, unroll = layout_of(problem), config["tiles"], config.get("unroll", 1)
        tokens, row_warps = min(problem["m"], config["tokens"]), config.get("row_warps", 1)
        tile_bytes, k_tiles = 2 * (CODE_BYTES + layout.scale_tile_bytes), layout.k_tiles / config["split"]
        instructions = {
            decoder_of(problem): 100 * tiles * unroll,
            "mma": 32 * tiles * unroll * ceil_div(tokens, 8),
            "activations": unroll * (8 * ceil_div(tokens, 8) + 2 * tokens / row_warps),
            "loop": 20,
        }
        return gemv.Stream(
            nbytes=self.tiles(problem) * layout.k_tiles * tile_bytes,
            block_bytes=tiles * row_warps * k_tiles * tile_bytes,
            x_bytes=256 * tokens * k_tiles,
            k_tiles=layout.k_tiles,
            depth=depth,
            instructions=instructions,
            run_bytes=CODE_BYTES * unroll,
            streams=tiles,
            sums=16 * tiles * row_warps * tokens,
            registers=registers,
        )

    def divisions(self, problem: Problem, target: Target, sizes: Iterable[int], most: int) -> list[tuple[int, int]]:
        """The tiles of a block and the split of k that give the busiest SM least to load, best first."""
        k_tiles, tokens = layout_of(problem).k_tiles, min(problem["m"], 64)
        tiles, token_blocks = self.tiles(problem), ceil_div(problem["m"], 64)

        def load(size: int, split: int) -> float:
            busiest = ceil_div(ceil_div(tiles, size) * token_blocks * split, target.usable_sms(split))
            return busiest * (size + tokens / 12) * (k_tiles / split + 2) + 4 * math.log2(split)

        splits = [split for split in (1, 2, 4, 8, 16) if split <= k_tiles]
        pairs = ((size, split) for size in sizes if size < 2 * tiles for split in splits)
        return sorted(pairs, key=lambda pair: load(*pair))[:most]

    def has_few_rows(self, problem: Problem, target: Target) -> bool:
        """Whether even blocks of one tile and 32 tokens leave SMs idle."""
        return self.tiles(problem) * ceil_div(problem["m"], 32) <= target.sms

    def is_outclassed(self, problem: Problem, target: Target) -> bool:
        """Whether a kernel for many tokens is so much faster that this one needs no shortlist."""
        many = problem["m"] > FEW_TOKENS and not self.has_few_rows(problem, target)
        return (many and not wgmma.unavailable(problem, target)) or gemm_is_fastest(problem, target)

    def suitable(self, problem: Problem, target: Target, **values: Any) -> Iterator[Config]:
        """The combinations of these values that are distinct kernels."""
        k_tiles, tokens = layout_of(problem).k_tiles, min(max(problem["m"], 8), 64)
        widths = (tokens, tokens // 2) if tokens > 16 and self.has_few_rows(problem, target) else (tokens,)
        for config in self.combinations(tokens=widths, overlap=(int(target.has("pdl")),), **values):
            if not gemv.wasteful(k_tiles, 0, target, config):
                yield config
