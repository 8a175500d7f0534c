"""The work of a kernel whose warps stream weights along k, for the cost models of kernels for few tokens."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from fp4tune.codegen.cost import SERIAL, resident_blocks
from fp4tune.codegen.kernel import Config, Schedule
from fp4tune.codegen.target import Target
from fp4tune.families import gemv

LATENCY = 0.6  # microseconds that a load from memory takes
BLOCK_START = 0.0014  # microseconds from the start of one block to that of the next, with PDL
SM_INTAKE = 40  # bytes that one SM can take from the L2 in a cycle
REGISTER_DOUBT = 1.2  # ptxas may take this many times the registers that a kernel's model expects


class Stream(NamedTuple):
    nbytes: float  # of weights, in the whole launch
    block_bytes: float  # of weights, in a block with a whole tile
    x_bytes: float  # of activations, that a block loads
    k_iters: int
    depth: int  # iterations whose loads are in flight together
    instructions: Mapping[str, float]  # of one warp in one iteration
    sums: int  # results of a block
    registers: float  # of a thread
    k_warps: int  # warps that share k
    run_bytes: float  # consecutive bytes that a block loads in one iteration
    streams: int  # such runs that one warp has a part in
    padding: float  # k-tiles past the end of k, as a share of those inside it


def padding(k_tiles: int, config: Config, division: gemv.Division) -> float:
    return division.k_iters * division.warps * config.get("unroll", 1) * config.get("split", 1) / k_tiles - 1


def splits(k_tiles: int, row_blocks: int, target: Target, shape: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """The splits of k for a shortlist. More warps come before more blocks, so a split of long loops needs all warps."""
    for config in (shape | {"split": split} for split in gemv.SPLIT.values):
        if gemv.wasteful(k_tiles, row_blocks, target, config):
            return
        unsplit = config["split"] == 1 and row_blocks >= target.sms
        if unsplit or gemv.divide(k_tiles, config).k_iters <= 2 or shape["k_warps"] == gemv.K_WARPS.values[-1]:
            yield config
            if shape["overlap"] and row_blocks > 32 * target.sms:  # with PDL, so many blocks may start too slowly
                yield config | {"overlap": 0}


def work(target: Target, config: Config, schedule: Schedule, stream: Stream) -> dict[str, dict[str, float]]:
    launch, speeds, k_iters = schedule.launches[0], target.speeds, stream.k_iters
    cycle, warps = 1e-3 / speeds.clock, launch.threads // 32
    blocks, clustered = launch.grid[0] * launch.grid[1], launch.cluster > 1
    resident = resident_blocks(target, warps, min(stream.registers, 2048 / warps), launch.shared_bytes)
    share = blocks / target.usable_sms(launch.cluster)  # blocks on an SM
    busiest, waves = math.ceil(share), max(1, math.ceil(share) / resident)
    together = min(busiest, resident)
    memory = stream.nbytes / (1e3 * speeds.sm_bandwidth * target.sms)
    iteration = sum(stream.instructions.values()) * cycle
    issue = busiest * warps / 4 * cycle
    round_trips = max(1, k_iters / stream.depth)
    # With PDL, blocks go wherever the launch before has left room. If more fit than their share, some SMs get more.
    crowding = launch.overlap * (share <= resident) * min(1, resident / busiest - 1)
    last_wave = math.ceil(share / resident) - share / resident if share > resident else 0  # the part that is empty
    # The registers are a guess. Blocks that only just fit into one wave may well need a second, nearly empty one.
    surely = resident_blocks(target, warps, min(REGISTER_DOUBT * stream.registers, 2048 / warps), launch.shared_bytes)
    return {
        SERIAL: {
            "launch": 1.0,
            "no_overlap": 0.5 * (not launch.overlap),
            "cluster": 0.1 * clustered,
            "second_launch": 0.5 * (len(schedule.launches) > 1),
            "blocks": 0.03 * min(share, resident),
            "cluster_blocks": 0.03 * share * clustered,
            "crowding": 0.1 * memory * crowding * min(1, share),
            "spare_room": 0.05 * memory * (crowding > 0) * min(1, share),
            "last_iteration": 0.3 * iteration * together * warps / 4,
            "first_iterations": 0.3 * iteration * min(k_iters, stream.depth) * max(1, together * warps / 4),
            "uneven_schedulers": 0.1 * iteration * k_iters * busiest * warps / 4 * (warps % 4 > 0),
            "idle_sms": 0.1 * memory * (1 - blocks / target.sms / busiest),
            "few_warps": memory / (together * warps),
            "in_step": 0.05 * memory * min(k_iters, stream.depth) / k_iters,
            "last_wave": 0.3 * last_wave * round_trips * LATENCY,
            "second_wave": 0.3 * last_wave * round_trips * LATENCY * (waves <= 2),
            "tight_fit": 0.3 * round_trips * LATENCY * (surely < share <= resident),
            "last_block": 0.05 * memory / waves * (waves > 1),
            "changeover": 0.5 * (waves - 1) / resident,
            "lone_block": 0.05 * memory * (resident == 1 and waves > 1),
            "few_blocks": 0.1 * memory / resident * (waves > 1),
            "reduction": stream.sums * cycle,
            "cluster_sums": 4 * stream.sums / warps * clustered * cycle,
            "k_warps": 0.01 * stream.k_warps,
            "loop": 0.1 * (k_iters > 1),
            "pipeline": 0.05 * (k_iters > 1) * (stream.depth - 1),
        },
        "memory": {
            "bytes": memory,
            "narrow_loads": 0.05 * memory * (16 / config.get("vector", 16) - 1),
            "no_hints": 0.1 * memory * (config.get("cache") == "plain"),
            "short_runs": 0.05 * memory * min(1, 1024 / stream.run_bytes),
            "padding": 0.1 * memory * stream.padding,
            "early_prefetch": 0.05 * memory * (config.get("prefetch") == 2),
            "depth": 0.01 * memory * (stream.depth - 1),
            "split": 0.01 * memory * (config.get("split", 1) > 1),
            "streams": 0.02 * memory * stream.streams,
        },
        "intake": {
            "weights": busiest * stream.block_bytes / SM_INTAKE * cycle,
            "activations": busiest * stream.x_bytes / SM_INTAKE * cycle,
        },
        "issue": {name: issue * k_iters * count for name, count in stream.instructions.items()},
        "starts": {"overlapped_blocks": BLOCK_START * blocks * launch.overlap},
        "latency": {"loads": waves * round_trips * LATENCY, "arithmetic": 2 * waves * k_iters * iteration},
    }
