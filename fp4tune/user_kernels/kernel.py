"""A user's CUDA file as a kernel: its identity, its legal configs and its launches."""

import hashlib
import math
import os
import re
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

from fp4tune.codegen import cpp
from fp4tune.codegen.kernel import CarriedName, Config, TemplateKernel
from fp4tune.codegen.operands import Operand
from fp4tune.codegen.problem import Problem
from fp4tune.codegen.registry import get_family
from fp4tune.codegen.target import Target
from fp4tune.errors import warn_once
from fp4tune.paths import user_path
from fp4tune.user_kernels import headers
from fp4tune.user_kernels.contract import Contract
from fp4tune.user_kernels.declarations import DeclaredLaunch, UserLaunch, UserSchedule, read_declarations
from fp4tune.user_kernels.expressions import Lookup, Stated, Value, parse
from fp4tune.user_kernels.reading import plain_name, read_whole
from fp4tune.user_kernels.scope import Scope
from fp4tune.user_kernels.tensor_maps import TensorMap

MOST_CONFIGS = 100_000
_WIDEST_LOAD = 32  # bytes, on Blackwell


def alignment_of(operand: Operand) -> int:
    """What a user's kernel may count on. It was checked on aligned tensors, and may use loads of any width."""
    return max(operand.alignment, min(_WIDEST_LOAD, 1 << max(operand.nbytes, 1).bit_length() - 1))


def digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


class UserKernel(TemplateKernel):
    """Its name is that of its file, `@`, and a hash of its text. So any edit makes another kernel."""

    def __init__(self, file: str, text: str, folder: str = "") -> None:
        """`text` has the user's includes pasted in. `folder` is where the file was, for messages only."""
        self.file, self.text, self.folder = file, text, folder
        self.name = CarriedName(f"{file}@{digest(text)}", self)
        self.declared, self.code = read_declarations(text, folder), cpp.masked(text)
        self.knobs = tuple(self.declared.knobs)
        self._scopes: dict[tuple[Problem, Target], Scope] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return parsed, (self.file, self.text, self.folder)

    @property
    def path(self) -> str:
        return os.path.normpath(os.path.join(self.folder, self.file))

    @property
    def files(self) -> list[Path]:
        """Those that its text was read from."""
        return [Path(self.folder, name) for name in re.findall(r'(?m)^#line 1 "(.*)"$', self.text)]

    def scope(self, problem: Problem, target: Target) -> Scope:
        if (problem, target) not in self._scopes:
            self._scopes[problem, target] = Scope(self.declared, self.code, self.path, problem, target)
        return self._scopes[problem, target]

    def illegal(self, problem: Problem, target: Target, config: Config) -> str | None:
        try:
            lookup = self.scope(problem, target).lookup(config)
            for requirement in self.declared.requirements:
                if not requirement.number(lookup):
                    return f"{requirement.where}: `{requirement.text}` is false"
            for formula in self.declared.formulas.values():
                formula.value(lookup)
            self.schedule(problem, target, config)
        except ValueError as error:
            return str(error)
        except RecursionError:
            return f"the expressions of {self.path} are nested too deeply"
        return None

    def wasteful(self, problem: Problem, target: Target, config: Config) -> str | None:
        """This keeps a winner from serving, or being tried on, the shapes near its own."""
        return "a user's kernel serves only the shape that it was checked on"

    def contract(self, problem: Problem, target: Target) -> Contract:
        return self.scope(problem, target).contract

    def unserved(self, problem: Problem, target: Target) -> str | None:
        """Why the dispatcher can never launch this kernel, which is then only timed and exported."""
        return self.contract(problem, target).unserved

    def schedule(self, problem: Problem, target: Target, config: Config) -> UserSchedule:
        """The launches whose grids are not empty."""
        launches = tuple(launch for _, launch in self.launches(problem, target, config))
        if all(launch.packs for launch in launches):
            first = next(each for each in self.declared.launches if not each.packs)
            raise ValueError(f"{first.where}: the grid has no blocks")
        scope = self.scope(problem, target)
        sizes = scope.sizes(scope.lookup(config))
        return UserSchedule(launches, sizes["workspace"], tuple(sizes[name] for name in self.declared.packed))

    def configured(
        self, problem: Problem, target: Target, config: Config, shaken: bool = False, nvcc: bool = False
    ) -> str:
        """The file with a config's constants, for NVRTC or nvcc. A `shaken` one has the delays that make races show."""
        from fp4tune.user_kernels.source import filled_in  # late, as choosing a config needs no Jinja

        return filled_in(self.text, self.scope(problem, target), config, shaken, nvcc)

    def whole_source(
        self, problem: Problem, target: Target, config: Config, shaken: bool = False, nvcc: bool = False
    ) -> str:
        from fp4tune.user_kernels.source import parameter_checks

        checks = parameter_checks(self.text, self.scope(problem, target), self.launches(problem, target, config))
        return f"{self.configured(problem, target, config, shaken, nvcc)}\n{checks}"

    def launches(self, problem: Problem, target: Target, config: Config) -> list[tuple[DeclaredLaunch, UserLaunch]]:
        scope = self.scope(problem, target)
        lookup, found = scope.lookup(config), []

        def argument(given: Stated) -> int | str | TensorMap:
            if tensor := scope.tensor_map(given):
                return tensor.evaluated(lookup, scope.sizes(lookup)[tensor.operand])
            return given.expression.head if scope.is_operand(given) else given.number(lookup)

        for declared in self.declared.launches:
            gx, gy, gz = (size.number(lookup, least=0) for size in declared.grid)
            if not gx * gy * gz:
                continue
            x, y, z = (size.number(lookup, least=1) for size in declared.block)
            if z > 64:
                raise ValueError(f"{declared.where}: a block would have {z} threads along z, and the limit is 64")
            if not target.has("tma") and any(map(scope.tensor_map, declared.arguments)):
                raise ValueError(f"{declared.where}: {target.arch} has no TMA")
            template = ", ".join(_template_argument(each, scope, lookup) for each in declared.template_arguments)
            launch = UserLaunch(
                f"{declared.function}<{template}>" if template else declared.function,
                (gx, gy, gz),
                x * y * z,
                declared.shared_bytes.number(lookup, least=0),
                overlap=declared.pdl and target.has("pdl"),
                block=(x, y, z),
                arguments=tuple(map(argument, declared.arguments)),
                packs=declared.packs,
            )
            found.append((declared, launch))
        return found

    def space(self, problem: Problem, target: Target) -> list[Config]:
        """The legal configs. First comes the one in the file or, if that is illegal, the nearest to it.

        Raises ValueError if the declarations do not fit the problem, or allow no config.
        """
        self.scope(problem, target)
        if (count := math.prod(len(knob.values) for knob in self.knobs)) > MOST_CONFIGS:
            raise ValueError(f"the knobs of {self.path} have {count} combinations, and the limit is {MOST_CONFIGS}")
        family, legal, reasons = get_family(problem.family), [], Counter[str]()
        for config in self.configs(problem, target):
            if reason := family.illegal(problem, target, config):
                reasons[reason] += 1
            else:
                legal.append(config)
        if not legal:
            causes = "".join(f"\n  {reason} ({n} of {count})" for reason, n in reasons.most_common(5))
            raise ValueError(f"no config of {self.path} is legal for {problem} on {target.arch}:{causes}")
        written = self.declared.as_written.items()
        first = max(legal, key=lambda config: sum(config[name] == value for name, value in written))
        return [first, *(config for config in legal if config is not first)]


def _template_argument(text: str, scope: Scope, lookup: Lookup) -> str:
    """Its value, if it is an expression of known names. Anything else, such as a type, is left to the compiler."""
    try:
        expression = _parsed_expression(text)
    except ValueError:
        return text
    value: Value = expression.value(lookup) if scope.knows(expression) else text
    return str(value)


_parsed_expression = lru_cache(256)(parse)


@lru_cache(64)
def parsed(file: str, text: str, folder: str = "") -> UserKernel:
    return UserKernel(file, text, folder)


def read_kernel(path: str | os.PathLike[str], include_dirs: Sequence[str | os.PathLike[str]] = ()) -> UserKernel:
    """Raises ValueError if the file cannot be read, or a declaration is malformed or in doubt.

    A stored kernel is not refused for a doubt: it cannot be edited, and only a config that passes the check serves.
    """
    file: Path = user_path(path)
    kernel = parsed(plain_name(file.name), read_whole(file, list(map(user_path, include_dirs))), str(file.parent))
    if kernel.declared.doubts:
        raise ValueError(kernel.declared.doubts[0])
    for name in headers.left_out(kernel.text, '"'):
        warn_once(f"{name} was not found, and is left out as host code. If {file.name} needs it, use --include")
    return kernel


def user_kernel(config: Config) -> UserKernel | None:
    """The kernel of a config, if it is a user's."""
    name = config.get("kernel")
    return name.kernel if isinstance(name, CarriedName) and isinstance(name.kernel, UserKernel) else None
