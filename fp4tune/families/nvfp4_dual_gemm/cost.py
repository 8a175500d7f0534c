"""The cost models of the NVFP4 dual GEMM's kernels."""

from collections.abc import Iterable

from fp4tune.codegen.cost import SERIAL, KernelCost, Work, resident_blocks
from fp4tune.codegen.kernel import Config
from fp4tune.codegen.problem import Problem
from fp4tune.codegen.target import Target
from fp4tune.families import wgmma_cost
from fp4tune.families.gemv_cost import LATENCY
from fp4tune.families.nvfp4_dual_gemm.kernels import MmaKernel, WgmmaKernel
from fp4tune.integers import ceil_div


def _weight_bytes(problem: Problem) -> float:
    return 2 * problem["l"] * problem["n"] * problem["k"] * 9 / 16


class WgmmaCost(wgmma_cost.DenseWgmmaCost[WgmmaKernel]):
    def work(self, problem: Problem, target: Target, config: Config) -> list[Work]:
        gemm = wgmma_cost.Gemm(
            tiles=self.kernel.tiles(problem, config),
            tokens=config["tokens"],
            k=problem["k"],
            nbytes=_weight_bytes(problem),
            x_bytes=2 * problem["l"] * problem["m"] * problem["k"],
            shared_bytes=self.kernel.shared_bytes(problem, config),
            decoder="decode" if config["vector"] == 16 else "decode_narrow",
            overlap=True,
        )
        work = wgmma_cost.work(target, config, gemm)
        work[SERIAL]["expand"] = problem["l"] * problem["m"] * problem["k"] / (1e4 * target.sms)
        return [work]

    def shortlist(self, problem: Problem, target: Target) -> Iterable[Config]:
        return self.tilings(problem, target, vector=(8 if problem["k"] % 32 else 16,))


class MmaCost(KernelCost[MmaKernel]):
    def work(self, problem: Problem, target: Target, config: Config) -> list[Work]:
        tokens, warps, tiles, speeds = config["tokens"], config["warps"], config["tiles"], target.speeds
        cycle, k_tiles = 1e-3 / speeds.clock, ceil_div(problem["k"], 64)
        busiest = ceil_div(self.kernel.schedule(problem, target, config).launches[0].grid[0], target.sms)
        waves = ceil_div(busiest, resident_blocks(target, warps, 48 + tiles * (tokens / 2 + 8), 256 * tokens))
        instructions = {
            "decode": 70 * tiles,
            "mma": 4 * 16 * 64 * tokens * tiles / speeds.tensor_rate,
            "expand": 5 * tokens / warps,
        }
        issue = busiest * warps / 4 * k_tiles * cycle
        return [
            {
                SERIAL: {"launch": 1.8, "epilogue": waves * 10 * tokens * tiles * cycle},
                "memory": {"bytes": _weight_bytes(problem) / (1e3 * speeds.sm_bandwidth * target.sms)},
                "issue": {name: issue * count for name, count in instructions.items()},
                "latency": {name: 2 * waves * k_tiles * cycle * count for name, count in instructions.items()}
                | {"loads": 0.5 * waves * k_tiles * LATENCY / config["unroll"]},
            }
        ]

    def shortlist(self, problem: Problem, target: Target) -> Iterable[Config]:
        tokens = [each for each in (8, 16, 32, 64, 128) if each < 2 * max(8, problem["m"])]
        configs = self.combinations(tokens=tokens, warps=(2, 4, 8), tiles=(1, 2, 4), unroll=(1, 2))
        return (config for config in configs if config["tokens"] <= 16 * config["warps"])
