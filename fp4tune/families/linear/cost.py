"""The cost models of the kernels of `linear` and `swiglu` for few tokens."""

import itertools
import math
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

from fp4tune.codegen.cost import SERIAL, KernelCost, Work
from fp4tune.codegen.kernel import Config
from fp4tune.codegen.problem import Problem
from fp4tune.codegen.target import Target
from fp4tune.families import gemv, gemv_cost, wgmma
from fp4tune.families.linear import mma_gemm
from fp4tune.families.linear.even import MOST_TOKENS, EvenKernel
from fp4tune.families.linear.kernels import FewTokensKernel, MmaKernel, RingKernel
from fp4tune.families.packed import format_of, layout_of, scales_late
from fp4tune.formats.layout import CODE_BYTES, FEW_TOKENS, STRIP
from fp4tune.integers import ceil_div

F = TypeVar("F", bound=FewTokensKernel)
_SAFE_REGISTERS = 16  # to spare in a thread of `even`, with which ptxas spills little or nothing


def decoder_of(problem: Problem) -> str:
    """The amount that decoding counts under. Weights that are scaled after the mma take far fewer instructions."""
    return "decode_unscaled" if format_of(problem).rounds_scaled_weights else "decode_scaled"


class FewTokensCost(KernelCost[F]):
    def stream(self, problem: Problem, config: Config, depth: int, registers: float) -> gemv_cost.Stream:
        layout, tiles, unroll = layout_of(problem), config["tiles"], config.get("unroll", 1)
        tokens, row_warps = min(problem["m"], config["tokens"]), config.get("row_warps", 1)
        tile_bytes, k_tiles = 2 * (CODE_BYTES + layout.scale_tile_bytes), layout.k_tiles / config["split"]
        division = gemv.divide(layout.k_tiles, config)
        instructions = {
            decoder_of(problem): 100 * tiles * unroll,
            "mma": 32 * tiles * unroll * ceil_div(tokens, 8),
            "activations": unroll * (8 * ceil_div(tokens, 8) + 2 * tokens / row_warps),
            "loop": 20,
        }
        return gemv_cost.Stream(
            nbytes=self.kernel.tiles(problem) * layout.k_tiles * tile_bytes,
            block_bytes=tiles * row_warps * k_tiles * tile_bytes,
            x_bytes=256 * tokens * k_tiles,
            k_iters=division.k_iters,
            depth=depth,
            instructions=instructions,
            k_warps=division.warps,
            run_bytes=CODE_BYTES * unroll * division.warps,
            streams=tiles,
            padding=gemv_cost.padding(layout.k_tiles, config, division),
            sums=16 * tiles * row_warps * tokens,
            registers=registers,
        )

    def divisions(self, problem: Problem, target: Target, sizes: Iterable[int], most: int) -> list[tuple[int, int]]:
        """The tiles of a block and the split of k that give the busiest SM least to load, best first."""
        k_tiles, tokens = layout_of(problem).k_tiles, min(problem["m"], 64)
        tiles, token_blocks = self.kernel.tiles(problem), ceil_div(problem["m"], 64)

        def load(size: int, split: int) -> float:
            busiest = ceil_div(ceil_div(tiles, size) * token_blocks * split, target.usable_sms(split))
            return busiest * (size + tokens / 12) * (k_tiles / split + 2) + 4 * math.log2(split)

        splits = [split for split in (1, 2, 4, 8, 16) if split <= k_tiles]
        pairs = ((size, split) for size in sizes if size < 2 * tiles for split in splits)
        return sorted(pairs, key=lambda pair: load(*pair))[:most]

    def has_few_rows(self, problem: Problem, target: Target) -> bool:
        """Whether even blocks of one tile and 32 tokens leave SMs idle."""
        return self.kernel.tiles(problem) * ceil_div(problem["m"], 32) <= target.sms

    def is_outclassed(self, problem: Problem, target: Target) -> bool:
        many = problem["m"] > FEW_TOKENS and not self.has_few_rows(problem, target)
        return (many and not wgmma.unavailable(problem, target)) or mma_gemm.is_fastest(problem, target)

    def suitable(self, problem: Problem, target: Target, **values: Any) -> Iterator[Config]:
        """The combinations of these values that are distinct kernels."""
        k_tiles, tokens = layout_of(problem).k_tiles, min(max(problem["m"], 8), 64)
        widths = (tokens, tokens // 2) if tokens > 16 and self.has_few_rows(problem, target) else (tokens,)
        for config in self.combinations(tokens=widths, overlap=(int(target.has("pdl")),), **values):
            if not gemv.wasteful(k_tiles, 0, target, config):
                yield config


class MmaCost(FewTokensCost[MmaKernel]):
    def work(self, problem: Problem, target: Target, config: Config) -> list[Work]:
        depth, tiles, token_tiles = 1 + bool(config["prefetch"]), config["tiles"], ceil_div(config["tokens"], 8)
        loaded = tiles * config["unroll"] * depth
        registers = 22 + 8 * token_tiles + 10 * tiles * (token_tiles - 1) + 16.5 * loaded
        if not format_of(problem).rounds_scaled_weights and tiles == 1:
            registers += 7 - 4.5 * loaded
        if scales_late(problem):
            layout = layout_of(problem)
            registers += (4 * layout.zero_points + 6 * (layout.tile_groups - 1)) * loaded
        light = loaded <= 2 and problem["m"] < 8  # the launch bounds hold these to 64
        stream = self.stream(problem, config, depth, min(registers, 64) if light else registers)
        work = gemv_cost.work(target, config, self.kernel.schedule(problem, target, config), stream)
        work[SERIAL]["spills"] = 0.005 * work["memory"]["bytes"] * max(0, registers - 64) * light
        return [work]

    def shortlist(self, problem: Problem, target: Target) -> Iterator[Config]:
        m = problem["m"]
        if self.is_outclassed(problem, target):
            return
        for tiles, split in self.divisions(problem, target, (1, 2, 3, 4) if m <= 32 else (1, 2), 6 if m < 8 else 3):
            yield from self.suitable(
                problem,
                target,
                tiles=(tiles,),
                k_warps=gemv.K_WARPS.values if layout_of(problem).k_tiles <= 8 * split else (4, 8, 16),
                unroll=(1, 2) if tiles <= 3 and m <= 8 else (1,),
                vector=(16,),
                cache=("wide",),
                prefetch=(0, 1, 2),
                split=(split,),
            )


class RingCost(FewTokensCost[RingKernel]):
    def work(self, problem: Problem, target: Target, config: Config) -> list[Work]:
        token_tiles, accumulators = ceil_div(config["tokens"], 8), 7 if format_of(problem).rounds_scaled_weights else 3
        registers = 30 + 8 * token_tiles + config["tiles"] * (16 + accumulators * token_tiles)
        stream = self.stream(problem, config, config["stages"] - 1, registers)
        return [gemv_cost.work(target, config, self.kernel.schedule(problem, target, config), stream)]

    def shortlist(self, problem: Problem, target: Target) -> Iterator[Config]:
        m = problem["m"]
        if m < 8 or self.is_outclassed(problem, target):
            return
        most = 6 if m <= 32 else 4
        for size, split in self.divisions(problem, target, (1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 12, 14, 16), most):
            for tiles in (1, 2, 3) if m <= 32 else (1, 2):
                if size % tiles or (row_warps := size // tiles) > 8:
                    continue
                teams = gemv.at_least(layout_of(problem).k_tiles / split, gemv.K_WARPS)
                teams = min(teams, gemv.at_most(min(24 / row_warps, 32 / size, 16 - (row_warps > 1)), gemv.K_WARPS))
                yield from self.suitable(
                    problem,
                    target,
                    tiles=(tiles,),
                    row_warps=(row_warps,),
                    k_warps=(teams, teams // 2) if teams > 1 else (1,),
                    stages=(2, 3, 4),
                    split=(split,),
                )


class EvenCost(KernelCost[EvenKernel]):
    def work(self, problem: Problem, target: Target, config: Config) -> list[Work]:
        m, layout, speeds = problem["m"], layout_of(problem), target.speeds
        unroll, split, blocks, cycle = config["unroll"], config["split"], config["blocks"], 1e-3 / speeds.clock
        shares, division = self.kernel.shares(problem, target, config), gemv.divide(layout.k_tiles, config)
        warps, steps = division.warps * config["row_warps"] * blocks, division.k_iters * shares.passes
        k_tiles, strip_bytes = ceil_div(layout.k_tiles, split), CODE_BYTES + layout.scale_tile_bytes
        memory = layout.nbytes * self.kernel.matrices / (1e3 * speeds.sm_bandwidth * target.sms)
        share = blocks * shares.rows / STRIP * k_tiles * strip_bytes  # of the busiest SM
        step = {
            decoder_of(problem): 65 * unroll * shares.strips * cycle,
            "mma": 32 * unroll * ceil_div(shares.strips, 2) * ceil_div(m, 8) * cycle,
            "loop": (30 + 2 * m) * unroll * cycle,
            "zero_points": 8 * unroll * shares.strips * layout.zero_points * cycle,
        }
        issue = ceil_div(warps, 4) * sum(step.values())
        spilled = max(0, _SAFE_REGISTERS - self.spare_registers(problem, target, config))
        launches = self.kernel.schedule(problem, target, config).launches
        # Shares that differ, and k-tiles past the end of k, each put branches into the main loop. With neither, ptxas
        # merges two steps, which takes more registers and moves the loads among the mma.
        ragged = layout.strips % (shares.blocks * shares.passes * config["row_warps"]) > 0
        padded = gemv_cost.padding(layout.k_tiles, config, division) > 0
        merged = not (ragged or padded) and steps > 2
        return [
            {
                SERIAL: {
                    "launch": 0.5,
                    "no_overlap": 0.8 * (not config["overlap"]),
                    "split": 0.4 * (split > 1),
                    "second_launch": 0.8 * (len(launches) > 1),
                    "unroll": 0.1 * (unroll > 1),
                    "last_step": issue,
                    "reduction": 0.2 * m * shares.rows * division.warps * blocks * cycle / 8,
                    "spills": 0.005 * spilled * steps * issue,
                    "merged": 0.1 * steps * issue * merged,
                    "merged_in_full_block": 0.1 * steps * issue * merged * (division.warps * config["row_warps"] >= 16),
                    "lone_block": 0.2 * (blocks == 1),
                    "ragged": 0.05 * steps * issue * ragged,
                    "ragged_and_padded": 0.05 * steps * issue * ragged * padded * ceil_div(m, 8),
                    "split_sums": 0.3 * m * shares.rows * cycle * (split > 1),
                    "few_teams": min(m, 16) / 16 / division.warps,
                    "few_warps": 4 * issue / warps,
                    "few_loads": 0.3 * max(0, 64 / (warps * shares.strips * unroll) - 1),
                    "many_strips": 0.1 * max(0, shares.strips - 3),
                    "later_passes": 0.1 * (shares.passes - 1) * ceil_div(m, 8),
                    "k_warps": 0.01 * division.warps,
                    "lone_team": 0.1 * memory * (config["row_warps"] == 1) / division.k_iters,
                    "odd_strip": 0.2 * m * shares.rows * cycle * (shares.strips % 2),
                },
                "memory": {
                    "bytes": 0.5 * memory,
                    "share": 0.5 * share / (1e3 * speeds.sm_bandwidth),
                    "short_runs": 0.05 * memory / (division.warps * unroll),
                },
                "intake": {
                    "weights": 0.5 * share / gemv_cost.SM_INTAKE * cycle,
                    "activations": blocks * shares.passes * k_tiles * 256 * m / gemv_cost.SM_INTAKE * cycle,
                },
                "issue": {name: ceil_div(warps, 4) * steps * us for name, us in step.items()},
                "latency": {"loads": 1.5 * steps * gemv_cost.LATENCY},
            }
        ]

    def shortlist(self, problem: Problem, target: Target) -> Iterator[Config]:
        if problem["m"] > MOST_TOKENS:
            return
        k_tiles = layout_of(problem).k_tiles
        strips = self.kernel.matrices * ceil_div(problem["n"], STRIP) / target.sms  # for each SM
        k_warps = next(knob.values for knob in self.kernel.knobs if knob.name == "k_warps")
        for split, row_warps, blocks in itertools.product((1, 2, 4, 8), range(1, 9), (1, 2)):
            share = strips * split / row_warps / blocks  # of a warp
            if (split > 1 and (strips * split > 12 or 4 * split > k_tiles)) or (row_warps * blocks > 1 and share < 1.5):
                continue
            if blocks > 1 and (split > 1 or problem["m"] >= 8 or row_warps > 4):
                continue
            # An SM should have 12 to 24 warps, or as many as k allows.
            most = min(24 // (row_warps * blocks), 1.5 * k_tiles / split)
            configs = self.combinations(
                strips=(3, 4, 5, 6) if share > 4 else (2, 3, 4),
                row_warps=(row_warps,),
                k_warps=[each for each in map(int, k_warps) if most / 2 <= each <= most],
                unroll=(1, 2) if share <= 3 else (1,),
                blocks=(blocks,),
                equal=(0,),
                split=(split,),
                overlap=(int(target.has("pdl")),),
            )
            for config in configs:
                if self.kernel.wasteful(problem, target, config) or self.spare_registers(problem, target, config) < 8:
                    continue
                yield config
                if not self.kernel.wasteful(problem, target, equal := config | {"equal": 1}):
                    yield equal

    def spare_registers(self, problem: Problem, target: Target, config: Config) -> int:
        strips, warps = self.kernel.shares(problem, target, config).strips, self.kernel.warps(problem, config)
        most = 512 // ceil_div(warps * config["blocks"], 4) // 8 * 8
        layout = layout_of(problem)
        more = 3 * layout.zero_points  # for each strip
        if scales_late(problem) and problem["m"] > 8:  # each group is summed in accumulators of its own
            more += 2 + 4 * (layout.tile_groups - 1)
        return most - self.kernel.registers(problem, strips, config["unroll"]) - more * strips
