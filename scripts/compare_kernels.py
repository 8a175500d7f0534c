"""Compare this checkout's kernels with those of another revision. docs/store.md says when and how.

compare   Compile both versions of each shipped winner, and list those whose machine code differs.
time      On a GPU, time both versions of the cases that `compare --save` wrote, in turns.
certify   Compare, and store today's hash for each shipped winner and recording that is the same or as fast.
"""

import argparse
import io
import json
import random
import subprocess
import sys
import tarfile
import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from statistics import median
from typing import Any, TypeVar

from fp4tune.codegen.code_hash import source_hash
from fp4tune.codegen.compatibility import decode_config
from fp4tune.codegen.cpp import tokens
from fp4tune.codegen.kernel import Launch, Schedule, TemplateKernel, TmaDescriptor, config_text
from fp4tune.codegen.problem import Problem
from fp4tune.codegen.render import render
from fp4tune.codegen.target import Target
from fp4tune.db import shipped
from fp4tune.db.records import Trial, Winner
from fp4tune.errors import CompileError
from fp4tune.families import get_family
from fp4tune.files import write_atomically
from fp4tune.runtime.cubin_cache import cubin_for
from fp4tune.tuner.measure import recording
from fp4tune.tuner.measure.live import compile_threads
from fp4tune.tuner.measure.machine_code import fingerprint, instruction_count

RELEASE = "53d6755"
ROOT = Path(__file__).absolute().parents[1]
ROUNDS = 9
Stored = TypeVar("Stored", Winner, Trial)

# Runs in the other checkout, so it uses only what every revision since the release has in the same place.
_DESCRIBE = """
import dataclasses, hashlib, json, sys
sys.path.insert(0, "")
from fp4tune.codegen.render import get_family, render
from fp4tune.codegen.target import Target
from fp4tune.db import shipped
from fp4tune.tuner.measure import recording

def describe(problem, target, config, us=None):
    family = get_family(problem.family)
    text = render(problem, target, config).text
    return {
        "family": problem.family, "variant": dict(problem.variant), "shape": dict(problem.dims), "config": config,
        "gpu": vars(target), "us": us, "source": text, "text_hash": hashlib.sha256(text.encode()).hexdigest()[:16],
        "schedule": dataclasses.astuple(family.kernel(config).schedule(problem, target, config)),
        "operands": family.signature(problem).struct_format,
    }

cases = []
for winner in (winner for target in shipped.targets() for winner in shipped.winners(target)):
    if hasattr(get_family(winner.key.problem.family).kernel(winner.config), "template"):
        us = winner.us if winner.status == "ok" else 0
        cases.append(describe(winner.key.problem, winner.key.target, winner.config, us))
for recorded in map(recording.find_recording, recording.shipped_names()):
    for problem, sweep in recorded.sweeps.items():
        fresh = sweep.is_fresh(problem, recorded.target)
        for trial in {each.config["kernel"]: each for each in reversed(sweep.trials)}.values():
            if not get_family(problem.family).illegal(problem, recorded.target, trial.config):
                cases.append(describe(problem, recorded.target, trial.config, trial.us if fresh else 0))
json.dump(cases, sys.stdout)
"""


@dataclass(frozen=True)
class Version:
    source: str
    schedule: Schedule
    operands: str  # the layout of the Operands struct


class Case:
    """One config of one problem, as the other revision renders it and as this checkout does."""

    def __init__(self, data: dict[str, Any]) -> None:
        self.data, self.target = data, Target(**data["gpu"])
        self.problem, self.config = decode_config(data)
        self.kernel = f"{self.problem.family} {self.config['kernel']}"
        launches, *rest = data["schedule"]
        self.theirs = Version(data["source"], Schedule(tuple(map(_launch, launches)), *rest), data["operands"])
        self.name = _name(self.problem, self.target, self.config)

    @cached_property
    def ours(self) -> Version:
        family, case = get_family(self.problem.family), (self.problem, self.target, self.config)
        source, kernel = render(*case).text, family.kernel(self.config)
        assert isinstance(kernel, TemplateKernel)
        return Version(source, kernel.schedule(*case), family.signature(self.problem).struct_format)

    @property
    def hash(self) -> str:
        return source_hash(self.problem, self.target, self.config)

    @property
    def timing_key(self) -> str:
        """Names both versions, so that a timing stops counting when either changes."""
        return f"{self.name}, {self.data['text_hash']} and {self.hash}"

    def cubins(self) -> list[bytes]:
        return [cubin_for(version.source, self.target.arch) for version in (self.theirs, self.ours)]


def _name(problem: Problem, target: Target, config: Any) -> str:
    return f"{problem} on {target.arch} with {target.sms} SMs: {config_text(config)}"


def _launch(values: list[Any]) -> Launch:
    launch = Launch(*values)
    boxes: Any = launch.boxes
    x, y, z = launch.grid
    return replace(launch, grid=(x, y, z), boxes=boxes and TmaDescriptor(*boxes))


def cases_of(other: str) -> list[Case]:
    """The shipped winners of a checkout or a git revision, and each kernel's first trial in its recordings."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(other).absolute()
        if not (folder / "fp4tune").is_dir():
            archive = subprocess.run(["git", "archive", other, "fp4tune"], cwd=ROOT, stdout=subprocess.PIPE)
            if archive.returncode:
                sys.exit(f"{other} is neither a checkout nor a git revision of fp4tune")
            with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
                files.extractall(folder := Path(scratch), filter="data")
        done = subprocess.run(
            [sys.executable, "-B", "-c", _DESCRIBE],
            cwd=folder,
            stdout=subprocess.PIPE,
            check=True,
        )
    return [Case(data) for data in json.loads(done.stdout)]


def difference(case: Case) -> str | None:
    """How the two versions differ, or None if the GPU would run the same instructions on the same grid."""
    try:
        ours, theirs = case.ours, case.theirs
        if ours.operands != theirs.operands:
            return f"the Operands struct was {theirs.operands} and is {ours.operands}"
        if ours.schedule != theirs.schedule:
            return f"the launches were {theirs.schedule} and are {ours.schedule}"
        if tokens(ours.source) == tokens(theirs.source):
            return None
        before, after = case.cubins()
    except (ValueError, CompileError) as error:
        return f"FAILED: {str(error)[:1000]}"
    if fingerprint(before, "") == fingerprint(after, ""):
        return None
    return f"the machine code had {instruction_count(before)} instructions and has {instruction_count(after)}"


def compare(cases: Sequence[Case]) -> list[Case]:
    """Print the cases that differ, and return them. Winners that two GPUs share count once."""
    distinct, differing = list({case.name: case for case in cases}.values()), []
    with ThreadPoolExecutor(compile_threads()) as pool:
        for case, found in zip(distinct, pool.map(difference, distinct), strict=True):
            if found:
                print(f"{case.name}\n    {found}", flush=True)
                differing.append(case)
    counts = Counter(case.kernel for case in differing)
    for kernel, total in sorted(Counter(case.kernel for case in distinct).items()):
        print(f"{kernel}: {total - counts[kernel]} of {total} are the same")
    return differing


def time_cases(cases: Sequence[Case]) -> Iterator[tuple[Case, float]]:
    """Our time over theirs, for each case that this GPU can run and that is right in both versions."""
    from fp4tune.runtime import devices
    from fp4tune.runtime.plan import Plan
    from fp4tune.runtime.program import Program
    from fp4tune.tuner.measure.problem_data import ProblemData
    from fp4tune.tuner.measure.timing import time_together

    def plan(problem: Problem, version: Version, cubin: bytes) -> Plan:
        launch = Program(cubin, version.schedule, get_family(problem.family).signature(problem), 0).launch
        return lambda inputs, out, integers, factors: launch(
            [0 if tensor is None else tensor.data_ptr() for tensor in (*inputs, out)], integers, factors
        )

    arch, data = devices.local_target(0).arch, None
    runnable = [case for case in cases if case.target.arch == arch and case.ours.operands == case.theirs.operands]
    runnable.sort(key=lambda case: str(case.problem))  # so that the cases of one problem share its test data
    if skipped := len(cases) - len(runnable):
        print(f"{skipped} cases are not timed: they are for another architecture, or their operands have changed")
    with ThreadPoolExecutor(compile_threads()) as pool:
        for case, cubins in zip(runnable, pool.map(Case.cubins, runnable), strict=True):
            data = data if data and data.problem == case.problem else ProblemData(case.problem)
            plans = [plan(case.problem, *each) for each in zip((case.theirs, case.ours), cubins, strict=True)]
            if any(faults := [data.mismatch(each) for each in plans]):
                print(f"WRONG  {case.name}\n    theirs: {faults[0]}; ours: {faults[1]}", flush=True)
                data = None  # a wrong kernel may have written over it
                continue
            # Each graph has its own workspace, whose place in memory shows in its time. So both versions get two.
            times = [time.us for time in time_together([data.replay(each) for each in (*plans, *plans[::-1])], ROUNDS)]
            before, after = (times[0] + times[3]) / 2, (times[1] + times[2]) / 2
            print(f"{after / before:.3f}  {before:8.2f} -> {after:8.2f} us  {case.name}", flush=True)
            yield case, after / before


def certify(cases: Sequence[Case], ratios: dict[str, float], tolerance: float) -> bool:
    """Store today's hash where the code is the same or was timed equal. Returns whether that was everywhere."""

    def timed_equal(case: Case) -> bool:
        legal = not get_family(case.problem.family).illegal(case.problem, case.target, case.config)
        return legal and abs(ratios.get(case.timing_key, float("inf")) - 1) <= tolerance

    unequal = [case for case in compare(cases) if not timed_equal(case)]
    for case in unequal:
        print(f"neither the same nor timed equal: {case.name}")
    names = {case.name for case in unequal}
    _update_shipped([case for case in cases if case.name not in names])
    return not unequal


def _update_shipped(equal: Sequence[Case]) -> None:
    """Only lines that the other revision ships too, with the same time, were measured on its code."""
    by_line = {(case.target, case.name, case.data["us"]): case for case in equal}

    def rehashed(each: Stored, problem: Problem, target: Target) -> Stored:
        case = by_line.get((target, _name(problem, target, each.config), each.us))
        return replace(each, source_hash=case.hash) if case else each

    for target in shipped.targets():
        winners = [rehashed(winner, winner.key.problem, target) for winner in shipped.winners(target)]
        write_atomically(shipped.path_of(target), shipped.file_text(target, winners))
    for name in recording.shipped_names():
        recorded = recording.find_recording(name)
        for problem, sweep in recorded.sweeps.items():
            trials = tuple(
                rehashed(each, problem, recorded.target) if each.source_hash else each for each in sweep.trials
            )
            recorded = recorded.with_sweep(problem, replace(sweep, trials=trials))
        recorded.save(recording.SHIPPED / f"{name}.json")
    shipped.forget()


def _selected(arguments: argparse.Namespace) -> list[Case]:
    by_kernel = defaultdict[str, dict[str, list[Case]]](lambda: defaultdict(list))
    for case in cases_of(arguments.against):
        family, kernel = case.problem.family, case.config["kernel"]
        if family in (arguments.family or [family]) and kernel in (arguments.kernel or [kernel]):
            by_kernel[case.kernel][case.name].append(case)
    if not by_kernel:
        sys.exit("no shipped winner has that family and kernel")
    chosen = []
    for by_name in by_kernel.values():
        names = list(by_name)
        random.Random(0).shuffle(names)
        chosen += [case for name in names[: arguments.sample] for case in by_name[name]]
    return chosen


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)
    comparing, timing, certifying = map(commands.add_parser, ("compare", "time", "certify"))
    for each in (comparing, certifying):
        each.add_argument("--against", default=RELEASE, help="A git revision or a checkout. Default: the release.")
        each.add_argument("--family", action="append", help="Only this family. It may be repeated.")
        each.add_argument("--kernel", action="append", help="Only this kernel, such as ring. It may be repeated.")
    comparing.add_argument("--sample", type=int, help="At most this many cases of each kernel, always the same ones.")
    comparing.add_argument("--save", type=Path, help="Write the cases that differ to this file, for `time`.")
    comparing.add_argument("--dump", type=Path, help="Write their sources and cubins to this folder, for nvdisasm.")
    timing.add_argument("cases", type=Path, help="The file that `compare --save` wrote.")
    timing.add_argument("-o", "--output", type=Path, required=True, help="The file of ratios to write, for `certify`.")
    certifying.add_argument("--timings", type=Path, help="The file that `time` wrote.")
    certifying.add_argument("--tolerance", type=float, default=0.02, help="Times this close are equal. Default: 0.02.")
    certifying.set_defaults(sample=None)
    return parser


def main(words: Sequence[str] | None = None) -> int:
    """The exit status is 1 if `compare` finds a difference, or `certify` one that was not timed equal."""
    arguments = _parser().parse_args(words)
    if arguments.command == "time":
        ratios = {}
        for case, ratio in time_cases([Case(data) for data in json.loads(arguments.cases.read_bytes())]):
            ratios[case.timing_key] = ratio
            arguments.output.write_text(json.dumps(ratios, indent=1))
        if values := sorted(ratios.values()):
            print(f"{len(values)} ratios from {values[0]:.3f} to {values[-1]:.3f}; the median is {median(values):.3f}")
        return 0
    if arguments.command == "certify":
        ratios = json.loads(arguments.timings.read_bytes()) if arguments.timings else {}
        return int(not certify(_selected(arguments), ratios, arguments.tolerance))
    differing = compare(_selected(arguments))
    if arguments.save:
        arguments.save.parent.mkdir(parents=True, exist_ok=True)
        arguments.save.write_text(json.dumps([case.data for case in differing]))
    for number, case in enumerate(differing if arguments.dump else ()):
        arguments.dump.mkdir(parents=True, exist_ok=True)
        for side, version, cubin in zip(("theirs", "ours"), (case.theirs, case.ours), case.cubins(), strict=True):
            (arguments.dump / f"{number}-{side}.cu").write_text(version.source)
            (arguments.dump / f"{number}-{side}.cubin").write_bytes(cubin)
    return int(bool(differing))


if __name__ == "__main__":
    sys.exit(main())
