"""Exhaustive sweeps of one GPU in a small JSON file, and a measurer that answers from them."""

import hashlib
import json
import math
import os
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from fp4tune.codegen.code_hash import source_hash
from fp4tune.codegen.compatibility import current_config, current_problem, encode_config, stored_problem
from fp4tune.codegen.kernel import Config
from fp4tune.codegen.problem import Problem
from fp4tune.codegen.target import Target
from fp4tune.db.records import Trial, config_id
from fp4tune.families import get_family
from fp4tune.files import write_atomically
from fp4tune.paths import user_path
from fp4tune.runtime.gpu_names import names_gpu
from fp4tune.tuner.measure.measurer import Candidate, Floor, Measurer, Rejected, Time

SHIPPED = Path(__file__).parent / "recordings"
_FORMAT = 1
MOST_BYTES = 256 << 20  # room for several million trials
_FAILURES = ("wrong", "compile_failed", "crashed", "timed_out")


@dataclass(frozen=True)
class Sweep:
    floor: Floor
    trials: tuple[Trial, ...]  # the default config is first. A file keeps the source hash of each kernel's first trial

    def is_fresh(self, problem: Problem, target: Target) -> bool:
        """Whether each kernel that still runs has the code with which it was recorded."""
        firsts = {trial.config["kernel"]: trial for trial in reversed(self.trials)}
        return all(
            trial.source_hash == source_hash(problem, target, trial.config)
            for trial in firsts.values()
            if not get_family(problem.family).illegal(problem, target, trial.config)
        )


@dataclass(frozen=True)
class Recording:
    target: Target
    compiler: str
    driver: str
    sweeps: dict[Problem, Sweep] = field(default_factory=dict)

    def with_sweep(self, problem: Problem, sweep: Sweep) -> "Recording":
        return replace(self, sweeps=self.sweeps | {problem: sweep})

    def save(self, path: Path) -> None:
        head = {"format": _FORMAT, "gpu": vars(self.target), "compiler": self.compiler, "driver": self.driver}
        sweeps = [_encode(problem, sweep) for problem, sweep in self.sweeps.items()]
        write_atomically(path, json.dumps(head | {"sweeps": sweeps}, separators=(",", ":")) + "\n")

    @classmethod
    def load(cls, path: Path) -> "Recording":
        try:
            if path.stat().st_size > MOST_BYTES:
                raise ValueError(f"it is larger than {MOST_BYTES >> 20} MiB, the limit for a recording")
            data = json.loads(path.read_bytes())
            if data["format"] != _FORMAT:
                raise ValueError(f"its format is {data['format']}, and this fp4tune reads {_FORMAT}")
            return cls(Target(**data["gpu"]), data["compiler"], data["driver"], dict(map(_decode, data["sweeps"])))
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            raise ValueError(f"{path} is no recording made by `fp4tune record` ({error})") from None


def _encode(problem: Problem, sweep: Sweep) -> dict[str, Any]:
    kernels: dict[str, dict[str, Any]] = {}
    for trial in sweep.trials:
        knobs = [name for name in trial.config if name != "kernel"]
        table = kernels.setdefault(trial.config["kernel"], {"knobs": knobs, "hash": trial.source_hash, "rows": []})
        result = float(f"{trial.us:.5g}") if trial.us else trial.outcome
        table["rows"].append([*(trial.config[name] for name in table["knobs"]), result])
    return {
        "family": problem.family,
        "shape": dict(problem.dims),
        "variant": dict(stored_problem(problem).variant),
        "floor_us": round(sweep.floor.us, 3),
        "cold_l2": sweep.floor.cold_l2,
        "default_hash": next((table["hash"] for table in kernels.values()), ""),  # part of format 1, and not read
        "kernels": kernels,
    }


def _microseconds(value: Any) -> float:
    if not 0 < float(value) < math.inf:
        raise ValueError(f"{value} is not a time")
    return float(value)


def _decode(data: dict[str, Any]) -> tuple[Problem, Sweep]:
    stored = Problem(data["family"], tuple(data["shape"].items()), tuple(data["variant"].items()))
    problem, trials = current_problem(stored), dict[str, Trial]()
    for kernel, table in data["kernels"].items():
        for place, (*values, result) in enumerate(table["rows"]):
            recorded = {"kernel": kernel, **dict(zip(table["knobs"], values, strict=True))}
            config = current_config(problem.family, recorded)
            trial = Trial(config, result) if result in _FAILURES else Trial(config, "timed", _microseconds(result))
            trial = trial if place else replace(trial, source_hash=str(table.get("hash", "")))
            # The time of a retired value stands in for its successor's only if that was not recorded too.
            if config_id(config) not in trials or all(config[name] == value for name, value in recorded.items()):
                trials[config_id(config)] = trial
    floor = Floor(_microseconds(data["floor_us"]), data["cold_l2"])
    return problem, Sweep(floor, tuple(trials.values()))


def shipped_names() -> list[str]:
    return sorted(path.stem for path in SHIPPED.glob("*.json"))


def find_recording(name: str | os.PathLike[str]) -> Recording:
    """A shipped recording by its GPU's name, or else a file. `./h100` is a file."""
    if isinstance(name, str) and not os.path.dirname(name) and name.lower() != "nvidia":
        for stem in shipped_names():
            if names_gpu(name, f"nvidia {stem}"):
                return Recording.load(SHIPPED / f"{stem}.json")
    if (path := user_path(name)).is_file():
        return Recording.load(path)
    choices = "".join(f"{stem} or " for stem in shipped_names())
    raise ValueError(f"no recording {os.fspath(name)!r}: give {choices}a file that `fp4tune record` made")


class ReplayMeasurer(Measurer):
    origin = "replayed"
    lookahead = 16  # as on a machine with many cores, where the sampler proposes well ahead of the results

    def __init__(self, recording: Recording) -> None:
        self.target, self.driver, self._sweeps = recording.target, recording.driver, recording.sweeps
        # Trials resume only under the same compiler. The digest keeps those of another recording out.
        trials = ((problem, trial) for problem, sweep in self._sweeps.items() for trial in sweep.trials)
        times = [(encode_config(problem, trial.config)["config"], trial.us) for problem, trial in trials]
        self.compiler = f"{recording.compiler}, recording {hashlib.sha256(repr(times).encode()).hexdigest()[:8]}"

    def require(self, problem: Problem) -> None:
        if problem not in self._sweeps:
            there = "; ".join(map(str, self._sweeps))
            raise ValueError(f"the recording of {self.target.name} has no sweep of {problem}. It has: {there}")
        if not self.space(problem):
            raise ValueError(f"the knobs of {problem.family} have changed since this recording was made")

    def default(self, problem: Problem) -> Config:
        """Today's default if it was recorded, and else the one of that time, which is the first trial."""
        today, configs = super().default(problem), [trial.config for trial in self._sweeps[problem].trials]
        if not configs or today in configs or get_family(problem.family).illegal(problem, self.target, configs[0]):
            return today
        return configs[0]

    def space(self, problem: Problem) -> list[Config]:
        family, default = get_family(problem.family), self.default(problem)
        configs = (trial.config for trial in self._sweeps[problem].trials)
        return sorted((c for c in configs if not family.illegal(problem, self.target, c)), key=lambda c: c != default)

    def begin(self, problem: Problem) -> None:
        self._problem, self._sweep = problem, self._sweeps[problem]
        self._trials = {config_id(trial.config): trial for trial in self._sweep.trials}

    def warnings(self) -> list[str]:
        if self._sweep.is_fresh(self._problem, self.target):
            return []
        return [f"the code of {self._problem.family} has changed since these times were recorded"]

    def can_measure(self, config: Config) -> bool:
        return config_id(config) in self._trials

    def floor(self) -> Floor:
        return self._sweep.floor

    def build(self, config: Config) -> Future[Candidate]:
        future: Future[Candidate] = Future()
        future.set_result(Candidate(config))
        return future

    def measure(self, candidate: Candidate, best_us: float | None) -> Time:
        trial = self._trials[config_id(candidate.config)]
        if trial.us is None:
            raise Rejected(trial.outcome, "as recorded", candidate.config)
        return Time(trial.us)

    def final(self, candidates: Sequence[Candidate]) -> tuple[list[Time], float]:
        return [self.measure(candidate, None) for candidate in candidates], self._sweep.floor.us
