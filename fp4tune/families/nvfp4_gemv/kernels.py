"""The kernel of the NVFP4 GEMV: its knobs, limits and launches."""

from __future__ import annotations

from fp4tune.codegen.kernel import Config, Knob, Launch, Schedule, TemplateKernel
from fp4tune.codegen.problem import Problem
from fp4tune.codegen.target import Target
from fp4tune.families import gemv
from fp4tune.integers import ceil_div

ROWS = Knob("rows", (1, 2, 4, 8), "rows that a warp multiplies by each k-tile of the vector")


def _k_tiles(problem: Problem, config: Config) -> int:
    """The k-tiles in a row. A k-tile is what a whole warp loads of it at once."""
    return ceil_div(problem["k"] // 2, 32 * config["vector"])


def _row_blocks(problem: Problem, config: Config) -> int:
    return problem["l"] * ceil_div(problem["m"], config["rows"] * config["row_warps"])


class DotKernel(TemplateKernel):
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
