"""`linear` and `swiglu` on Hopper's wgmma."""

from collections.abc import Iterable
from dataclasses import replace

from fp4tune.codegen.kernel import Config, Schedule, TmaDescriptor
from fp4tune.codegen.problem import Problem
from fp4tune.codegen.target import Target
from fp4tune.families import wgmma
from fp4tune.families.linear.common import OVERLAP, decoder_of
from fp4tune.families.packed import layout_of
from fp4tune.formats.layout import FEW_TOKENS


class LinearWgmma(wgmma.WgmmaKernel):
    template = "linear/wgmma.cu.j2"
    knobs = (*wgmma.KNOBS, OVERLAP)

    def __init__(self, *, gated: bool) -> None:
        self.gated = gated

    def chunk_bytes(self, problem: Problem, config: Config) -> int:
        return wgmma.packed_chunk_bytes(config, layout_of(problem).scale_tile_bytes)

    def illegal(self, problem: Problem, target: Target, config: Config) -> str | None:
        if problem["m"] <= FEW_TOKENS < config["tokens"]:
            return "the tile is wider than the problem has tokens"
        return super().illegal(problem, target, config)

    def wasteful(self, problem: Problem, target: Target, config: Config) -> str | None:
        if problem["m"] < 16:
            return "most of the narrowest wgmma would be idle"
        return super().wasteful(problem, target, config)

    def schedule(self, problem: Problem, target: Target, config: Config) -> Schedule:
        launch = self.launch("linear", problem, target, config, overlap=bool(config["overlap"]))
        x = TmaDescriptor("x", "tokens", problem["k"], config["tokens"] // config["multicast"])
        return Schedule((replace(launch, boxes=x),))

    def weight_bytes(self, problem: Problem) -> float:
        return layout_of(problem).nbytes * (1 + self.gated)

    def decoder(self, problem: Problem, config: Config) -> str:
        return decoder_of(problem)

    def shortlist(self, problem: Problem, target: Target) -> Iterable[Config]:
        return self.tilings(problem, target, overlap=(1,)) if problem["m"] >= 16 else ()
