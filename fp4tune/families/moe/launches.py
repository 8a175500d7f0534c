"""What the expert layer's kernels share: its two products, its workspace, and the launches around the GEMMs."""

import itertools
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from fp4tune.codegen.kernel import Config, Knob, Launch, TemplateKernel, product_of
from fp4tune.codegen.problem import Problem
from fp4tune.codegen.target import Target
from fp4tune.families.moe.shapes import is_gated, layouts_of
from fp4tune.formats.layout import Layout
from fp4tune.integers import ceil_div, round_up

_DOWN = "down_"
WIDTHS = Knob("widths", (1, 2, 3, 4), "how many evenly spaced tile widths there are; a tile takes the least that fits")


class Product(NamedTuple):
    """One of an expert's two matrix products, each of which is a launch."""

    is_down: bool
    layout: Layout
    gated: bool

    @property
    def function(self) -> str:
        return "experts_down" if self.is_down else "experts_up"

    @property
    def tiles(self) -> int:
        """The tiles of 16 rows of weights in one expert."""
        return ceil_div(self.layout.n, 8 if self.gated else 16)

    def knobs(self, config: Config) -> Config:
        """The config as this launch sees it: for the down launch, `down_tiles` becomes `tiles`, and so on."""
        own = {name.removeprefix(_DOWN): value for name, value in config.items() if name.startswith(_DOWN)}
        return {**config, **own} if self.is_down else config

    def named(self, **knobs: int) -> dict[str, int]:
        """This launch's knobs, under their names in a config."""
        return {_DOWN * self.is_down + name: value for name, value in knobs.items()}


def products(problem: Problem) -> tuple[Product, Product]:
    up, down = layouts_of(problem)
    return Product(False, up, is_gated(problem)), Product(True, down, False)


def for_both(*knobs: Knob) -> tuple[Knob, ...]:
    """The knobs of the up launch, and then the same for the down launch."""
    return (
        *knobs,
        *(replace(knob, name=_DOWN + knob.name, doc=f"as {knob.name}, for the down launch") for knob in knobs),
    )


def pairs(problem: Problem) -> int:
    """The most (token, choice) pairs that a call has."""
    return problem["m"] * problem["top"]


def mean_tokens(problem: Problem) -> float:
    """The tokens that an expert gets on average."""
    return pairs(problem) / problem["experts"]


def most_segments(problem: Problem, segment_pairs: int) -> int:
    return min(pairs(problem), problem["experts"] + pairs(problem) // segment_pairs)


def workspace_bytes(problem: Problem, segment_pairs: int) -> int:
    """The sort's lists, then each pair's hidden row, then its result. The templates assert that this is enough."""
    lists = 16 * most_segments(problem, segment_pairs) + 16 + 4 * (pairs(problem) + problem["experts"])
    return round_up(lists, 128) + 2 * pairs(problem) * (round_up(problem["n"], 64) + round_up(problem["k"], 64))


def sort_launch(problem: Problem, target: Target) -> Launch:
    threads = min(1024, round_up(max(pairs(problem) // 2, problem["experts"]), 32))
    return Launch("sort_pairs", (1, 1, 1), threads, overlap=target.has("pdl"))


def combine_launch(problem: Problem, target: Target) -> Launch:
    return Launch("combine", (ceil_div(problem["m"] * problem["k"] // 8, 128), 1, 1), 128, overlap=target.has("pdl"))


class ExpertKernel(TemplateKernel):
    """A kernel whose two GEMM launches have knobs of their own, which are checked one launch at a time."""

    def launch_illegal(self, problem: Problem, target: Target, product: Product, knobs: Config) -> str | None:
        """Why one launch cannot run with these knobs, or None if it can."""
        return None

    @abstractmethod
    def launch_wasteful(self, problem: Problem, target: Target, product: Product, knobs: Config) -> str | None:
        """Why these knobs are not worth a trial for one launch, or None if they are."""

    def illegal(self, problem: Problem, target: Target, config: Config) -> str | None:
        reasons = (self.launch_illegal(problem, target, each, each.knobs(config)) for each in products(problem))
        return next(filter(None, reasons), None)

    def wasteful(self, problem: Problem, target: Target, config: Config) -> str | None:
        reasons = (self.launch_wasteful(problem, target, each, each.knobs(config)) for each in products(problem))
        return next(filter(None, reasons), None)

    def configs(self, problem: Problem, target: Target) -> Iterator[Config]:
        """Each launch's knobs are filtered before the two are combined, because the full product is too long."""
        values = {knob.name: knob.values for knob in self.knobs}
        own = {name: values[name] for name in values if _DOWN + name in values}
        common = {name: values[name] for name in values if name.removeprefix(_DOWN) not in own}

        def worthwhile(product: Product, shared: Config) -> Iterator[Config]:
            for each in product_of(own):
                trial = (problem, target, product, {**shared, **each})
                if not self.launch_illegal(*trial) and not self.launch_wasteful(*trial):
                    yield product.named(**each)

        for shared in product_of(common):
            for up, down in itertools.product(*(worthwhile(product, shared) for product in products(problem))):
                yield self.config({**shared, **up, **down})

    def config(self, knobs: dict[str, int]) -> Config:
        """A config of this kernel, with its knobs in their declared order."""
        return {"kernel": self.name} | {knob.name: knobs[knob.name] for knob in self.knobs}
