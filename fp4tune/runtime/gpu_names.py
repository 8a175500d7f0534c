"""Which GPU a name or an architecture means. It need not be in this machine."""

import re

from fp4tune.codegen.problem import Problem
from fp4tune.codegen.target import Target
from fp4tune.db import shipped
from fp4tune.db.reader import Reader
from fp4tune.db.records import Key
from fp4tune.errors import NoGpuError
from fp4tune.runtime import devices

_WELL_KNOWN = (
    Target("A100", "sm_80", 108),
    Target("RTX 3090", "sm_86", 82),
    Target("L4", "sm_89", 58),
    Target("L40S", "sm_89", 142),
    Target("RTX 4090", "sm_89", 128),
    Target("H100", "sm_90a", 132),
    Target("H200", "sm_90a", 132),
    Target("B200", "sm_100a", 148),
    Target("RTX 5090", "sm_120a", 170),
)


def local_targets() -> list[Target]:
    found = []
    for index in range(devices.device_count()):
        try:
            found.append(devices.local_target(index))
        except NoGpuError:  # too old
            continue
    return found


def names_gpu(text: str, name: str) -> bool:
    """Whether `text` is a run of whole words of a GPU's name: `h100` and `rtx4090` are, and `a10` is not A100."""
    wanted, words = "".join(re.findall(r"[^\W_]+", text.lower())), re.findall(r"[^\W_]+", name.lower())
    return any("".join(words[i:j]) == wanted for i in range(len(words)) for j in range(i + 1, len(words) + 1))


def find_target(
    store: Reader, problem: Problem, *, gpu: str | None = None, arch: str | None = None, device: int | None = None
) -> Target:
    """The GPU that the user means: one in this machine, then one with a winner for the problem, then any other."""
    if sum(given is not None for given in (gpu, arch, device)) > 1:
        raise ValueError("name the GPU in one way: gpu, arch or device")
    if device is not None or (gpu is None and arch is None and devices.device_count()):
        return devices.local_target(device or 0)
    stored = store.targets()
    tuned = [each for each in stored if store.winner(Key(problem, each))]
    recorded = [each for each in stored if store.winner(Key(problem, each, "replayed"))]
    ours = shipped.targets()
    served = [each for each in ours if shipped.winner(Key(problem, each))]
    if arch is not None:
        typical, candidates = Target.for_arch(arch), (*local_targets(), *tuned, *recorded, *served)
        return next((each for each in candidates if each.arch == typical.arch), typical)
    for group in (local_targets(), tuned, recorded, *((served, stored, ours, _WELL_KNOWN) if gpu is not None else ())):
        found = list(dict.fromkeys(each for each in group if gpu is None or names_gpu(gpu, each.name)))
        found = [each for each in found if each.name.lower() == (gpu or "").strip().lower()] or found
        if len({each.name for each in found}) > 1:
            raise ValueError(f"say which GPU with --gpu: {' or '.join(repr(each.name) for each in found)}")
        if found:
            return found[0]
    if gpu is None:
        raise NoGpuError(f"no GPU, and no stored winner for {problem}: name a GPU, as in --gpu h100 or --arch sm_90a")
    known = ", ".join(dict.fromkeys(each.name for each in (*local_targets(), *stored, *ours, *_WELL_KNOWN)))
    raise ValueError(f"unknown GPU {gpu!r}: choose from {known}, or give its architecture with --arch")
