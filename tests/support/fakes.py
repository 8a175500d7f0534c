"""A GPU that exists only in a script, behind a real worker process that really crashes and hangs."""

import hashlib
import json
import os
import re
import sys
import time
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import toy

from fp4tune.codegen.code_hash import source_hash
from fp4tune.codegen.target import Target
from fp4tune.db.records import Key, Search, Trial, Winner, config_id
from fp4tune.errors import Fp4tuneError
from fp4tune.families import get_family
from fp4tune.tuner.measure.live import WorkerMeasurer
from fp4tune.tuner.measure.measurer import RACE, Floor, Rejected, Time
from fp4tune.tuner.measure.recording import Recording, Sweep
from fp4tune.tuner.measure.worker import Refusal

GPU = Target("Scripted X100 80GB", "sm_90a", 132)
TESTS = Path(__file__).parents[1]


def scripted_us(config):
    """The toy is fastest with 128 threads. Any other family gets a fixed time for each config."""
    if config["kernel"] == "library":
        return 5.0
    if "conduct" in config:
        return 40.0 if config["conduct"] == "slow" else {32: 14.0, 64: 12.0, 128: 10.0, 256: 11.0}[config["threads"]]
    return 10 + int(hashlib.sha256(config_id(config).encode()).hexdigest()[:4], 16) / 4096


@dataclass
class Script:
    log: str | None = None  # gets a line for each measurement
    seconds: float = 0.0  # that each takes
    in_trial: dict = field(default_factory=dict)  # config_id -> a time, or a conduct
    in_final: dict = field(default_factory=dict)
    spread_us: float = 0.0
    final_floor_us: float = 8.5  # it is 8.0 when the search starts
    loads: list = field(default_factory=list)  # the GPU's utilization each time that it is looked up, and then 0
    no_room_for: str | None = None  # a shape

    def lines(self):
        path = Path(self.log)
        return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []

    def measured(self, stage="trial"):
        return [line["config"] for line in self.lines() if line["stage"] == stage]


class ScriptedSide:
    def __init__(self, script):
        self.script = script

    def prepare(self, family, problem):
        print("noise on standard output")
        if problem.shape_text == self.script.no_room_for:
            raise Refusal(Fp4tuneError(f"no room for {problem}"))
        assert family.name == problem.family
        return Floor(8.0)

    def _run(self, stage, config, overrides):
        if self.script.log:
            with open(self.script.log, "a") as log:
                log.write(json.dumps({"stage": stage, "config": config, "pid": os.getpid()}) + "\n")
        time.sleep(self.script.seconds)
        conduct = overrides.get(config_id(config), config.get("conduct"))
        if conduct == "trap":
            os.kill(os.getpid(), 9)
        elif conduct == "hang":
            time.sleep(120)
        elif conduct == "half":
            raise Refusal(Rejected("wrong", "half the elements are wrong"))
        elif conduct == "race":
            raise Refusal(Rejected("wrong", f"{RACE}: its results differ"))
        elif conduct == "raise":
            raise RuntimeError("CUDA error: an illegal memory access\nand advice")
        return Time(conduct if isinstance(conduct, float) else scripted_us(config), self.script.spread_us)

    def measure(self, candidate, best_us):
        return self._run("trial", candidate.config, self.script.in_trial)

    def enter_final(self, candidate, first):
        self.times = [*([] if first else self.times), self._run("final", candidate.config, self.script.in_final)]

    def run_final(self):
        return self.times, self.script.final_floor_us


class ScriptedMeasurer(WorkerMeasurer):
    least_deadline = 2.0

    def __init__(self, script=None, *, compiler="nvrtc 13.0", really_compile=False):
        super().__init__(GPU, partial(ScriptedSide, script or Script()), compiler, "cuda 13.0", 2)
        self.really_compile, self.sources = really_compile, []
        self._loads = iter(script.loads if script else ())

    def _utilization(self):
        return next(self._loads, 0)

    def _compile(self, source, launches):
        self.sources.append(source)
        if self.really_compile:
            return super()._compile(source, launches)
        # The toy's spare knob changes no instruction, so NVRTC gives both of its values the same machine code.
        return b"cubin", hashlib.sha256((re.sub(".*SPARE =.*", "", source) + launches).encode()).hexdigest()[:16]


def winner(problem, config=None, us=10.0, target=GPU, origin="measured", **fields):
    family = get_family(problem.family)
    config = config or family.default(problem, target)
    digest = "" if family.illegal(problem, target, config) else source_hash(problem, target, config)
    usual = {"spread_us": 0.0, "floor_us": 8.0, "default_us": 20.0, "cold_l2": True, "source_hash": digest}
    usual |= {"compiler": "nvrtc 13.0", "driver": "cuda 13.0"}
    return Winner(Key(problem, target, origin), config, us, **usual | fields)


def search_of(problem, uid, target=GPU):
    return Search(uid, Key(problem, target), "random", 0, 100, 8.0, True, "nvrtc 13.0", "cuda 13.0")


def write_recording(path, problems, us=scripted_us):
    recording = Recording(GPU, "nvrtc 13.0", "cuda 13.0")
    for problem in problems:
        space = get_family(problem.family).space(problem, GPU)
        firsts = {config["kernel"]: config for config in reversed(space)}  # a recording keeps only their hashes
        hashes = {config_id(config): source_hash(problem, GPU, config) for config in firsts.values()}
        trials = tuple(Trial(c, "timed", us(c), source_hash=hashes.get(config_id(c), "")) for c in space)
        recording = recording.with_sweep(problem, Sweep(Floor(8.0), trials))
    recording.save(path)
    return str(path)


def environment():
    paths = [str(TESTS.parent), str(TESTS / "support"), *filter(None, [os.environ.get("PYTHONPATH")])]
    return os.environ | {"PYTHONPATH": os.pathsep.join(paths)}


def command(script, *arguments):
    """The command line of fp4tune on a machine with the scripted GPU."""
    return [sys.executable, "-c", "import fakes; fakes.main()", json.dumps(vars(script)), *arguments]


def main():
    from fp4tune import cli
    from fp4tune.tuner import api

    script = Script(**json.loads(sys.argv[1]))
    api.GpuMeasurer = lambda *_: ScriptedMeasurer(script)
    with toy.registered():
        sys.exit(cli.run(sys.argv[2:]))


def wait_for(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited too long"
        time.sleep(0.02)


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False
