"""The GPU that code is generated for, and the table of architectures."""

import re
from dataclasses import dataclass
from functools import cache
from typing import Literal, NamedTuple, get_args

from fp4tune.integers import ceil_div, round_up

Feature = Literal[
    "clusters",  # thread block clusters, with distributed shared memory
    "pdl",  # programmatic dependent launch
    "tma",  # the Tensor Memory Accelerator's bulk copies
    "wgmma",  # Hopper's asynchronous warpgroup mma
    "cvt_e2m1",  # the instruction that converts FP4 to f16
    "fp4_mma",  # FP4 tensor cores
]
FEATURES: tuple[Feature, ...] = get_args(Feature)
# NVIDIA keeps these on every later architecture. The others belong to the `a` targets of one generation.
PORTABLE_FEATURES: frozenset[Feature] = frozenset({"clusters", "pdl", "tma"})


class Speeds(NamedTuple):
    """What the cost model knows of a card: round figures from its data sheet."""

    sm_bandwidth: float  # GB/s of memory bandwidth for each SM
    clock: float  # GHz
    tensor_rate: int  # dense 16-bit multiply-adds with float32 sums, for each SM and cycle


class Architecture(NamedTuple):
    shared_kib: int  # the most shared memory that one block may have
    sm_warps: int  # the most warps on one SM
    sms: int  # of a typical card
    speeds: Speeds  # of that card
    cuda: tuple[int, int]  # the first release that compiles for it
    features: frozenset[Feature] = frozenset()


_HOPPER: frozenset[Feature] = PORTABLE_FEATURES | {"wgmma"}
_BLACKWELL: frozenset[Feature] = PORTABLE_FEATURES | {"cvt_e2m1", "fp4_mma"}
# On Blackwell the tensor rate is that of mma.sync, which is all that the kernels use there.
TABLE = {
    "sm_80": Architecture(163, 64, 108, Speeds(18, 1.4, 1024), (11, 0)),  # A100
    "sm_86": Architecture(99, 48, 84, Speeds(9, 1.7, 512), (11, 1)),  # A40, RTX 30
    "sm_87": Architecture(163, 48, 16, Speeds(13, 1.3, 1024), (11, 5)),  # Jetson Orin
    "sm_89": Architecture(99, 48, 142, Speeds(7, 2.5, 512), (11, 8)),  # L40S, RTX 40
    "sm_90a": Architecture(227, 64, 132, Speeds(25.4, 1.98, 2048), (12, 0), _HOPPER),  # H100, H200
    "sm_100a": Architecture(227, 64, 148, Speeds(52, 1.9, 1024), (12, 8), _BLACKWELL),  # B200
    "sm_103a": Architecture(227, 64, 148, Speeds(52, 1.9, 1024), (12, 9), _BLACKWELL),  # B300
    "sm_110a": Architecture(227, 48, 20, Speeds(14, 1.6, 1024), (13, 0), _BLACKWELL),  # Jetson Thor
    "sm_120a": Architecture(99, 48, 170, Speeds(10.5, 2.4, 256), (12, 8), _BLACKWELL),  # RTX 50
    "sm_121a": Architecture(99, 48, 48, Speeds(5.7, 2.4, 512), (12, 9), _BLACKWELL),  # DGX Spark
}
# The cards that are far from their architecture's typical one, by words in their names.
_OTHER_SPEEDS = {
    "H200": Speeds(36.4, 1.98, 2048),
    "GH200": Speeds(33, 1.98, 2048),
    "H100 PCIe": Speeds(17.5, 1.75, 2048),
    "H100 NVL": Speeds(29.5, 1.78, 2048),
    "H100": TABLE["sm_90a"].speeds,  # also when it runs the code of an older architecture
    "H20": Speeds(51, 1.98, 512),
}
ARCHITECTURES = tuple(TABLE)
RESERVED_SHARED = 1024  # bytes of shared memory that the driver keeps in each block
_SCHEDULERS, _LANE_REGISTERS = 4, 512  # each of an SM's schedulers has registers of its own, and allots them in eights


def warps_with(registers: int) -> int:
    """How many warps an SM has registers for, given those of a thread."""
    return _SCHEDULERS * (_LANE_REGISTERS // round_up(max(registers, 1), 8))


def register_limit(warps: int) -> int:
    """The most registers that a thread may have if an SM is to hold this many warps."""
    return _LANE_REGISTERS // ceil_div(warps, _SCHEDULERS) // 8 * 8


def _usable_sms(sms: int, cluster: int) -> int:
    """A cluster cannot span two GPCs, so some SMs of each stay idle. The fractions are those of an H100 or H200."""
    return sms if cluster <= 2 else sms - sms // {3: 9, 5: 6}.get(cluster, 11)


def capability_of(arch: str) -> int:
    """90 for sm_90a."""
    return int(arch.removeprefix("sm_").removesuffix("a"))


@cache
def _row(arch: str) -> Architecture:
    """An architecture's row. One that is not in the table gets what is safe to assume from the row before it."""
    if arch in TABLE:
        return TABLE[arch]
    capability = capability_of(arch)
    before = max((name for name in TABLE if capability_of(name) <= capability), key=capability_of, default="sm_80")
    row = TABLE[before]._replace(shared_kib=min(row.shared_kib for row in TABLE.values()))
    if arch.endswith("a") and capability // 10 == capability_of(before) // 10:
        return row
    return row._replace(features=row.features & PORTABLE_FEATURES)


@cache
def _speeds(name: str, arch: str) -> Speeds:
    named = (speeds for words, speeds in _OTHER_SPEEDS.items() if re.search(rf"\b{words}\b", name))
    return next(named, _row(arch).speeds)


@dataclass(frozen=True)
class Target:
    """A GPU model. Winners are stored under all three fields."""

    name: str  # as the driver reports it; empty when only the architecture is known
    arch: str
    sms: int

    @property
    def capability(self) -> int:
        """90 for sm_90a."""
        return capability_of(self.arch)

    @property
    def shared_bytes(self) -> int:
        """The most shared memory that one block may have."""
        return 1024 * _row(self.arch).shared_kib

    @property
    def sm_warps(self) -> int:
        """The most warps on one SM."""
        return _row(self.arch).sm_warps

    @property
    def speeds(self) -> Speeds:
        return _speeds(self.name, self.arch)

    @property
    def cycle_us(self) -> float:
        return 1e-3 / self.speeds.clock

    def read_us(self, nbytes: float) -> float:
        """The microseconds that the whole card takes to read so much from its memory."""
        return nbytes / (1e3 * self.speeds.sm_bandwidth * self.sms)

    def has(self, feature: Feature) -> bool:
        """Whether code for this GPU may use a feature."""
        if feature not in FEATURES:
            raise ValueError(f"unknown feature {feature!r}: choose from {', '.join(FEATURES)}")
        return feature in _row(self.arch).features

    def usable_sms(self, cluster: int) -> int:
        """About how many SMs get a block, in clusters of this size."""
        return _usable_sms(self.sms, cluster)

    def resident_clusters(self, cluster: int) -> int:
        """How many clusters run at once, with a block on each SM. It is exact for 132 SMs, and scaled for others."""
        return _usable_sms(132, cluster) // cluster * self.sms // 132

    def resident_blocks(self, warps: int, register_warps: int, shared_bytes: int) -> int:
        """How many blocks of `warps` fit on an SM that has registers for `register_warps`. It may be 0."""
        by_memory = (self.shared_bytes + RESERVED_SHARED) // (shared_bytes + RESERVED_SHARED)
        return min(min(self.sm_warps, register_warps) // warps, by_memory)

    @classmethod
    def for_arch(cls, text: str) -> "Target":
        """A typical card of an architecture, written as `sm_90a`, `sm90`, `90` or `9.0`."""
        match = re.fullmatch(r"(?:sm_?)?(\d{1,2})\.?(\d)a?", text.strip().lower())
        arch = arch_name(int(match[1]), int(match[2])) if match else None
        if arch not in TABLE:
            raise ValueError(f"unknown architecture {text!r}: choose from {', '.join(ARCHITECTURES)}")
        return cls("", arch, TABLE[arch].sms)


def arch_name(major: int, minor: int) -> str:
    """What to compile for. From Hopper on, the `a` form has the instructions that we need."""
    return f"sm_{major}{minor}{'a' if major >= 9 else ''}"
