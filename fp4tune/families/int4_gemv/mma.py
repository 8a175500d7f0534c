"""The INT4 GEMV's general kernel, which takes any shape and can split k."""

from collections.abc import Iterator

from fp4tune.codegen.cost import ModelledKernel, Work
from fp4tune.codegen.kernel import Config, Knob, Launch, Schedule
from fp4tune.codegen.problem import Problem
from fp4tune.codegen.target import Target
from fp4tune.families import gemv
from fp4tune.families.int4_gemv.tiling import row_blocks, row_k_tiles
from fp4tune.integers import ceil_div


class Int4GemvMma(ModelledKernel):
    name = "mma"
    template = "int4_gemv/mma.cu.j2"
    knobs = (
        Knob("rows", (8, 16, 32, 64), "rows in a block"),
        gemv.K_WARPS,
        gemv.UNROLL,
        gemv.VECTOR,
        gemv.CACHE,
        gemv.PREFETCH,
        gemv.SPLIT,
        gemv.OVERLAP,
    )

    def illegal(self, problem: Problem, target: Target, config: Config) -> str | None:
        return gemv.cannot_overlap(target, config)

    def wasteful(self, problem: Problem, target: Target, config: Config) -> str | None:
        if config["rows"] * config["unroll"] * (1 + config["prefetch"]) > 64:
            return "the loads would take too many registers"
        if config["vector"] < 16 and gemv.is_large(problem["m"] * problem["k"], target):
            return "a matrix this large needs loads of whole cache lines"
        if config["rows"] >= 2 * max(problem["m"], 8):
            return "a smaller block holds all the rows"
        return gemv.wasteful(row_k_tiles(problem), row_blocks(problem, config), target, config)

    def schedule(self, problem: Problem, target: Target, config: Config) -> Schedule:
        threads = 32 * gemv.divide(row_k_tiles(problem), config).warps
        whole = Launch("int4_gemv", (row_blocks(problem, config), 1, 1), threads, overlap=bool(config["overlap"]))
        return gemv.schedule(whole, config["rows"], problem["m"], target, config)

    def work(self, problem: Problem, target: Target, config: Config) -> Work:
        m, k, rows, unroll = problem["m"], problem["k"], config["rows"], config["unroll"]
        block_k, depth = k / config["split"], 1 + config["prefetch"]
        k_tiles, registers = row_k_tiles(problem), 10 + 24 * unroll + 2.75 * rows
        k_iters = gemv.divide(k_tiles, config).k_iters
        stream = gemv.Stream(
            nbytes=m * k * 17 / 32,
            block_bytes=rows * block_k * 17 / 32,
            x_bytes=block_k * (4 if problem.option("dtype") == "float32" else 2),
            k_tiles=k_tiles,
            depth=depth,
            instructions={"decode": 12 * rows * unroll, "activations": 60 * unroll},
            run_bytes=128 * unroll,
            streams=rows // 8,
            sums=rows,
            registers=registers * (0.72 if k_iters == 1 else 1.48 if depth > 1 else 1),
        )
        return gemv.work(target, config, self.schedule(problem, target, config), stream)

    def shortlist(self, problem: Problem, target: Target) -> Iterator[Config]:
        k_tiles = row_k_tiles(problem)
        shapes = self.combinations(
            rows=[rows for rows in (8, 16, 32) if rows < 2 * max(8, problem["m"])],
            k_warps=gemv.K_WARPS.values,
            unroll=(1, 2),
            vector=(16,),
            cache=("wide",),
            overlap=(int(target.has("pdl")),),
        )
        for shape in shapes:
            for config in gemv.splits(k_tiles, ceil_div(problem["m"], shape["rows"]), target, shape):
                variants = (config, config | {"prefetch": 1}) if config["split"] <= 2 else (config,)
                yield from (each for each in variants if not self.wasteful(problem, target, each))
