"""`linear` and `swiglu` for a few tokens, with the weights loaded straight into registers."""

from collections.abc import Iterator
from dataclasses import replace

from fp4tune.codegen.cost import SERIAL, Work
from fp4tune.codegen.kernel import Config, Knob
from fp4tune.codegen.problem import Problem
from fp4tune.codegen.target import Target, register_limit
from fp4tune.families import gemv
from fp4tune.families.linear.common import OVERLAP
from fp4tune.families.linear.few_tokens import SPLIT, TILES, TOKENS, FewTokensKernel
from fp4tune.families.packed import format_of, layout_of, scales_late
from fp4tune.integers import ceil_div


class LinearMma(FewTokensKernel):
    name = "mma"
    template = "linear/mma.cu.j2"
    knobs = (
        TOKENS,
        TILES,
        gemv.K_WARPS,
        gemv.UNROLL,
        replace(gemv.VECTOR, values=(8, 16)),
        replace(gemv.CACHE, doc=f"{gemv.CACHE.doc}. With bypass and 8 or more tokens, activations skip L1 too"),
        Knob(
            "prefetch",
            (0, 1, 2),
            "when the next iteration's weights load: 0 after this one's mma, 1 during it, 2 before it",
        ),
        SPLIT,
        OVERLAP,
    )

    def staged_bytes(self, problem: Problem, config: Config) -> int:
        return 256 * min(problem["m"], config["tokens"]) * config["unroll"] * (1 + bool(config["prefetch"]))

    def wasteful(self, problem: Problem, target: Target, config: Config) -> str | None:
        tiles, loaded = config["tiles"], config["unroll"] * (1 + bool(config["prefetch"]))
        if tiles * loaded > 8 or (tiles * (config["tokens"] + 8 * loaded) > 96 and config["k_warps"] > 8):
            return "the loads and accumulators would take too many registers"
        if gemv.is_large(problem["n"] * problem["k"], target) and (config["vector"] < 16 or config["cache"] == "plain"):
            return "a matrix this large needs the widest loads"
        return super().wasteful(problem, target, config)

    def work(self, problem: Problem, target: Target, config: Config) -> Work:
        depth, tiles, token_tiles = 1 + bool(config["prefetch"]), config["tiles"], ceil_div(config["tokens"], 8)
        loaded = tiles * config["unroll"] * depth
        registers = 22 + 8 * token_tiles + 10 * tiles * (token_tiles - 1) + 16.5 * loaded
        if not format_of(problem).rounds_scaled_weights and tiles == 1:
            registers += 7 - 4.5 * loaded
        if scales_late(problem):
            layout = layout_of(problem)
            registers += (4 * layout.zero_points + 6 * (layout.tile_groups - 1)) * loaded
        light = loaded <= 2 and problem["m"] < 8
        limit = register_limit(32)  # which the launch bounds set for a light config
        stream = self.stream(problem, config, depth, min(registers, limit) if light else registers)
        work = gemv.work(target, config, self.schedule(problem, target, config), stream)
        work[SERIAL]["spills"] = 0.005 * work["memory"]["bytes"] * max(0, registers - limit) * light
        return work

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
