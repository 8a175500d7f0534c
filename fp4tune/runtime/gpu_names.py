"""Which GPU a name or an architecture means. It need not be in this machine."""

import contextlib
import re
from typing import NamedTuple

from fp4tune.codegen.problem import Problem
from fp4tune.codegen.target import Target
from fp4tune.db import shipped
from fp4tune.db.reader import Reader
from fp4tune.db.records import Key
from fp4tune.errors import NoGpuError
from fp4tune.runtime import devices

# Cards that can be named without being present: for each architecture, the SMs of each model.
_CARDS = {
    "sm_80": {"A100": 108, "A800": 108, "A30": 56},
    "sm_86": {"A10": 72, "A10G": 80, "A40": 84, "RTX A4000": 48, "RTX A5000": 64, "RTX A6000": 84}
    | {"RTX 3060": 28, "RTX 3070": 46, "RTX 3080": 68, "RTX 3080 Ti": 80, "RTX 3090": 82, "RTX 3090 Ti": 84},
    "sm_87": {"Orin": 16},
    "sm_89": {"L4": 58, "L20": 92, "L40": 142, "L40S": 142, "RTX 6000 Ada": 142, "RTX 4060": 24, "RTX 4060 Ti": 34}
    | {"RTX 4070": 46, "RTX 4070 Ti": 60, "RTX 4080": 76, "RTX 4080 Super": 80, "RTX 4090": 128},
    "sm_90a": {"H100": 132, "H100 PCIe": 114, "H100 NVL": 132, "H200": 132, "H200 NVL": 132, "GH200": 132}
    | {"H800": 132, "H800 PCIe": 114, "H20": 78},
    "sm_100a": {"B200": 148, "GB200": 152},
    "sm_103a": {"B300": 148, "GB300": 152},
    "sm_110a": {"Thor": 20},
    "sm_120a": {"RTX 5060 Ti": 36, "RTX 5070": 48, "RTX 5070 Ti": 70, "RTX 5080": 84, "RTX 5090": 170}
    | {"RTX PRO 6000": 188},
    "sm_121a": {"GB10": 48},
}
_WELL_KNOWN = [Target(name, arch, sms) for arch, models in _CARDS.items() for name, sms in models.items()]
_FILLER = r"\b(nvidia|geforce|tesla|rtx|jetson|agx|dgx|hgx|gpu|tensor core|generation|hopper|ampere|blackwell|lovelace)"
_FILLER += r"|\b(server|workstation|edition)\b|hbm\de?"


class _Card(NamedTuple):
    """The parts of a GPU's name. One that the name leaves out is empty."""

    model: str  # "h100"
    board: str  # "sxm", "pcie" or "nvl"
    gigabytes: str

    @classmethod
    def parse(cls, name: str) -> "_Card":
        text = " ".join(_words(name)).replace("spark", "gb10").replace("pci e", "pcie")
        board, memory = r"(sxm|pcie|nvl)\d?\b", r"\b(\d{1,3}) ?g(?:i?b)?\b"
        boards, sizes = re.findall(board, text), re.findall(memory, text)
        if "hbm3" in text and not boards:  # the driver calls the H100 SXM "H100 80GB HBM3"
            boards = ["sxm"]
        return cls(re.sub(f"{_FILLER}|{board}|{memory}| ", "", text), "".join(boards), "".join(sizes))


def _words(name: str) -> list[str]:
    return re.findall(r"[^\W_]+", name.lower())


def local_targets() -> list[Target]:
    found = []
    for index in range(devices.device_count()):
        with contextlib.suppress(NoGpuError):  # too old
            found.append(devices.local_target(index))
    return found


def names_gpu(text: str, name: str) -> bool:
    """Whether `text` means the GPU that the driver calls `name`.

    It is a run of the name's words (`h100`, `rtx4090`, but not `a10` for an A100), or says the same in other words:
    `H100-SXM5-80GB` is an "NVIDIA H100 80GB HBM3", and `h100 pcie` is not.
    """
    wanted, words = "".join(_words(text)), _words(name)
    if any("".join(words[i:j]) == wanted for i in range(len(words)) for j in range(i + 1, len(words) + 1)):
        return True
    typed, card = _Card.parse(text), _Card.parse(name)
    same_board = typed.board in ("", card.board or "sxm")  # a driver's name always says so if it is PCIe or NVL
    same_memory = not typed.gigabytes or card.gigabytes in ("", typed.gigabytes)
    return bool(typed.model) and typed.model == card.model and same_board and same_memory


def _well_known(text: str) -> Target | None:
    """The board counts only where the table has a row for it, as an A100 has the same SMs on either."""
    typed = _Card.parse(text)
    cards = {_Card.parse(each.name)[:2]: each for each in _WELL_KNOWN}
    return cards.get((typed.model, typed.board)) or cards.get((typed.model, ""))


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
    for group in (local_targets(), tuned, recorded, *((served, stored, ours) if gpu is not None else ())):
        found = list(dict.fromkeys(each for each in group if gpu is None or names_gpu(gpu, each.name)))
        found = [each for each in found if each.name.lower() == (gpu or "").strip().lower()] or found
        if len({each.name for each in found}) > 1:
            raise ValueError(f"say which GPU with --gpu: {' or '.join(repr(each.name) for each in found)}")
        if found:
            return found[0]
    if gpu is None:
        raise NoGpuError(f"no GPU, and no stored winner for {problem}: name a GPU, as in --gpu h100 or --arch sm_90a")
    if card := _well_known(gpu):
        return card
    if re.fullmatch(r"(cuda:)?\d{1,2}", gpu.strip()):
        raise ValueError(f"unknown GPU {gpu!r}: --gpu takes a name, and --device the number of a GPU in this machine")
    known = ", ".join(dict.fromkeys(each.name for each in (*local_targets(), *stored, *ours, *_WELL_KNOWN)))
    raise ValueError(f"unknown GPU {gpu!r}: give its architecture (sm_80 or later) with --arch, or choose from {known}")
