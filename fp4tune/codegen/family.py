"""The description of an operation. The search, the store and the dispatcher work from this, and name no family."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from types import MappingProxyType

from fp4tune.accuracy import Expected
from fp4tune.codegen.cost import ModelledKernel
from fp4tune.codegen.kernel import CarriedName, Config, Kernel, Setting, TemplateKernel
from fp4tune.codegen.operands import Arguments, Binding, Signature
from fp4tune.codegen.problem import Problem, Shape, parse_shape
from fp4tune.codegen.target import Target
from fp4tune.lazy_torch import Tensor, torch

_SPELLINGS = {"fp32": "float32", "float": "float32", "fp16": "float16", "half": "float16", "bf16": "bfloat16"}
_SPELLINGS |= {"true": "yes", "false": "no", "-1": "row"}  # as `quantize` takes them
_MOST_BYTES = 1 << 40
_GRID_LIMITS = (2**31 - 1, 65535, 65535)


class Option(Setting):
    """One axis of a family's variants, such as a dtype. Its values are strings, and the first is the default."""


class Family(ABC):
    """One operation. This interface is provisional.

    Only the methods that handle tensors may import torch, so that listing families stays quick.
    """

    name: str
    summary: str  # the operation, in a line
    dimensions: Mapping[str, int | None] = MappingProxyType({})  # each dimension's default size, or None
    options: tuple[Option, ...] = ()
    kernels: tuple[Kernel, ...]
    serves_neighbours = True  # without a cost model, whether the winner of a nearby shape replaces the default
    export_folder: str = "export"  # where its export templates are: under fp4tune/templates, or an absolute path
    packed_weights = False  # if its weights are in fp4tune's own layout, `search --kernel` refuses all but linear

    # Every family defines these.

    @abstractmethod
    def validate(self, problem: Problem) -> Problem:
        """Raise ValueError if the formats cannot hold this problem. Return the problem that it is tuned as."""

    @abstractmethod
    def signature(self, problem: Problem) -> Signature: ...

    @abstractmethod
    def flops(self, problem: Problem) -> int: ...

    @abstractmethod
    def bind(self, arguments: Arguments, out: Tensor | None) -> Binding:
        """Check a call's shapes, strides and dtypes, raising ValueError or TypeError with the operand's name."""

    @abstractmethod
    def example(self, problem: Problem, generator: torch.Generator) -> Arguments:
        """Random operands over all codes and signs, on the generator's device, with a finite result."""

    @abstractmethod
    def expected(self, arguments: Arguments) -> Expected:
        """The result in float64, shaped as the output is, with the error that accumulation may add."""

    # A family may override these.

    def default(self, problem: Problem, target: Target) -> Config:
        """A fast legal config of a template, chosen without measuring. A family without cost models must define it."""
        for _, config in self.ranked(problem, target):
            return config
        raise ValueError(f"{problem} has no default on {target.arch}: no cost model's shortlist has a legal config")

    def reference(self, arguments: Arguments) -> Tensor:
        """The result in float64. This is what CPU tensors get."""
        return self.expected(arguments).exact

    def template_values(self, problem: Problem) -> Mapping[str, object]:
        """What the family's templates see, besides the problem, the config and the schedule."""
        return {}

    def read_bytes(self, problem: Problem) -> int:
        """The bytes that a typical call must read, whichever kernel serves it."""
        return self.operand_bytes(problem)

    def timed_calls(self, problem: Problem, example: Arguments, generator: torch.Generator) -> Sequence[Arguments]:
        """The calls that timing cycles through, for an operation whose time depends on its inputs' values.

        A candidate is checked on each. They have the shapes and strides of `example`, and share its cold tensors.
        """
        return [example]

    def bytes_read(self, problem: Problem, calls: Sequence[Arguments]) -> int:
        """The bytes that some of the timed calls read together. A byte that several of them read counts once."""
        return self.read_bytes(problem)

    # The rest follows from those.

    def operand_bytes(self, problem: Problem) -> int:
        """The memory that the required inputs take."""
        return sum(operand.nbytes for operand in self.signature(problem).inputs if not operand.optional)

    def problem(self, shape: Shape, **variant: object) -> Problem:
        """A valid problem from what a user typed. An option that is None takes its default."""
        known = {option.name: option for option in self.options}
        chosen = {name: option.values[0] for name, option in known.items()}
        for name, given in variant.items():
            if given is None:
                continue
            if name not in known:
                raise ValueError(f"{self.name} has no option {name!r}: it has {', '.join(known) or 'none'}")
            option = known[name]
            if (value := _meant(str(given), (*option.values, *option.retired))) is None:
                raise ValueError(f"{name} of {self.name} must be {' or '.join(option.values)}, not {given!r}")
            chosen[name] = option.retired.get(value, value)
        sizes = parse_shape(shape, self.dimensions)
        problem = self.validate(Problem(self.name, tuple(sizes.items()), tuple(chosen.items())))
        if (nbytes := self.operand_bytes(problem) + self.signature(problem).output.nbytes) > _MOST_BYTES:
            raise ValueError(f"{problem} is too large for any GPU: its operands take {nbytes / 2**30:.0f} GiB")
        return problem

    def kernel(self, config: Config) -> Kernel:
        if isinstance(name := config["kernel"], CarriedName):
            return name.kernel
        return next(kernel for kernel in self.kernels if kernel.name == config["kernel"])

    def illegal(self, problem: Problem, target: Target, config: Config) -> str | None:
        """Why a config cannot run, or None. The config may come from a store, and so hold anything."""
        name = config.get("kernel")
        if not isinstance(name, CarriedName) and not any(kernel.name == name for kernel in self.kernels):
            return f"{self.name} has no kernel {name!r}"
        kernel = self.kernel(config)
        if odd := set(config) ^ {"kernel", *(knob.name for knob in kernel.knobs)}:
            return f"the knobs differ from those of {kernel.name} in {', '.join(sorted(odd))}"
        for knob in kernel.knobs:
            value = config[knob.name]
            if type(value) is not type(knob.values[0]) or value not in knob.values:
                return f"{knob.name} must be one of {knob.values}, not {value!r}"
        return _cannot_run(kernel, problem, target, config)

    def estimate(self, problem: Problem, target: Target, config: Config) -> float | None:
        """The microseconds that a legal config should take, or None if its kernel has no cost model."""
        kernel = self.kernel(config)
        return kernel.estimate(problem, target, config) if isinstance(kernel, ModelledKernel) else None

    def ranked(self, problem: Problem, target: Target) -> Iterator[tuple[float, Config]]:
        """The legal configs on the cost models' shortlists, each with its estimate, fastest first."""
        rated = [
            (kernel.estimate(problem, target, config), config)
            for kernel in self.kernels
            if isinstance(kernel, ModelledKernel) and kernel.compute == problem.compute
            for config in kernel.shortlist(problem, target)
        ]
        rated.sort(key=lambda pair: pair[0])
        return (pair for pair in rated if not self.illegal(problem, target, pair[1]))

    def space(self, problem: Problem, target: Target) -> list[Config]:
        """Every config that is legal and worth a trial, in a fixed order. The default comes first."""
        default = self.default(problem, target)
        space = [default]
        for kernel in (each for each in self.kernels if each.compute == problem.compute):
            for config in kernel.configs(problem, target):
                if config == default or kernel.wasteful(problem, target, config):
                    continue
                if not _cannot_run(kernel, problem, target, config):
                    space.append(config)
        return space


def _meant(text: str, values: tuple[str, ...]) -> str | None:
    """The value that `text` names: exactly if it can, or else in any case, with - for _ and aliases such as bf16."""

    def plain(word: str) -> str:
        word = word.strip().lower().removeprefix("torch.")
        return _SPELLINGS.get(word, word).replace("-", "_")

    return text if text in values else next((value for value in values if plain(value) == plain(text)), None)


def _cannot_run(kernel: Kernel, problem: Problem, target: Target, config: Config) -> str | None:
    if kernel.compute != problem.compute:
        return f"{kernel.name} is a kernel for compute={kernel.compute}"
    if reason := kernel.illegal(problem, target, config):
        return reason
    for launch in kernel.schedule(problem, target, config).launches if isinstance(kernel, TemplateKernel) else ():
        if launch.threads > 1024:
            return f"a block would have {launch.threads} threads, and the limit is 1024"
        if launch.shared_bytes > target.shared_bytes:
            return f"a block would need {launch.shared_bytes} bytes of shared memory, more than {target.arch} has"
        if any(size > limit for size, limit in zip(launch.grid, _GRID_LIMITS, strict=True)):
            return f"the grid {launch.grid} is too large"
    return None
