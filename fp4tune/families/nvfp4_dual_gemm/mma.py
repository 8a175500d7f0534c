"""The NVFP4 dual GEMM on mma.sync, for every architecture."""

from collections.abc import Iterable

from fp4tune.codegen.cost import LATENCY, SERIAL, ModelledKernel, Work, resident_blocks
from fp4tune.codegen.kernel import Config, Knob, Launch, Schedule
from fp4tune.codegen.problem import Problem
from fp4tune.codegen.target import Target
from fp4tune.integers import ceil_div


class DualGemmMma(ModelledKernel):
    name = "mma"
    template = "nvfp4_dual_gemm/mma.cu.j2"
    knobs = (
        Knob("tokens", (8, 16, 32, 64, 128), "rows of a in a block"),
        Knob("warps", (2, 4, 8), "warps in a block"),
        Knob("tiles", (1, 2, 4), "tiles of 8 columns for each warp"),
        Knob("unroll", (1, 2), "k-tiles of 64 in the body of the main loop"),
    )

    def illegal(self, problem: Problem, target: Target, config: Config) -> str | None:
        if config["tokens"] * config["tiles"] > 256:
            return "the accumulators would not fit in registers"
        return None

    def wasteful(self, problem: Problem, target: Target, config: Config) -> str | None:
        if config["tokens"] >= 2 * max(8, problem["m"]):
            return "a smaller block holds all the rows"
        if config["tokens"] > 16 * config["warps"]:
            return "too few threads would expand a"
        if config["tokens"] * config["tiles"] < min(problem["m"], 256 if target.has("wgmma") else 64):
            return "the operands would be decoded too many times"
        return None

    def schedule(self, problem: Problem, target: Target, config: Config) -> Schedule:
        columns = ceil_div(problem["n"], 8 * config["tiles"] * config["warps"])
        blocks = problem["l"] * ceil_div(problem["m"], config["tokens"]) * columns
        return Schedule((Launch("dual_gemm", (blocks, 1, 1), 32 * config["warps"]),))

    def work(self, problem: Problem, target: Target, config: Config) -> Work:
        tokens, warps, tiles, speeds = config["tokens"], config["warps"], config["tiles"], target.speeds
        cycle, k_tiles = target.cycle_us, ceil_div(problem["k"], 64)
        busiest = ceil_div(self.schedule(problem, target, config).launches[0].grid[0], target.sms)
        waves = ceil_div(busiest, resident_blocks(target, warps, 48 + tiles * (tokens / 2 + 8), 256 * tokens))
        instructions = {
            "decode": 70 * tiles,
            "mma": 4 * 16 * 64 * tokens * tiles / speeds.tensor_rate,
            "expand": 5 * tokens / warps,
        }
        issue = busiest * warps / 4 * k_tiles * cycle
        return {
            SERIAL: {"launch": 1.8, "epilogue": waves * 10 * tokens * tiles * cycle},
            "memory": {"bytes": target.read_us(2 * problem["l"] * problem["n"] * problem["k"] * 9 / 16)},
            "issue": {name: issue * count for name, count in instructions.items()},
            "latency": {name: 2 * waves * k_tiles * cycle * count for name, count in instructions.items()}
            | {"loads": 0.5 * waves * k_tiles * LATENCY / config["unroll"]},
        }

    def shortlist(self, problem: Problem, target: Target) -> Iterable[Config]:
        tokens = [each for each in (8, 16, 32, 64, 128) if each < 2 * max(8, problem["m"])]
        configs = self.combinations(tokens=tokens, warps=(2, 4, 8), tiles=(1, 2, 4), unroll=(1, 2))
        return (config for config in configs if config["tokens"] <= 16 * config["warps"])
