"""The text of one config of a user's kernel: the file with its constants filled in, and without its host functions."""

import re
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from fp4tune.codegen import cpp
from fp4tune.codegen.jinja import environment, read_template
from fp4tune.codegen.kernel import Config
from fp4tune.codegen.operands import Operand
from fp4tune.user_kernels import headers
from fp4tune.user_kernels.declarations import DeclaredLaunch, UserLaunch
from fp4tune.user_kernels.host_code import erased, host_functions
from fp4tune.user_kernels.scope import CUDA_TYPES, Scope
from fp4tune.user_kernels.tensor_maps import PARAMETER_BYTES, TensorMap

_NEEDS_TORCH = re.compile(r"\b(torch|at|c10)::")
_host_functions = lru_cache(16)(host_functions)


class _Argument(NamedTuple):
    """An argument of a launch, as the checks of its parameter see it."""

    text: str
    number: int | None
    operand: Operand | None  # if it is one of the operation's own
    kind: str  # "input", "output", "factor", "number" or "tensor map"


def filled_in(text: str, scope: Scope, config: Config, shaken: bool, nvcc: bool) -> str:
    """The user's code, with every line where it was. In a `shaken` one each launched function starts with a delay."""
    lookup = scope.lookup(config)
    edits = [(start, end, erased(text[start:end])) for start, end in _host_functions(scope.code, nvcc)]
    if nvcc:  # NVRTC is given empty headers in their place
        edits += [(start, end, "") for start, end in headers.unneeded_includes(text)]
        if _NEEDS_TORCH.search(scope.code):  # which is never there, so what is hidden from NVRTC is from nvcc too
            edits += [(*each.span(), "__CUDACC__") for each in re.finditer(r"\b__CUDACC_RTC__\b", scope.code)]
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
    before = [scope.declared.flags.preamble, headers.nvcc_prelude(scope.code) if nvcc else ""]
    return "".join([*before, read_template("user/delays.cuh") if shaken else "", *parts, text[at:]])


def parameter_checks(source: str, scope: Scope, launches: Sequence[tuple[DeclaredLaunch, UserLaunch]]) -> str:
    """Assertions that each function's parameters fit its launch's arguments."""

    def argument(launch: UserLaunch, text: str, value: int | str | TensorMap) -> _Argument:
        if isinstance(value, int):
            return _Argument(text, value, None, "number")
        if isinstance(value, TensorMap):
            return _Argument(text, None, None, "tensor map")
        signature = scope.contract.signature
        if value in signature.factors:
            return _Argument(text, None, None, "factor")
        is_written = value in (signature.output.name, "workspace") or (launch.packs and value in scope.contract.packed)
        return _Argument(text, None, scope.operands.get(value), "output" if is_written else "input")

    rows = []
    for declared, launch in launches:
        pairs = zip(declared.arguments, launch.arguments, strict=True)
        arguments = [argument(launch, each.text, value) for each, value in pairs]
        file, line = cpp.place(source, declared.offset)
        rows.append((f'#line {line} "{file}"', declared.function, launch.function, arguments))
    template = environment().get_template("user/checks.cu.j2")
    return template.render(launches=rows, CUDA_TYPES=CUDA_TYPES, MAP_BYTES=PARAMETER_BYTES)
