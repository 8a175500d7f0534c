"""`linear` and `swiglu` for a few tokens, with the same number of rows for every SM."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from fp4tune.codegen.cost import LATENCY, SERIAL, SM_INTAKE, ModelledKernel, Work
from fp4tune.codegen.kernel import Config, Knob, Launch, Schedule, product_of
from fp4tune.codegen.problem import Problem
from fp4tune.codegen.target import Target, register_limit
from fp4tune.families import gemv
from fp4tune.families.linear.common import OVERLAP, decoder_of
from fp4tune.families.packed import layout_of, scales_late
from fp4tune.formats.layout import CODE_BYTES, STRIP
from fp4tune.integers import ceil_div, round_up

_MOST_TOKENS = 32
_K_WARPS = replace(gemv.K_WARPS, values=(1, 2, 3, 4, 5, 6, 8, 12, 16, 24))
_MOST_PASSES = 24  # this keeps the device code's arithmetic on rows within 32 bits
_MOST_COLUMNS = 8  # that one thread sums in the reduction, since it holds their biases in registers
_SAFE_REGISTERS = 16  # with this many to spare in a thread, ptxas spills little or nothing


class RowPartition(NamedTuple):
    """How the rows are divided among blocks and warps. The device code derives the same from `blocks`."""

    blocks: int  # along the rows
    passes: int
    strips: int  # the most that a warp has in one pass, of all the matrices together
    rows: int  # the most that a block has, likewise


class LinearEven(ModelledKernel):
    name = "even"
    template = "linear/even.cu.j2"
    knobs = (
        Knob("strips", (2, 3, 4, 5, 6), "the most strips of 8 rows that a warp takes in one pass"),
        Knob("row_warps", (1, 2, 3, 4, 5, 6, 7, 8), "warps along the rows, which take the same k-tiles"),
        _K_WARPS,
        replace(gemv.UNROLL, values=(1, 2)),
        Knob("blocks", (1, 2), "blocks on each SM"),
        Knob("equal", (0, 1), "leave a few SMs idle if all warps then get equally many rows, and none gets more"),
        replace(gemv.SPLIT, values=(1, 2, 4, 8)),
        OVERLAP,
    )

    def __init__(self, *, gated: bool) -> None:
        self.matrices = 1 + gated

    def partition(self, problem: Problem, target: Target, config: Config) -> RowPartition:
        strips, row_warps, split = ceil_div(problem["n"], STRIP), config["row_warps"], config["split"]
        resident = target.usable_sms(split if gemv.can_cluster(target, split) else 1) * config["blocks"]
        blocks = min(max(1, resident // split), ceil_div(strips, row_warps))
        passes = ceil_div(strips, blocks * row_warps * (config["strips"] // self.matrices))
        warp_strips = ceil_div(strips, blocks * row_warps * passes)
        if config["equal"]:
            blocks = ceil_div(strips, warp_strips * row_warps * passes)
        return RowPartition(
            blocks, passes, self.matrices * warp_strips, self.matrices * STRIP * ceil_div(strips, blocks)
        )

    def warps(self, problem: Problem, config: Config) -> int:
        return gemv.divide(layout_of(problem).k_tiles, config).warps * int(config["row_warps"])

    def registers(self, problem: Problem, strips: int, unroll: int) -> int:
        """About the fewest registers with which a thread does not spill."""
        return 34 + 11 * strips * unroll + (ceil_div(problem["m"], 8) - 1) * (10 + 3 * round_up(strips, 2))

    def illegal(self, problem: Problem, target: Target, config: Config) -> str | None:
        if problem["m"] > _MOST_TOKENS:
            return f"a block takes all the tokens, and at most {_MOST_TOKENS}"
        if reason := gemv.cannot_overlap(target, config):
            return reason
        partition, warps = self.partition(problem, target, config), self.warps(problem, config)
        if warps * config["blocks"] > 32:
            return "an SM's blocks would have more than 32 warps"
        if problem["m"] >= 8 and config["row_warps"] > 1 and warps > 15 * config["row_warps"]:
            return "a block has too few barriers for this many k-slices"
        if partition.passes > _MOST_PASSES or partition.rows > _MOST_COLUMNS * 32 * warps * self.matrices:
            return "the matrix has too many rows for so few warps"
        return None

    def wasteful(self, problem: Problem, target: Target, config: Config) -> str | None:
        k_tiles, partition = layout_of(problem).k_tiles, self.partition(problem, target, config)
        k_slices, split = gemv.divide(k_tiles, config).warps, config["split"]
        warps = k_slices * config["row_warps"] * config["blocks"]  # on an SM
        if config["k_warps"] > _K_WARPS.at_least(k_slices) or config["strips"] > max(2, partition.strips):
            return "smaller knobs give the same kernel"
        if config["equal"] and partition == self.partition(problem, target, {**config, "equal": 0}):
            return "the warps have equally many rows anyway"
        if config["unroll"] * split > k_tiles:
            return "the row is too short for this unroll and split"
        if config["blocks"] > 1 and partition.blocks * split <= target.sms:
            return "no SM gets a second block"
        if self.registers(problem, partition.strips, config["unroll"]) > 8 + 512 // ceil_div(warps, 4):
            return "the loads and accumulators would take too many registers"
        if partition.passes > 1 and (split > 1 or config["unroll"] > 1):
            return "a warp has rows enough without split-K or unrolling"
        if gemv.is_large(problem["n"] * problem["k"], target):
            if warps < 8 or warps * partition.strips * config["unroll"] < 32:
                return "too few loads would be in flight"
            if partition.blocks * split < 0.7 * target.sms * config["blocks"]:
                return "the blocks would leave too many SMs idle"
        return None

    def configs(self, problem: Problem, target: Target) -> Iterator[Config]:
        if problem["m"] > _MOST_TOKENS:
            return
        values, k_tiles = {knob.name: knob.values for knob in self.knobs}, layout_of(problem).k_tiles

        def combinations(*names: str) -> Iterator[dict[str, Any]]:
            return product_of({name: values[name] for name in names})

        for along_k in combinations("k_warps", "unroll", "split"):
            k_slices = gemv.divide(k_tiles, along_k).warps
            if along_k["k_warps"] > _K_WARPS.at_least(k_slices):
                continue
            for block in combinations("row_warps", "blocks"):
                if k_slices * block["row_warps"] * block["blocks"] > 32:
                    continue
                for rows in combinations("strips", "equal"):
                    chosen = along_k | block | rows
                    if not self.wasteful(problem, target, chosen):
                        ordered = {"kernel": self.name} | {name: chosen.get(name) for name in values}
                        yield from (ordered | last for last in combinations("overlap"))

    def schedule(self, problem: Problem, target: Target, config: Config) -> Schedule:
        m, partition = problem["m"], self.partition(problem, target, config)
        k_slices = gemv.divide(layout_of(problem).k_tiles, config).warps
        warps, sums = k_slices * config["row_warps"], k_slices * 4 * m * (partition.rows + 4)
        x = (k_slices if m >= 8 else warps) * 2 * config["unroll"] * 256 * m
        shared = round_up(max(x, sums) if m >= 8 and partition.passes == 1 else x + sums, 16)
        whole = Launch("linear", (partition.blocks, 1, 1), 32 * warps, shared, overlap=bool(config["overlap"]))
        return gemv.schedule(whole, m * partition.rows, m * problem["n"], target, config, self.matrices)

    def spare_registers(self, problem: Problem, target: Target, config: Config) -> int:
        strips, warps = self.partition(problem, target, config).strips, self.warps(problem, config)
        layout, most = layout_of(problem), register_limit(warps * config["blocks"])
        more = 3 * layout.zero_points  # for each strip
        if scales_late(problem) and problem["m"] > 8:  # each group is summed in accumulators of its own
            more += 2 + 4 * (layout.tile_groups - 1)
        return most - self.registers(problem, strips, config["unroll"]) - more * strips

    def work(self, problem: Problem, target: Target, config: Config) -> Work:
        m, layout, speeds = problem["m"], layout_of(problem), target.speeds
        unroll, split, blocks, cycle = config["unroll"], config["split"], config["blocks"], target.cycle_us
        partition, division = self.partition(problem, target, config), gemv.divide(layout.k_tiles, config)
        warps, steps = division.warps * config["row_warps"] * blocks, division.k_iters * partition.passes
        k_tiles, strip_bytes = ceil_div(layout.k_tiles, split), CODE_BYTES + layout.scale_tile_bytes
        memory = target.read_us(layout.nbytes * self.matrices)
        sm_bytes = blocks * partition.rows / STRIP * k_tiles * strip_bytes  # of weights, on the busiest SM
        step = {
            decoder_of(problem): 65 * unroll * partition.strips * cycle,
            "mma": 32 * unroll * ceil_div(partition.strips, 2) * ceil_div(m, 8) * cycle,
            "loop": (30 + 2 * m) * unroll * cycle,
            "zero_points": 8 * unroll * partition.strips * layout.zero_points * cycle,
        }
        issue = ceil_div(warps, 4) * sum(step.values())
        spilled = max(0, _SAFE_REGISTERS - self.spare_registers(problem, target, config))
        launches = self.schedule(problem, target, config).launches
        # The main loop has branches if warps differ in their rows, or if k-tiles lie past the end of k. Without
        # branches ptxas merges two steps, which takes more registers and moves the loads in between the mma.
        ragged = layout.strips % (partition.blocks * partition.passes * config["row_warps"]) > 0
        padded = gemv.padding(layout.k_tiles, config) > 0
        merged = not (ragged or padded) and steps > 2
        return {
            SERIAL: {
                "launch": 0.5,
                "no_overlap": 0.8 * (not config["overlap"]),
                "split": 0.4 * (split > 1),
                "second_launch": 0.8 * (len(launches) > 1),
                "unroll": 0.1 * (unroll > 1),
                "last_step": issue,
                "reduction": 0.2 * m * partition.rows * division.warps * blocks * cycle / 8,
                "spills": 0.005 * spilled * steps * issue,
                "merged": 0.1 * steps * issue * merged,
                "merged_in_full_block": 0.1 * steps * issue * merged * (division.warps * config["row_warps"] >= 16),
                "lone_block": 0.2 * (blocks == 1),
                "ragged": 0.05 * steps * issue * ragged,
                "ragged_and_padded": 0.05 * steps * issue * ragged * padded * ceil_div(m, 8),
                "split_sums": 0.3 * m * partition.rows * cycle * (split > 1),
                "few_k_slices": min(m, 16) / 16 / division.warps,
                "few_warps": 4 * issue / warps,
                "few_loads": 0.3 * max(0, 64 / (warps * partition.strips * unroll) - 1),
                "many_strips": 0.1 * max(0, partition.strips - 3),
                "later_passes": 0.1 * (partition.passes - 1) * ceil_div(m, 8),
                "k_warps": 0.01 * division.warps,
                "one_row_warp": 0.1 * memory * (config["row_warps"] == 1) / division.k_iters,
                "odd_strip": 0.2 * m * partition.rows * cycle * (partition.strips % 2),
            },
            "memory": {
                "bytes": 0.5 * memory,
                "busiest_sm": 0.5 * sm_bytes / (1e3 * speeds.sm_bandwidth),
                "short_runs": 0.05 * memory / (division.warps * unroll),
            },
            "intake": {
                "weights": 0.5 * sm_bytes / SM_INTAKE * cycle,
                "activations": blocks * partition.passes * k_tiles * 256 * m / SM_INTAKE * cycle,
            },
            "issue": {name: ceil_div(warps, 4) * steps * us for name, us in step.items()},
            "latency": {"loads": 1.5 * steps * LATENCY},
        }

    def shortlist(self, problem: Problem, target: Target) -> Iterator[Config]:
        if problem["m"] > _MOST_TOKENS:
            return
        k_tiles = layout_of(problem).k_tiles
        strips = self.matrices * ceil_div(problem["n"], STRIP) / target.sms  # for each SM
        for split, row_warps, blocks in itertools.product((1, 2, 4, 8), range(1, 9), (1, 2)):
            warp_strips = strips * split / row_warps / blocks
            if (split > 1 and (strips * split > 12 or 4 * split > k_tiles)) or (
                row_warps * blocks > 1 and warp_strips < 1.5
            ):
                continue
            if blocks > 1 and (split > 1 or problem["m"] >= 8 or row_warps > 4):
                continue
            # An SM should have 12 to 24 warps, or as many as k allows.
            most = min(24 // (row_warps * blocks), 1.5 * k_tiles / split)
            configs = self.combinations(
                strips=(3, 4, 5, 6) if warp_strips > 4 else (2, 3, 4),
                row_warps=(row_warps,),
                k_warps=[each for each in _K_WARPS.values if most / 2 <= each <= most],
                unroll=(1, 2) if warp_strips <= 3 else (1,),
                blocks=(blocks,),
                split=(split,),
                overlap=(int(target.has("pdl")),),
            )
            for config in configs:
                if self.wasteful(problem, target, config) or self.spare_registers(problem, target, config) < 8:
                    continue
                yield config
                if not self.wasteful(problem, target, equal := config | {"equal": 1}):
                    yield equal
