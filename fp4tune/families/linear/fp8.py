"""`linear` and `swiglu` on Hopper's FP8 tensor cores: a pass that quantizes x, and the wgmma main loop."""

import math
from collections.abc import Iterator
from itertools import islice

from fp4tune.codegen.cost import LATENCY, SERIAL, SM_INTAKE, Work
from fp4tune.codegen.kernel import Config, Schedule
from fp4tune.codegen.problem import Problem
from fp4tune.codegen.target import Target
from fp4tune.families import fp8, wgmma
from fp4tune.families.linear.common import OVERLAP
from fp4tune.families.packed import format_of, layout_of
from fp4tune.formats.layout import K_TILE
from fp4tune.integers import ceil_div, round_up


class LinearFp8(wgmma.TiledKernel):
    name = "fp8"
    template = "linear/fp8.cu.j2"
    compute = "fp8"
    k_block = K_TILE
    knobs = (fp8.TOKENS, wgmma.GROUPS, *fp8.PIPELINE, *wgmma.CLUSTERS, OVERLAP)

    def __init__(self, *, gated: bool) -> None:
        self.gated = gated

    def shared_bytes(self, problem: Problem, config: Config) -> int:
        return fp8.shared_bytes(config, layout_of(problem), gated=self.gated)

    def illegal(self, problem: Problem, target: Target, config: Config) -> str | None:
        return fp8.illegal(config) or super().illegal(problem, target, config)

    def wasteful(self, problem: Problem, target: Target, config: Config) -> str | None:
        if not config["overlap"] or config["stages"] < 4 or config["weight_stages"] * config["unroll"] > 8:
            return "a pipeline would be too short or too long"
        return self.wasteful_tiling(problem, target, config)

    def schedule(self, problem: Problem, target: Target, config: Config) -> Schedule:
        quantize = fp8.quantize_launch("quantize", problem["m"], problem["k"], overlap=bool(config["overlap"]))
        gemm = self.launch("linear", problem, target, config, overlap=True)
        return Schedule((quantize, gemm), fp8.matrix_bytes(round_up(problem["m"], config["tokens"]), problem["k"]))

    def work(self, problem: Problem, target: Target, config: Config) -> Work:
        tokens, groups, split, multicast = (config[knob] for knob in ("tokens", "groups", "split", "multicast"))
        layout, cycle, blocks = layout_of(problem), target.cycle_us, self.tiles(problem, config) * split
        waves = ceil_div(blocks, target.usable_sms(split * multicast))
        chunks = ceil_div(ceil_div(layout.k_tiles, config["unroll"]), split)
        k_tiles = waves * min(layout.k_tiles, chunks * config["unroll"])  # of the busiest SM
        mma = k_tiles * 32 * K_TILE * tokens / target.speeds.tensor_rate * cycle  # of one warpgroup
        decoder = "decode_scaled" if format_of(problem).rounds_scaled_weights else "decode_table"
        decoder = "decode_unscaled" if decoder == "decode_scaled" and not layout.group_size % K_TILE else decoder
        memory = target.read_us(layout.nbytes * (1 + self.gated))
        return {
            SERIAL: {
                "launch": 2.0,
                "no_overlap": 0.5 * (not config["overlap"]),
                "quantize": target.read_us(3 * problem["m"] * problem["k"]),
                "epilogue": waves * 4 * tokens * groups * cycle / math.gcd(tokens // 8, split),
                "block_start": 1.0 * (1 if config["persistent"] else waves),
                "power": 0.1 * blocks / (waves * target.sms) * groups * mma,
                "multicast": 0.02 * groups * mma * (multicast > 1),
                "few_stages": 0.02 * k_tiles / (config["stages"] - 1),
                "split": waves * 0.2 * (split - 1),
                "split_sums": waves * 10 * tokens * groups * cycle * (split - 1) / split,
            },
            "memory": {"bytes": memory},
            "intake": {
                "weights": k_tiles * groups * 4400 / SM_INTAKE * cycle,
                "activations": k_tiles * tokens * K_TILE / SM_INTAKE * cycle / multicast,
            },
            "issue": {"mma": groups * mma, decoder: k_tiles * groups * 150 * cycle},
            "chain": {"mma": 1.3 * mma, decoder: k_tiles * 300 * cycle},
            "latency": {"weights": waves * chunks * LATENCY / config["weight_stages"]},
        }

    def shortlist(self, problem: Problem, target: Target) -> Iterator[Config]:
        tilings = self.combinations(
            tokens=(each for each in fp8.TOKENS.values if each < 2 * problem["m"]),
            groups=wgmma.GROUPS.values,
            multicast=(1, 2),
            split=(1, 2, 3, 4, 8),
            overlap=(1,),
        )
        for config in tilings if target.has("wgmma") else ():
            tiles, split = self.tiles(problem, config), config["split"]
            if tiles * (split - 1) > 2 * target.sms or (config["multicast"] > 1 and config["tokens"] < 128):
                continue
            config["persistent"] = int(split == 1 and tiles > target.sms)
            deepest = (config | {"stages": x, "weight_stages": w} for x, w in ((6, 4), (5, 3), (5, 2), (4, 2)))
            yield from islice((each for each in deepest if self.shared_bytes(problem, each) <= target.shared_bytes), 1)
