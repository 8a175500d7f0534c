"""The text of one config of a user's kernel: the file with its constants filled in, and without its host functions."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from fp4tune.codegen import cpp
from fp4tune.codegen.jinja import environment, read_template
from fp4tune.codegen.kernel import Config
from fp4tune.codegen.operands import Operand
from fp4tune.user_kernels.declarations import DeclaredLaunch, UserLaunch
from fp4tune.user_kernels.host_code import erased, host_functions
from fp4tune.user_kernels.scope import CUDA_TYPES, Scope

_host_functions = lru_cache(16)(host_functions)


class _Argument(NamedTuple):
    """An argument of a launch, as the checks of its parameter see it."""

    text: str
    number: int | None
    operand: Operand | None  # None for a number, a factor and the workspace
    kind: str  # "input", "output", "workspace", "factor" or "number"


def filled_in(text: str, scope: Scope, config: Config, shaken: bool) -> str:
    """The user's code, with every line where it was. In a `shaken` one each launched function starts with a delay."""
    lookup = scope.lookup(config)
    edits = [(start, end, erased(text[start:end])) for start, end in _host_functions(scope.code)]
    for name, start, end, _ in scope.declared.constants.values():
        formula = scope.declared.formulas.get(name)
        value = formula.expression.value(lookup) if formula else config[name]
        if text[start:end] in ("true", "false") and value in (0, 1):
            value = "true" if value else "false"
        edits.append((start, end, f"({value})" if isinstance(value, int) and value < 0 else str(value)))
    functions = {launch.function.rpartition(":")[2] for launch in scope.declared.launches} if shaken else ()
    edits += [(at, at, "FP4TUNE_DELAY_START;") for each in functions for _, at in cpp.definitions(scope.code, each)]
    parts, at = [], 0
    for start, end, replacement in sorted(edits):
        if start >= at:  # a constant inside a host function has gone with it
            parts += [text[at:start], replacement]
            at = end
    return "".join([read_template("user/delays.cuh") if shaken else "", *parts, text[at:]])


def parameter_checks(source: str, scope: Scope, launches: Sequence[tuple[DeclaredLaunch, UserLaunch]]) -> str:
    """Assertions that each function's parameters fit its launch's arguments."""
    signature = scope.signature
    operands = {each.name: each for each in (*signature.inputs, signature.output)}

    def argument(text: str, value: int | str) -> _Argument:
        if isinstance(value, int):
            return _Argument(text, value, None, "number")
        if value not in operands:
            return _Argument(text, None, None, "workspace" if value == "workspace" else "factor")
        return _Argument(text, None, operands[value], "output" if value == signature.output.name else "input")

    rows = [
        (
            '#line {1} "{0}"'.format(*cpp.place(source, declared.offset)),
            declared.function,
            launch.function,
            [argument(stated.text, value) for stated, value in zip(declared.arguments, launch.arguments, strict=True)],
        )
        for declared, launch in launches
    ]
    return environment().get_template("user/checks.cu.j2").render(launches=rows, CUDA_TYPES=CUDA_TYPES)
