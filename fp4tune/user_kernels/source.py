"""The text of one config of a user's kernel: the file with its constants filled in, and without its host functions."""

from __future__ import annotations

from functools import lru_cache
from typing import TYPE_CHECKING, NamedTuple

from fp4tune.codegen import cpp
from fp4tune.codegen.jinja import environment, read_template
from fp4tune.codegen.kernel import Config
from fp4tune.codegen.operands import Operand
from fp4tune.codegen.problem import Problem
from fp4tune.codegen.target import Target
from fp4tune.user_kernels.host_code import erased, host_functions
from fp4tune.user_kernels.scope import CUDA_TYPES

if TYPE_CHECKING:
    from fp4tune.user_kernels.kernel import UserKernel

_host_functions = lru_cache(16)(host_functions)


class _Argument(NamedTuple):
    """An argument of a launch, as the checks of its parameter see it."""

    text: str
    number: int | None
    operand: Operand | None  # None for a number, a factor and the workspace
    kind: str  # "input", "output", "workspace", "factor" or "number"


def configured(kernel: UserKernel, problem: Problem, target: Target, config: Config, shaken: bool = False) -> str:
    """The user's code, with every line where it was. In a `shaken` one each launched function starts with a delay."""
    text, lookup = kernel.text, kernel.scope(problem, target).lookup(config)
    edits = [(start, end, erased(text[start:end])) for start, end in _host_functions(kernel.code)]
    for name, start, end, _ in kernel.declared.constants.values():
        formula = kernel.declared.formulas.get(name)
        value = formula.expression.value(lookup) if formula else config[name]
        if text[start:end] in ("true", "false") and value in (0, 1):
            value = "true" if value else "false"
        edits.append((start, end, f"({value})" if isinstance(value, int) and value < 0 else str(value)))
    functions = {launch.function.rpartition(":")[2] for launch in kernel.declared.launches} if shaken else ()
    edits += [(at, at, "FP4TUNE_DELAY_START;") for each in functions for _, at in cpp.definitions(kernel.code, each)]
    parts, at = [], 0
    for start, end, replacement in sorted(edits):
        if start >= at:  # a constant inside a host function has gone with it
            parts += [text[at:start], replacement]
            at = end
    return "".join([*parts, text[at:]])


def compiled_text(kernel: UserKernel, problem: Problem, target: Target, config: Config, shaken: bool = False) -> str:
    """What NVRTC gets: the code, and then assertions that each function's parameters fit its launch's arguments."""
    signature = kernel.scope(problem, target).signature
    operands = {each.name: each for each in (*signature.inputs, signature.output)}

    def argument(text: str, value: int | str) -> _Argument:
        if isinstance(value, int):
            return _Argument(text, value, None, "number")
        if value not in operands:
            return _Argument(text, None, None, "workspace" if value == "workspace" else "factor")
        return _Argument(text, None, operands[value], "output" if value == signature.output.name else "input")

    launches = [
        (
            '#line {1} "{0}"'.format(*cpp.place(kernel.text, declared.offset)),
            declared.function,
            launch.function,
            [argument(stated.text, value) for stated, value in zip(declared.arguments, launch.arguments, strict=True)],
        )
        for declared, launch in kernel.launches(problem, target, config)
    ]
    checks = environment().get_template("user/checks.cu.j2").render(launches=launches, CUDA_TYPES=CUDA_TYPES)
    delays = read_template("user/delays.cuh") if shaken else ""
    return f"{delays}{configured(kernel, problem, target, config, shaken)}\n{checks}"
