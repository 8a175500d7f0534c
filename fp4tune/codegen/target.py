"""The GPU that code is generated for."""

import re
from dataclasses import dataclass

# Per architecture: the KiB of shared memory that one block may have, and the SMs of a typical card.
_ARCHITECTURES = {
    "sm_80": (163, 108),
    "sm_86": (99, 84),
    "sm_89": (99, 142),
    "sm_90a": (227, 132),
    "sm_100a": (227, 148),
    "sm_120a": (99, 170),
}
ARCHITECTURES = tuple(_ARCHITECTURES)


@dataclass(frozen=True)
class Target:
    """A GPU model. Winners are stored under all three fields."""

    name: str  # as the driver reports it; empty when only the architecture is known
    arch: str
    sms: int

    @property
    def capability(self) -> int:
        """90 for sm_90a."""
        return int(self.arch.removeprefix("sm_").removesuffix("a"))

    @property
    def shared_bytes(self) -> int:
        """The most shared memory that one block may have."""
        return 1024 * _ARCHITECTURES.get(self.arch, _ARCHITECTURES["sm_86"])[0]

    def usable_sms(self, cluster: int) -> int:
        """About how many SMs get a block, in clusters of this size. A cluster cannot span two groups of SMs."""
        return self.sms if cluster <= 2 else self.sms - self.sms // (9 if cluster == 3 else 11)

    @classmethod
    def for_arch(cls, text: str) -> "Target":
        """A typical card of an architecture, written as `sm_90a`, `sm90`, `90` or `9.0`."""
        match = re.fullmatch(r"(?:sm_?)?(\d{1,2})\.?(\d)a?", text.strip().lower())
        arch = arch_name(int(match[1]), int(match[2])) if match else None
        if arch not in _ARCHITECTURES:
            raise ValueError(f"unknown architecture {text!r}: choose from {', '.join(ARCHITECTURES)}")
        return cls("", arch, _ARCHITECTURES[arch][1])


def arch_name(major: int, minor: int) -> str:
    """What to compile for. From Hopper on, the `a` form has the instructions that we need."""
    return f"sm_{major}{minor}{'a' if major >= 9 else ''}"
