"""A small family from outside the package, some of whose configs misbehave. This does not import torch."""

import contextlib
from pathlib import Path
from types import MappingProxyType
from unittest import mock

from fp4tune.codegen import registry as families
from fp4tune.codegen.family import Family, Option
from fp4tune.codegen.kernel import Knob, Launch, LibraryKernel, Schedule, TemplateKernel
from fp4tune.codegen.operands import Arguments, Binding, Operand, Signature
from fp4tune.integers import ceil_div

FAULTS = {"trap": "crashed", "hang": "timed_out", "half": "wrong", "broken": "compile_failed"}


class Adder(TemplateKernel):
    name = "add"
    template = str(Path(__file__).with_name("toy.cu.j2"))
    knobs = (
        Knob("conduct", ("slow", "good", *FAULTS), "how it behaves"),
        Knob("threads", (32, 64, 128, 256), "in a block"),
        Knob("spare", (0, 1), "changes nothing"),
    )

    def illegal(self, problem, target, config):
        return "more threads than elements" if config["threads"] > max(32, problem["n"]) else None

    def wasteful(self, problem, target, config):
        if config["conduct"] == "good":
            return None
        wanted = problem.option("faults") == "yes" and config["conduct"] in FAULTS
        return None if wanted and (config["threads"], config["spare"]) == (32, 0) else "once is enough"

    def schedule(self, problem, target, config):
        return Schedule((Launch("toy", (ceil_div(problem["n"], config["threads"]), 1, 1), config["threads"]),))


class Library(LibraryKernel):
    name = "library"

    def illegal(self, problem, target, config):
        return None if problem.option("library") == "yes" else "not asked for"

    def run(self, problem, arguments, out):
        out.copy_(arguments.inputs[0]).add_(arguments.inputs[1])


class Toy(Family):
    name = "toy"
    summary = "out = x + y"
    dimensions = MappingProxyType({"n": None})
    options = (Option("faults", ("no", "yes"), "try the faulty configs"), Option("library", ("no", "yes"), "try torch"))
    kernels = (Adder(), Library())

    def validate(self, problem):
        return problem

    def signature(self, problem):
        nbytes = 4 * problem["n"]
        x, out = Operand("x", "float", "[N]", nbytes, 4, cold=True), Operand("out", "float", "[N]", nbytes, 4)
        return Signature((x, Operand("y", "float", "[N]", nbytes, 4)), out, {})

    def default(self, problem, target):
        return config("slow", 32)

    def flops(self, problem):
        return problem["n"]

    def bind(self, arguments, out):
        x, _ = arguments.inputs
        return Binding(self.problem(x.shape, **dict(arguments.layout or ())), (), tuple(x.shape), (1,), x.dtype)

    def example(self, problem, generator):
        import torch

        x, y = (torch.randint(-8, 8, (problem["n"],), generator=generator, device=generator.device) for _ in "xy")
        return Arguments((x.float(), y.float()), (), problem.variant)

    def expected(self, arguments):
        from fp4tune.accuracy import Expected

        exact = sum(tensor.double() for tensor in arguments.inputs)
        return Expected(exact, 0 * exact + 0.01)


def config(conduct, threads, spare=0):
    return {"kernel": "add", "conduct": conduct, "threads": threads, "spare": spare}


@contextlib.contextmanager
def registered(family=None):
    """For a while only: other tests draw their cases from the registry."""
    family = family or Toy()
    with mock.patch.dict(families._FAMILIES):
        families.register_family(family)
        yield family
