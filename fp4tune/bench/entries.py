"""Who takes part in a comparison, and its result. This does not import torch."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from fp4tune.paths import user_path
from fp4tune.runtime.explain import Explanation


@dataclass
class Entry:
    name: str
    kind: str  # "fp4tune", "yours", "floor" or "baseline"
    us: float | None = None
    spread_us: float | None = None
    note: str = ""  # what was timed, or why there is no time


@dataclass(frozen=True)
class Comparison:
    entries: list[Entry]  # the chosen config's is first
    cold_l2: bool


class Located(NamedTuple):
    """A user's Python function."""

    path: Path
    function: str | None  # None for a submission's entry, or else the one that is named after the operation

    @property
    def name(self) -> str:
        return ":".join(filter(None, (self.path.name, self.function)))


class Rivals(NamedTuple):
    """Who is timed besides the chosen config, the floor and the baselines."""

    served: Explanation | None = None  # if another config was chosen
    function: Located | None = None
    exact: Explanation | None = None  # if the others compute in FP8


def locate(text: str) -> Located:
    """From FILE or FILE:FUNCTION. This runs nothing, and raises ValueError unless the file holds Python."""
    file, function = match.groups() if (match := re.fullmatch(r"(.+):(\w+)", text.strip())) else (text, None)
    path = user_path(file).absolute()
    if path.suffix.lower() in (".cu", ".cuh"):
        raise ValueError(f"--against takes a Python file: give {file} as --kernel")
    if not path.is_file():
        raise ValueError(f"there is no file {file}")
    try:
        compile(path.read_bytes(), path, "exec")
    except (SyntaxError, ValueError) as error:
        raise ValueError(f"{file} is not valid Python: {error}") from None
    return Located(path, function)
