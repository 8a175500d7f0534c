"""What the user asks of a search, checked."""

import math
import re
from dataclasses import dataclass, field

from fp4tune.codegen.pins import Pins
from fp4tune.user_kernels.kernel import UserKernel

SAMPLERS = ("optuna", "random", "exhaustive")
DEFAULT_BUDGET = 30.0
_FEWEST_TRIALS, _MOST_TRIALS = 32, 400
_UNITS = {"ms": 0.001} | dict.fromkeys(("", "s", "sec", "secs", "second", "seconds"), 1.0)
_UNITS |= dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60.0)
_UNITS |= dict.fromkeys(("h", "hr", "hour", "hours"), 3600.0)


def parse_budget(budget: str | float) -> float:
    """Seconds, from a number of them or from text such as `30s`, `2 min` and `1h30m`."""
    seconds = math.nan
    if isinstance(budget, str):
        part = r"(\d+(?:\.\d*)?|\.\d+)(?![\d.])\s*([a-z]*)\s*"
        parts = re.findall(part, text := budget.strip().lower())
        if not re.sub(part, "", text) and (len(parts) == 1 or all(unit for _, unit in parts)):
            seconds = sum(float(number) * _UNITS.get(unit, math.nan) for number, unit in parts)
    elif isinstance(budget, int | float) and not isinstance(budget, bool):
        seconds = float(budget)
    if not 0 < seconds < math.inf:
        raise ValueError(f"bad budget {budget!r}: write a positive time, such as 30s, 2m or 1h")
    return seconds


@dataclass(frozen=True)
class Settings:
    trials: int | None = None
    budget: float | None = None  # seconds for each shape, from the start to the stored winner
    seed: int = 0
    sampler: str = SAMPLERS[0]
    fresh: bool = False  # measure again what earlier searches have measured
    kernel: UserKernel | None = None  # to search in the place of the family's own
    pins: Pins = field(default_factory=dict)  # only the other knobs are searched
    promote: bool = False  # the best config with the pins, or of the kernel, wins even if another is faster

    def __post_init__(self) -> None:
        if self.trials is not None and (type(self.trials) is not int or self.trials < 1):
            raise ValueError(f"trials must be a whole number from 1 up, not {self.trials!r}")
        if type(self.seed) is not int or not 0 <= self.seed < 2**32:
            raise ValueError(f"seed must be a whole number from 0 to {2**32 - 1}, not {self.seed!r}")
        if self.sampler not in SAMPLERS:
            raise ValueError(f"unknown sampler {self.sampler!r}: choose from {', '.join(SAMPLERS)}")
        if self.promote and not (self.pins or self.kernel):
            raise ValueError("there is nothing to promote: give a config, or a kernel of your own")

    def limits(self, space: int) -> tuple[int, float]:
        """The trials and the seconds at which to stop. A limit that the user sets lifts both default ones."""
        if self.trials is None and self.budget is None and self.sampler != "exhaustive":
            wanted = space if self.kernel else max(space // 4, _FEWEST_TRIALS)
            return min(space, _MOST_TRIALS, wanted), DEFAULT_BUDGET
        return min(space, self.trials or space), self.budget or math.inf
