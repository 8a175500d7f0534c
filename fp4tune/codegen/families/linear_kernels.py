"""The kernels that multiply 16-bit activations by packed weights, for `linear` and `swiglu` alike."""

from dataclasses import replace

from fp4tune.codegen.families import gemv, wgmma
from fp4tune.codegen.kernel import Boxes, Config, Knob, Launch, Schedule, TemplateKernel, ceil_div
from fp4tune.codegen.layout import CODE_BYTES, Layout
from fp4tune.codegen.problem import Problem
from fp4tune.codegen.target import Target

FEW_TOKENS = 64  # up to here, no weight is ever rounded
OVERLAP = Knob("overlap", (0, 1), "start while the kernel before still runs, and fetch weights meanwhile")


def layout_of(problem: Problem) -> Layout:
    options = (problem.option(name) for name in ("weights", "group_size", "zero_points", "scale_dtype"))
    return Layout.of(problem["n"], problem["k"], *options)


class MmaKernel(TemplateKernel):
    name = "mma"
    template = "linear_mma.cu.j2"
    knobs = (
        Knob("tokens", (8, 16, 32, 64), "most tokens in a block"),
        Knob("tiles", (1, 2, 3, 4), "tiles of 16 rows of weights in a block"),
        gemv.K_WARPS,
        gemv.UNROLL,
        replace(gemv.VECTOR, values=(8, 16)),
        gemv.CACHE,
        gemv.PREFETCH,
        replace(gemv.SPLIT, values=(1, 2, 4, 8, 16)),
        OVERLAP,
    )

    def __init__(self, *, gated: bool) -> None:
        self.gated = gated

    def _blocks(self, problem: Problem, config: Config) -> int:
        columns = config["tiles"] * config.get("row_warps", 1) * (8 if self.gated else 16)
        return ceil_div(problem["n"], columns) * ceil_div(problem["m"], config["tokens"])

    def illegal(self, problem: Problem, target: Target, config: Config) -> str | None:
        if config["overlap"] and target.capability < 90:
            return f"{target.arch} cannot overlap launches"
        if config["tokens"] * config["tiles"] > 128:
            return "the sums would not fit in registers"
        return None

    def wasteful(self, problem: Problem, target: Target, config: Config) -> str | None:
        m, tiles, loaded = problem["m"], config["tiles"], config["unroll"] * (1 + config["prefetch"])
        if config["tokens"] != min(max(m, 8), 64) and (m <= 32 or config["tokens"] != 32):
            return "the block's tokens do not match the problem's"
        if tiles * loaded > 8 or (tiles * (config["tokens"] + 8 * loaded) > 96 and config["k_warps"] > 8):
            return "the loads and sums would take too many registers"
        if problem["n"] * problem["k"] > target.sms << 15:
            if config["vector"] < 16 or config["cache"] == "plain":
                return "a matrix this large needs the widest loads"
            if target.arch == "sm_90a" and m > FEW_TOKENS:
                return "wgmma is far faster on this many tokens"
        return gemv.wasteful(layout_of(problem).steps, self._blocks(problem, config), target, config)

    def schedule(self, problem: Problem, target: Target, config: Config) -> Schedule:
        warps, tokens = gemv.divide(layout_of(problem).steps, config).warps, min(problem["m"], config["tokens"])
        staged, sums = 256 * config["unroll"] * (1 + config["prefetch"]), 64 * config["tiles"] + 16
        grid, shared = (self._blocks(problem, config), config["split"], 1), warps * 128 * ceil_div(tokens * max(staged, sums), 128)
        main = Launch("linear", grid, 32 * warps, shared, overlap=bool(config["overlap"]))
        if config["split"] == 1:
            return Schedule((main,))
        outputs = problem["m"] * problem["n"]
        return Schedule((main, gemv.add_splits(outputs, target)), 4 * outputs * config["split"] * (1 + self.gated))

    def default(self, problem: Problem, target: Target) -> Config:
        m, rows = problem["m"], problem["n"] * (1 + self.gated)
        tiles = 1 if m <= 4 else gemv.power_of_two(min(4 if m <= 32 else 2, rows / (15 * target.sms)), (1, 2, 4))
        config: Config = {"kernel": self.name, "tokens": min(max(m, 8), 64), "tiles": tiles}
        warps_per_sm = 32 if m <= 4 else 16 if config["tokens"] * tiles <= 32 else 8
        division = gemv.one_wave(layout_of(problem).steps, self._blocks(problem, config), target, warps_per_sm)
        config = {
            **config,
            **division,
            "split": min(16, int(division["split"])),
            "overlap": int(target.capability >= 90),
        }
        while self.schedule(problem, target, config).launches[0].shared_bytes > target.shared_bytes:
            config = {**config, "k_warps": config["k_warps"] // 2}
        return config


class RingKernel(MmaKernel):
    name = "ring"
    template = "linear_ring.cu.j2"
    knobs = (
        *MmaKernel.knobs[:2],
        Knob("row_warps", (1, 2, 3, 4, 7, 8), "warps that take other tiles and share their activations"),
        gemv.K_WARPS,
        replace(gemv.UNROLL, values=(1, 2)),
        Knob("stages", (2, 3, 4, 6), "turns that shared memory holds"),
        replace(gemv.SPLIT, values=(1, 2, 4, 8, 16)),
        OVERLAP,
    )

    def illegal(self, problem: Problem, target: Target, config: Config) -> str | None:
        if config["row_warps"] > 1 and config["k_warps"] > 15:
            return "a block has too few barriers for this many teams"
        return super().illegal(problem, target, config)

    def wasteful(self, problem: Problem, target: Target, config: Config) -> str | None:
        return super().wasteful(problem, target, {**config, "prefetch": 0, "vector": 16, "cache": "bypass"})

    def schedule(self, problem: Problem, target: Target, config: Config) -> Schedule:
        plain = super().schedule(problem, target, {**config, "prefetch": 0})
        warps, tokens = gemv.divide(layout_of(problem).steps, config).warps, min(problem["m"], config["tokens"])
        tiles = config["tiles"] * config["row_warps"]
        stage = 128 * ceil_div(256 * tokens + 2 * tiles * (CODE_BYTES + layout_of(problem).record_bytes), 128)
        shared = warps * max(stage * config["stages"] * config["unroll"], 128 * ceil_div(tokens * (64 * tiles + 16), 128))
        main = replace(plain.launches[0], threads=32 * warps * config["row_warps"], shared_bytes=shared)
        return replace(plain, launches=(main, *plain.launches[1:]))


class WgmmaKernel(wgmma.WgmmaKernel):
    template = "linear_wgmma.cu.j2"
    knobs = (*wgmma.KNOBS, OVERLAP)

    def __init__(self, *, gated: bool) -> None:
        self.gated = gated

    def chunk_bytes(self, problem: Problem, config: Config) -> int:
        return 4 * config["groups"] * config["unroll"] * (CODE_BYTES + layout_of(problem).record_bytes)

    def illegal(self, problem: Problem, target: Target, config: Config) -> str | None:
        if problem["m"] <= FEW_TOKENS < config["tokens"]:
            return "the tile is wider than the problem has tokens"
        return super().illegal(problem, target, config)

    def wasteful(self, problem: Problem, target: Target, config: Config) -> str | None:
        if problem["m"] < 8:
            return "most of the narrowest wgmma would be idle"
        return super().wasteful(problem, target, config)

    def schedule(self, problem: Problem, target: Target, config: Config) -> Schedule:
        launch = self.launch("linear", problem, target, config, overlap=bool(config["overlap"]))
        return Schedule(
            (replace(launch, boxes=Boxes("x", "tokens", problem["k"], config["tokens"] // config["multicast"])),)
        )
