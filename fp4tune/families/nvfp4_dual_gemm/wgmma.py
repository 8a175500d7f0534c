"""The NVFP4 dual GEMM on Hopper's wgmma, after a launch that expands `a` to 16 bits."""

from collections.abc import Iterable
from dataclasses import replace

from fp4tune.codegen.cost import SERIAL, Work
from fp4tune.codegen.kernel import Config, Knob, Launch, Schedule
from fp4tune.codegen.problem import Problem
from fp4tune.codegen.target import Target
from fp4tune.families import wgmma
from fp4tune.integers import ceil_div, round_up


class DualGemmWgmma(wgmma.WgmmaKernel):
    template = "nvfp4_dual_gemm/wgmma.cu.j2"
    gated = True
    knobs = (*wgmma.KNOBS, Knob("vector", (8, 16), "bytes of codes in one cp.async"))

    def chunk_bytes(self, problem: Problem, config: Config) -> int:
        return 64 * config["groups"] * (36 * config["unroll"] + 4 * bool(problem["k"] % 64))

    def illegal(self, problem: Problem, target: Target, config: Config) -> str | None:
        if problem["k"] % (2 * config["vector"]):
            return f"rows of {problem['k'] // 2} bytes are not aligned for {config['vector']}-byte copies"
        return super().illegal(problem, target, config)

    def wasteful(self, problem: Problem, target: Target, config: Config) -> str | None:
        if config["vector"] == 8 and problem["k"] % 32 == 0:
            return "wider copies are possible"
        return super().wasteful(problem, target, config)

    def schedule(self, problem: Problem, target: Target, config: Config) -> Schedule:
        m, l, k_tiles = problem["m"], problem["l"], problem["k"] // 64
        main = self.launch("dual_gemm", problem, target, config, overlap=k_tiles > 0)
        if main.grid[0] <= target.usable_sms(main.cluster):
            # With PDL, blocks start while `expand` still holds some SMs, and two could land on one of the others.
            # Asking for over half of the shared memory keeps them on an SM each.
            main = replace(main, shared_bytes=max(main.shared_bytes, round_up(target.shared_bytes // 2 + 1, 1024)))
        expand = Launch("expand", (l * ceil_div(m, 32) * ceil_div(k_tiles, 4), 1, 1), 256)
        return Schedule((expand, main), 128 * l * m * k_tiles) if k_tiles else Schedule((main,))

    def weight_bytes(self, problem: Problem) -> float:
        return 2 * problem["l"] * problem["n"] * problem["k"] * 9 / 16

    def decoder(self, problem: Problem, config: Config) -> str:
        return "decode" if config["vector"] == 16 else "decode_narrow"

    def work(self, problem: Problem, target: Target, config: Config) -> Work:
        work = super().work(problem, target, config)
        work[SERIAL]["expand"] = problem["l"] * problem["m"] * problem["k"] / (1e4 * target.sms)
        return work

    def shortlist(self, problem: Problem, target: Target) -> Iterable[Config]:
        return self.tilings(problem, target, vector=(8 if problem["k"] % 32 else 16,))
