"""The NVFP4 GEMV's kernel, which takes dot products without tensor cores."""

from collections.abc import Iterator
from typing import Any

from fp4tune.codegen.cost import ModelledKernel, Work
from fp4tune.codegen.kernel import Config, Knob, Launch, Schedule
from fp4tune.codegen.problem import Problem
from fp4tune.codegen.target import Target
from fp4tune.families import gemv
from fp4tune.integers import ceil_div

ROWS = Knob("rows", (1, 2, 4, 8), "rows that a warp multiplies by each k-tile of the vector")


def _k_tiles(problem: Problem, config: Config) -> int:
    """The k-tiles in a row. A k-tile is one vector load by each lane of a warp."""
    return ceil_div(problem["k"] // 2, 32 * config["vector"])


def _row_blocks(problem: Problem, config: Config) -> int:
    return problem["l"] * ceil_div(problem["m"], config["rows"] * config["row_warps"])


class Nvfp4GemvDot(ModelledKernel):
    name = "dot"
    template = "nvfp4_gemv/dot.cu.j2"
    knobs = (
        ROWS,
        Knob("row_warps", (1, 2, 4), "warps along m in a block"),
        gemv.K_WARPS,
        gemv.UNROLL,
        gemv.VECTOR,
        gemv.CACHE,
        gemv.PREFETCH,
        gemv.SPLIT,
        Knob("decode", ("table", "hardware"), "table: byte lookups and dp4a; hardware: Blackwell's E2M1 conversion"),
        gemv.OVERLAP,
    )

    def illegal(self, problem: Problem, target: Target, config: Config) -> str | None:
        if config["decode"] == "hardware" and not target.has("cvt_e2m1"):
            return f"{target.arch} has no E2M1 conversion"
        if problem["k"] % (2 * config["vector"]):
            return f"rows of {problem['k'] // 2} bytes are not aligned for {config['vector']}-byte loads"
        if config["rows"] > problem["m"]:
            return "the matrix has fewer rows than a warp takes"
        return gemv.cannot_overlap(target, config)

    def wasteful(self, problem: Problem, target: Target, config: Config) -> str | None:
        in_flight = config["rows"] * config["unroll"] * config["vector"]
        if in_flight * (1 + config["prefetch"]) > 128:
            return "the loads would take too many registers"
        if gemv.is_large(problem["m"] * problem["k"] * problem["l"], target):
            if in_flight < 32:
                return "too few bytes are in flight for a matrix this large"
            if config["vector"] == 4 and problem["k"] > 512:
                return "each scale would be loaded twice"
        if config["row_warps"] > 1 and config["row_warps"] * config["k_warps"] > 4:
            return "the block is large enough without more rows"
        return gemv.wasteful(_k_tiles(problem, config), _row_blocks(problem, config), target, config)

    def schedule(self, problem: Problem, target: Target, config: Config) -> Schedule:
        threads = 32 * gemv.divide(_k_tiles(problem, config), config).warps * config["row_warps"]
        whole = Launch("nvfp4_gemv", (_row_blocks(problem, config), 1, 1), threads, overlap=bool(config["overlap"]))
        return gemv.schedule(whole, config["rows"] * config["row_warps"], problem["m"] * problem["l"], target, config)

    def work(self, problem: Problem, target: Target, config: Config) -> Work:
        k, rows, words = problem["k"], config["rows"], config["unroll"] * config["vector"] / 4
        block_k, depth = k / config["split"], 1 + config["prefetch"]
        k_tiles, loads = _k_tiles(problem, config), (rows + 1) * words / 4
        k_iters = gemv.divide(k_tiles, config).k_iters
        registers = 23 + 4.6 * loads if k_iters == 1 else 29 + 6.7 * loads
        if depth > 1 and k_iters > 1:
            registers = 29 + 13 * loads if k_iters == 2 else 55 + 18 * loads
        stream = gemv.Stream(
            nbytes=problem["l"] * problem["m"] * k * 9 / 16,
            block_bytes=rows * config["row_warps"] * block_k * 9 / 16,
            x_bytes=block_k * 9 / 16,
            k_tiles=k_tiles,
            depth=depth,
            instructions={"decode": 12 * rows * words, "activations": 14 * words},
            run_bytes=128 * words,
            streams=rows,
            sums=rows * config["row_warps"],
            registers=registers,
        )
        work = gemv.work(target, config, self.schedule(problem, target, config), stream)
        # A block that takes whole rows at once reads consecutive memory.
        work["memory"]["scattered"] = 0.05 * work["memory"]["bytes"] * (1 - 1 / k_iters)
        work["memory"]["short_tile"] = 0.1 * work["memory"]["bytes"] * (64 * config["vector"] * k_tiles / k - 1)
        return work

    def shortlist(self, problem: Problem, target: Target) -> Iterator[Config]:
        for shape in self._shapes(problem, target):
            k_tiles = _k_tiles(problem, shape)
            for config in gemv.splits(k_tiles, _row_blocks(problem, shape), target, shape):
                # Long loops of few warps are fast on some shapes and a third slower on others. The cause is unknown.
                if gemv.divide(k_tiles, config).k_iters > 4 and config["k_warps"] != gemv.K_WARPS.values[-1]:
                    continue
                # A large batch of tiny matrices has no config that is worth a trial, and still needs a default.
                if problem["m"] < 8 or not self.wasteful(problem, target, config):
                    yield config
                if not self.wasteful(problem, target, ahead := config | {"prefetch": 1}):
                    yield ahead

    def _shapes(self, problem: Problem, target: Target) -> Iterator[dict[str, Any]]:
        """The blocks on the shortlist, before k is split."""
        m, k = problem["m"], problem["k"]
        widest = min(8 if k % 32 else 16, gemv.VECTOR.at_least(k / 64))
        for k_warps in gemv.K_WARPS.values:
            yield from self.combinations(
                rows=[rows for rows in ROWS.values if rows <= m],
                row_warps={1: (2, 4), 2: (1, 2)}.get(k_warps, (1,)),
                k_warps=(k_warps,),
                unroll=(1, 2),
                vector=(16, 8) if widest == 16 and k <= 4096 else (widest,),  # 8 pads a short row less
                cache=("wide" if k_warps >= 8 else "bypass",),
                overlap=(int(target.has("pdl")),),
            )
