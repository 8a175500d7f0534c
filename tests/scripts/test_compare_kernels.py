"""scripts/compare_kernels.py, on two small copies of the package of which one is then edited."""

import json
import os
import shutil
import subprocess
import sys

import fakes
import pytest

from fp4tune.db import shipped
from fp4tune.families import get_family
from fp4tune.runtime import devices

ROOT, FAMILY = fakes.TESTS.parent, get_family("int4-gemv")
PROBLEM = FAMILY.problem("1024x1024")
STATUS = """
from fp4tune.db import shipped
(winner,) = shipped.winners(*shipped.targets())
print(winner.status)
"""


class Checkouts:
    """Each ships one winner. `theirs` stands for the release."""

    def __init__(self, folder, target):
        self.ours, self.theirs = folder / "ours", folder / "theirs"
        unwanted = shutil.ignore_patterns("*.jsonl", "h100.json")
        package = shutil.copytree(ROOT / "fp4tune", self.theirs / "fp4tune", ignore=unwanted)
        winners = shipped.file_text(target, [fakes.winner(PROBLEM, target=target)])
        (package / "db" / "winners" / shipped.path_of(target).name).write_text(winners)
        shutil.copytree(self.theirs, self.ours)

    def edit(self, old, new):
        path = self.ours / "fp4tune" / "templates" / "include" / "gemv" / "int4_mma.cuh"
        assert old in path.read_text()
        path.write_text(path.read_text().replace(old, new, 1))

    def python(self, *words, status=0):
        paths = os.pathsep.join(filter(None, [str(self.ours), os.environ.get("PYTHONPATH")]))
        command, environment = [sys.executable, *map(str, words)], os.environ | {"PYTHONPATH": paths}
        done = subprocess.run(command, cwd=self.ours, env=environment, capture_output=True, text=True)
        assert done.returncode == status and "Traceback" not in done.stderr, done.stdout + done.stderr
        return done.stdout

    def run(self, command, *words, status=0):
        against = () if command == "time" else ("--against", self.theirs)
        return self.python(ROOT / "scripts" / "compare_kernels.py", command, *against, *words, status=status)


def test_only_code_that_is_the_same_or_was_timed_equal_is_certified(tmp_path):
    both = Checkouts(tmp_path, fakes.GPU)
    both.edit("threadIdx.x", "(threadIdx.x + 0)")
    assert both.python("-c", STATUS) == "stale\n"
    assert "1 of 1 are the same" in both.run("certify")
    assert both.python("-c", STATUS) == "ok\n"

    both.edit("(threadIdx.x + 0)", "(threadIdx.x + threadIdx.y)")
    cases = tmp_path / "cases.json"
    assert "0 of 1 are the same" in both.run("compare", "--save", cases, status=1)
    key = both.python(
        "-c",
        f"import json, runpy; Case = runpy.run_path({str(ROOT / 'scripts' / 'compare_kernels.py')!r})['Case'];"
        f"print(Case(*json.load(open({str(cases)!r}))).timing_key, end='')",
    )
    for ratio, status, expected in ((1.05, 1, "stale\n"), (1.01, 0, "ok\n")):
        (timings := tmp_path / "ratios.json").write_text(json.dumps({key: ratio}))
        both.run("certify", "--timings", timings, status=status)
        assert both.python("-c", STATUS) == expected


@pytest.mark.gpu
def test_both_versions_are_timed(tmp_path):
    both = Checkouts(tmp_path, devices.local_target(0))
    both.edit("threadIdx.x", "(threadIdx.x + threadIdx.y)")
    both.run("compare", "--save", cases := tmp_path / "cases.json", status=1)
    both.run("time", cases, "-o", timings := tmp_path / "ratios.json")
    (ratio,) = json.loads(timings.read_text()).values()
    assert 0.5 < ratio < 2
