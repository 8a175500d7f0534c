"""`linear` and `swiglu` for a few dozen tokens on Hopper, with the rows and k divided evenly among the SMs."""

from typing import NamedTuple

from fp4tune.codegen.kernel import Config, Knob, Launch, Schedule, TemplateKernel, TmaDescriptor
from fp4tune.codegen.problem import Problem
from fp4tune.codegen.target import Target
from fp4tune.families import wgmma
from fp4tune.families.linear.kernels import OVERLAP
from fp4tune.families.packed import layout_of
from fp4tune.formats.layout import CODE_BYTES, FEW_TOKENS
from fp4tune.integers import ceil_div, round_up

# How many clusters of each size an H100 or H200 with 132 SMs runs at once. A cluster cannot span two GPCs.
_CLUSTERS_ON_132_SMS = {1: 132, 2: 66, 3: 39, 4: 30, 5: 22}
TOKENS = Knob("tokens", (16, 32, 64, 128), wgmma.TOKENS.doc)
SPLIT = Knob("split", tuple(_CLUSTERS_ON_132_SMS), "split-K: blocks in a cluster, which divide the k of its rows")


class Division(NamedTuple):
    clusters: int
    row_tiles: int  # of 64 rows, in the busiest cluster
    passes: int
    k_tiles: int  # in the longest part of k


class BalancedKernel(TemplateKernel):
    name = "balanced"
    template = "linear/balanced.cu.j2"
    knobs = (
        TOKENS,
        wgmma.GROUPS,
        Knob("k_groups", (1, 2), "consumer warpgroups that share the same rows and divide their k"),
        SPLIT,
        Knob("stages", (3, 4, 5, 6, 10), "pipeline stages of activations, each of a k-tile of 128"),
        Knob("weight_stages", (2, 3, 4), "pipeline stages of weights, each of two k-tiles"),
        OVERLAP,
    )

    def __init__(self, *, gated: bool) -> None:
        self.columns = 32 if gated else 64  # of the result, in a tile of 64 rows

    def divide(self, problem: Problem, target: Target, config: Config) -> Division:
        """The fewest clusters that leave the busiest of them as few rows as can be."""
        all_tiles, token_tiles = ceil_div(problem["n"], self.columns), ceil_div(problem["m"], config["tokens"])
        at_once = _CLUSTERS_ON_132_SMS[config["split"]] * target.sms // 132
        row_tiles = ceil_div(all_tiles, max(1, at_once // token_tiles))
        k_tiles = ceil_div(layout_of(problem).k_tiles, config["split"] * config["k_groups"])
        clusters = token_tiles * ceil_div(all_tiles, row_tiles)
        return Division(clusters, row_tiles, ceil_div(row_tiles, config["groups"]), k_tiles)

    def shared_bytes(self, problem: Problem, config: Config) -> int:
        """The size of the template's `Shared`. The template asserts that this is enough."""
        parts, warpgroups = config["split"] * config["k_groups"], config["groups"] * config["k_groups"]
        owned = 8 * ceil_div(config["tokens"] // 8, parts)
        activations = config["k_groups"] * config["stages"] * (256 * config["tokens"] + 16)
        weights = config["weight_stages"] * (16 * (CODE_BYTES + layout_of(problem).scale_tile_bytes) + 16)
        sums = max(256 * (parts - 1) * owned, 16) + 2 * min(owned, 32) * (self.columns + 8) + 16
        return round_up(activations + warpgroups * (weights + sums), 1024)

    def illegal(self, problem: Problem, target: Target, config: Config) -> str | None:
        if reason := wgmma.unavailable(problem, target):
            return reason
        if problem["m"] < 16 or problem["m"] <= FEW_TOKENS < config["tokens"]:
            return "the tile is wider than the problem has tokens"
        if config["groups"] > 1 and config["k_groups"] > 1:
            return "a block's warpgroups divide either the rows or k"
        if config["k_groups"] > 1 and config["split"] == 1:
            return "warpgroups exchange their sums with st.async, which needs a cluster"
        if config["split"] * config["k_groups"] > layout_of(problem).k_tiles:
            return "k has fewer k-tiles than parts"
        if config["split"] > ceil_div(problem["k"], 256):
            return "k has fewer chunks than the split has parts"
        return None

    def wasteful(self, problem: Problem, target: Target, config: Config) -> str | None:
        if config["tokens"] != problem["m"]:
            return "the tile does not match the problem's tokens"
        division = self.divide(problem, target, config)
        if ceil_div(division.row_tiles, division.passes) < config["groups"]:
            return "a warpgroup would have no rows"
        if division.passes > 1 and (config["split"] > 2 or config["groups"] == 1):
            return "taller passes or fewer parts would take less time"
        if division.clusters * config["split"] < target.sms / 2 or division.k_tiles < 4:
            return "the matrix is too small for one block on each SM"
        if config["weight_stages"] == 2 and config["tokens"] < 128:
            return "too few weights would be on their way"
        return None

    def schedule(self, problem: Problem, target: Target, config: Config) -> Schedule:
        grid = (self.divide(problem, target, config).clusters * config["split"], 1, 1)
        threads = 128 * (config["groups"] * config["k_groups"] + 1)
        # With over half of an SM's shared memory, blocks that start early by PDL cannot pair up on one SM.
        shared = max(self.shared_bytes(problem, config), target.shared_bytes // 2 + 1024)
        x = TmaDescriptor("x", "tokens", problem["k"], config["tokens"])
        return Schedule((Launch("linear", grid, threads, shared, config["split"], bool(config["overlap"]), x),))
