"""`linear` and `swiglu` for a few dozen tokens on Hopper, with the rows and k divided evenly among the SMs."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from fp4tune.codegen.cost import LATENCY, SERIAL, SM_INTAKE, ModelledKernel, Work
from fp4tune.codegen.kernel import Config, Knob, Launch, Schedule, TmaDescriptor
from fp4tune.codegen.problem import Problem
from fp4tune.codegen.target import Target
from fp4tune.families import wgmma
from fp4tune.families.linear.common import OVERLAP
from fp4tune.families.packed import layout_of, scales_late
from fp4tune.formats.layout import CODE_BYTES, FEW_TOKENS
from fp4tune.integers import ceil_div, round_up

TOKENS = Knob("tokens", (16, 32, 64, 128), wgmma.TOKENS.doc)
SPLIT = Knob("split", (1, 2, 3, 4, 5), "split-K: blocks in a cluster, which divide the k of its rows")
_WARPGROUPS = ((1, 1), (2, 1), (3, 1), (1, 2))  # the shortlist's groups and k_groups
_DEPTHS = ((10, 4), (6, 4), (6, 3), (5, 3), (4, 3), (3, 3), (3, 2))  # its stages and weight_stages


class ClusterPartition(NamedTuple):
    clusters: int
    row_tiles: int  # of 64 rows, in the busiest cluster
    passes: int
    k_tiles: int  # in the longest part of k


class LinearBalanced(ModelledKernel):
    name = "balanced"
    template = "linear/balanced.cu.j2"
    knobs = (
        TOKENS,
        wgmma.GROUPS,
        Knob("k_groups", (1, 2), "consumer warpgroups that take the same rows and divide their k"),
        SPLIT,
        Knob("stages", (3, 4, 5, 6, 10), "pipeline stages of activations, each of a k-tile of 128"),
        Knob("weight_stages", (2, 3, 4), "pipeline stages of weights, each of two k-tiles"),
        OVERLAP,
    )

    def __init__(self, *, gated: bool) -> None:
        self.columns = 32 if gated else 64  # of the result, in a tile of 64 rows

    def divide(self, problem: Problem, target: Target, config: Config) -> ClusterPartition:
        """Give the busiest cluster as few rows as possible, and use no more clusters than that takes."""
        all_tiles, token_tiles = ceil_div(problem["n"], self.columns), ceil_div(problem["m"], config["tokens"])
        at_once = target.resident_clusters(config["split"])
        row_tiles = ceil_div(all_tiles, max(1, at_once // token_tiles))
        k_tiles = ceil_div(layout_of(problem).k_tiles, config["split"] * config["k_groups"])
        clusters = token_tiles * ceil_div(all_tiles, row_tiles)
        return ClusterPartition(clusters, row_tiles, ceil_div(row_tiles, config["groups"]), k_tiles)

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
            return "more warpgroups or a smaller split would take less time"
        if division.clusters * config["split"] < target.sms / 2 or division.k_tiles < 4:
            return "the matrix is too small for one block on each SM"
        if config["weight_stages"] == 2 and config["tokens"] < 128:
            return "too few loads of weights would be in flight"
        return None

    def schedule(self, problem: Problem, target: Target, config: Config) -> Schedule:
        grid = (self.divide(problem, target, config).clusters * config["split"], 1, 1)
        threads = 128 * (config["groups"] * config["k_groups"] + 1)
        shared = wgmma.alone_on_sm(target, self.shared_bytes(problem, config))
        x = TmaDescriptor("x", "tokens", problem["k"], config["tokens"])
        return Schedule((Launch("linear", grid, threads, shared, config["split"], bool(config["overlap"]), x),))

    def work(self, problem: Problem, target: Target, config: Config) -> Work:
        division, layout = self.divide(problem, target, config), layout_of(problem)
        warpgroups, senders = config["groups"] * config["k_groups"], config["split"] * config["k_groups"] - 1
        width, cycle = config["tokens"] / 64, target.cycle_us
        steps = division.passes * division.k_tiles  # the k-tiles that one warpgroup takes, one after another
        k_tiles = division.row_tiles * config["k_groups"] * division.k_tiles  # that the busiest SM multiplies
        tile_bytes = 8 * (CODE_BYTES + layout.scale_tile_bytes)
        memory = target.read_us(layout.nbytes * (64 // self.columns))
        decoder = "decode_unscaled" if scales_late(problem) else "decode_scaled"
        serial = {
            "launch": 1.0,
            "no_overlap": 0.5 * (not config["overlap"]),
            "warpgroups": 0.2 * warpgroups,
            "busy_sms": 0.3 * division.clusters * config["split"] / target.sms,
            "epilogue": 0.4 * warpgroups * width / min(senders + 1, 8 * width),
            "split": 0.2 * (senders > 0),
            "split_sums": 0.3 * division.passes * senders * width,
            "later_passes": 1.2 * (division.passes - 1),
            "spills": 0.03 * k_tiles * width * (warpgroups > 2 and division.passes > 1 and scales_late(problem)),
            "few_stages": 0.02 * steps * max(0, 3 - (config["stages"] - 2) * config["k_groups"]),
            "two_weight_stages": 0.02 * k_tiles * (config["weight_stages"] == 2),
        }
        return {
            SERIAL: serial,
            "memory": {"bytes": memory},
            "intake": {
                "weights": k_tiles * tile_bytes / SM_INTAKE * cycle,
                "activations": steps * config["k_groups"] * width * 64 * 256 / SM_INTAKE * cycle / 2,
            },
            "issue": {
                "mma": k_tiles * width * 160 * cycle,
                decoder: k_tiles * 180 * cycle,
                "late_scaling": k_tiles * width * 20 * cycle * scales_late(problem) * layout.tile_groups,
                "zero_points": k_tiles * 10 * cycle * layout.zero_points,
                "bubbles": steps * 200 * cycle,
            },
            "chain": {"mma": steps * width * 200 * cycle, decoder: steps * 250 * cycle},
            "latency": {"weights": steps / 2 * LATENCY / (config["weight_stages"] - 1)},
        }

    def shortlist(self, problem: Problem, target: Target) -> Iterator[Config]:
        """Each division, with the deepest pipelines that fit."""
        m = problem["m"]
        if wgmma.unavailable(problem, target) or m not in TOKENS.values:
            return
        if scales_late(problem) and layout_of(problem).tile_groups > 2:  # ptxas serialises wgmma on groups so short
            return
        for (groups, k_groups), split in itertools.product(_WARPGROUPS, SPLIT.values):
            division = {"kernel": self.name, "tokens": m, "groups": groups, "k_groups": k_groups, "split": split}
            configs = (division | {"stages": x, "weight_stages": w, "overlap": 1} for x, w in _DEPTHS)
            fitting = (each for each in configs if self.shared_bytes(problem, each) <= target.shared_bytes)
            if (config := next(fitting, None)) and not self.wasteful(problem, target, config):
                yield config
