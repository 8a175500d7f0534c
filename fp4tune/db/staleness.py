"""Whether a stored time belongs to today's code.

A hash in today's format is simply compared. fp4tune 0.1.0 hashed the raw source text, which any rename changes and
which cannot be made again without its templates. So `probes.jsonl` lists some configs of each built-in kernel, which
between them cover its knobs and variants. `scripts/compare_kernels.py` certifies a probe by storing today's hash of it,
if its machine code equals that of 0.1.0 or is as fast. A hash from 0.1.0 holds while its kernel's probes still have
their certified hashes, so any later change of the code ends that without anyone's help.
"""

import json
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from fp4tune.codegen.code_hash import is_text_hash, source_hash, text_hash
from fp4tune.codegen.compatibility import decode_config, encode_config
from fp4tune.codegen.kernel import Config, TemplateKernel
from fp4tune.codegen.problem import Problem
from fp4tune.codegen.target import Target
from fp4tune.families import get_family

PROBES = Path(__file__).with_name("probes.jsonl")
MAIN_ARCH = "sm_90a"  # most probes are for this one. The others add the code that only other architectures use.


@dataclass(frozen=True)
class Probe:
    problem: Problem
    target: Target
    config: Config
    released: str  # the hash that fp4tune 0.1.0 gives it
    certified: str | None  # the hash of code that was found equal to that

    @property
    def holds(self) -> bool:
        case = self.problem, self.target, self.config
        return not get_family(self.problem.family).illegal(*case) and source_hash(*case) == self.certified

    @property
    def line(self) -> str:
        facts = {"arch": self.target.arch, "sms": self.target.sms, "released": self.released}
        return json.dumps(encode_config(self.problem, self.config) | facts | {"certified": self.certified}) + "\n"


def probes() -> list[Probe]:
    found = []
    for data in map(json.loads, PROBES.read_text(encoding="utf-8").splitlines()):
        problem, config = decode_config(data)
        found.append(Probe(problem, Target("", data["arch"], data["sms"]), config, data["released"], data["certified"]))
    return found


def is_fresh(stored_hash: str, problem: Problem, target: Target, config: Config) -> bool:
    """Whether the code of a legal config is still that which was timed. This compiles nothing."""
    kernel = get_family(problem.family).kernel(config)
    if not is_text_hash(stored_hash) or not isinstance(kernel, TemplateKernel):
        return stored_hash == source_hash(problem, target, config)
    if _probes_hold(problem.family, kernel.name, target.arch):
        return True
    return stored_hash == text_hash(problem, target, config)  # the only test for a family from another package


def has_changed_since_release(family: str, kernel: str, arch: str) -> bool:
    """Whether a kernel of fp4tune 0.1.0 has code today that is not certified."""
    return _probes_hold(family, kernel, arch) is False


def forget() -> None:
    _probes_hold.cache_clear()


@cache
def _probes_hold(family: str, kernel: str, arch: str) -> bool | None:
    """Whether all of a kernel's probes keep their certified code, or None if it has none."""
    own = [probe for probe in probes() if (probe.problem.family, probe.config["kernel"]) == (family, kernel)]
    return all(probe.holds for probe in own if arch != MAIN_ARCH or probe.target.arch == MAIN_ARCH) if own else None
