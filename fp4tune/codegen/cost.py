"""The cost model: a config's time, estimated from waves, bytes, instructions and fixed costs."""

import inspect
import json
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from fp4tune.codegen.kernel import Config, TemplateKernel, product_of
from fp4tune.codegen.problem import Problem
from fp4tune.codegen.target import Target, warps_with

# What one launch spends its time on: for each resource, named amounts in microseconds. The amounts under SERIAL add to
# the time. All other resources work side by side, so the busiest of them counts most.
Work = dict[str, dict[str, float]]
SERIAL = "serial"
# The fitted factor of each amount, by resource. It is 1 for an amount that has not been fitted.
Constants = Mapping[str, Mapping[str, float]]
NORM = 6  # the p of the p-norm over the resources: two that are equally busy take 2 ** (1 / 6) times as long as one
LATENCY = 0.6  # microseconds that a load from memory takes
SM_INTAKE = 40  # bytes that one SM can take from the L2 in a cycle


def microseconds(work: Mapping[str, Mapping[str, Any]], constants: Constants) -> Any:
    """The time of one launch. The fit passes arrays in the place of the amounts."""
    serial = side_by_side = 0.0
    for resource, amounts in work.items():
        factors, busy = constants.get(resource, {}), 0.0
        for name, amount in amounts.items():
            busy += factors.get(name, 1.0) * amount
        if resource == SERIAL:
            serial = busy
        else:
            side_by_side += busy**NORM
    return serial + side_by_side ** (1 / NORM)


class ModelledKernel(TemplateKernel):
    """A kernel with a cost model. Its constants are in the cost.json beside its class, under its name."""

    @abstractmethod
    def work(self, problem: Problem, target: Target, config: Config) -> Work:
        """The work of a config's main launch. Any other launch is a serial amount."""

    @abstractmethod
    def shortlist(self, problem: Problem, target: Target) -> Iterable[Config]:
        """Up to about 150 configs that could be the default. Some may be illegal."""

    @property
    def constants_path(self) -> Path:
        return Path(inspect.getfile(type(self))).with_name("cost.json")

    @cached_property
    def constants(self) -> Constants:
        path = self.constants_path
        return json.loads(path.read_bytes()).get(self.name, {}) if path.exists() else {}

    def estimate(self, problem: Problem, target: Target, config: Config) -> float:
        return microseconds(self.work(problem, target, config), self.constants)

    def combinations(self, **values: Iterable[Any]) -> Iterator[dict[str, Any]]:
        """The configs with these values of the knobs. A knob that is left out has its older value, or its first."""
        usual = {knob.name: [knob.values[0] if knob.older is None else knob.older] for knob in self.knobs}
        return product_of({"kernel": [self.name], **usual, **values})


def resident_blocks(target: Target, warps: int, registers: float, shared_bytes: int) -> int:
    """How many blocks fit on an SM, given a guess at the registers of a thread. It is at least 1."""
    return max(1, min(target.resident_blocks(warps, warps_with(int(registers)), shared_bytes), target.sm_warps // 2))
