"""What a launch takes of an SM: registers, local memory and shared memory, from its cubin, and so its occupancy."""

import math
import struct
from collections.abc import Iterator
from dataclasses import dataclass

from fp4tune.codegen.compile import entry_names
from fp4tune.codegen.kernel import Launch, Schedule
from fp4tune.codegen.target import RESERVED_SHARED, Target, warps_with
from fp4tune.integers import ceil_div, round_up
from fp4tune.runtime import elf

_MAX_THREADS, _STACK_SIZE, _REGISTER_COUNT = 0x05, 0x12, 0x2F  # attributes in a cubin's .nv.info sections


@dataclass(frozen=True)
class Resources:
    function: str
    registers: int  # of a thread
    spill_bytes: int  # a thread's local memory: spilled registers, and arrays that could not be kept in registers
    shared_bytes: int  # of a block, static and dynamic
    threads: int  # in a block
    blocks_per_sm: int  # that can be resident at once
    occupancy: float  # the part of an SM's warps that those blocks have

    def __str__(self) -> str:
        spills = f"{self.spill_bytes} B of spills" if self.spill_bytes else "no spills"
        shared = f"{self.shared_bytes} B of shared memory" if self.shared_bytes else "no shared memory"
        blocks = f"{self.blocks_per_sm} x {self.threads} threads on an SM"
        return f"{self.registers} registers, {spills}, {shared}, {self.occupancy:.0%} occupancy ({blocks})"


def resources(cubin: bytes, schedule: Schedule, target: Target) -> list[Resources]:
    """One for each launch."""
    return [_resources(cubin, symbol, launch, target) for symbol, launch in _symbols(cubin, schedule)]


def cannot_launch(cubin: bytes, schedule: Schedule, target: Target) -> str | None:
    """Why the driver would refuse a launch, or None. These limits show only once a kernel is compiled."""
    for symbol, launch in _symbols(cubin, schedule):
        used, block = _resources(cubin, symbol, launch, target), f"a block of {launch.function}"
        bounds = dict(_attributes(elf.content(cubin, b".nv.info." + symbol))).get(_MAX_THREADS)
        if bounds and launch.threads > math.prod(bounds):
            return f"{block} has {launch.threads} threads, and its __launch_bounds__ allow {math.prod(bounds)}"
        if used.shared_bytes > target.shared_bytes:
            return f"{block} needs {used.shared_bytes} bytes of shared memory, more than {target.arch} has"
        if not used.blocks_per_sm:
            cure = f"give it __launch_bounds__({launch.threads})"
            return f"{block} needs {used.registers} registers for each of {launch.threads} threads, too many: {cure}"
    return None


def _symbols(cubin: bytes, schedule: Schedule) -> Iterator[tuple[bytes, Launch]]:
    names = entry_names(cubin) or [launch.function for launch in schedule.launches]
    return zip((name.encode() for name in names), schedule.launches, strict=True)


def _attributes(info: bytes) -> Iterator[tuple[int, tuple[int, ...]]]:
    """The attributes of an .nv.info section that have words of their own. The others fit into their 4-byte header."""
    at = 0
    while at < len(info):
        form, attribute, size = struct.unpack_from("<BBH", info, at)
        if form == 4:
            yield attribute, struct.unpack_from(f"<{size // 4}I", info, at + 4)
        at += 4 + size * (form == 4)


def _resources(cubin: bytes, symbol: bytes, launch: Launch, target: Target) -> Resources:
    index = elf.symbols(cubin).index(symbol)
    own = {kind: words[1] for kind, words in _attributes(elf.content(cubin, b".nv.info")) if words[:1] == (index,)}
    static = sum(size for name, _, size in elf.sections(cubin) if name == b".nv.shared." + symbol)
    # From sm_90 on, a cubin counts the driver's part of the shared memory as static.
    shared = max(0, static - RESERVED_SHARED * (target.capability >= 90)) + launch.shared_bytes
    registers, warps = own[_REGISTER_COUNT], ceil_div(launch.threads, 32)
    most_blocks = 32 if target.sm_warps == 64 else 16 if target.capability < 89 else 24
    blocks = min(most_blocks, target.resident_blocks(warps, warps_with(registers), round_up(shared, 128)))
    local = own.get(_STACK_SIZE, 0)
    return Resources(
        launch.function, registers, local, shared, launch.threads, blocks, blocks * warps / target.sm_warps
    )
