"""What the names in a user's declarations stand for, and whether the launches pass what the operation needs."""

import difflib
import re
from collections import defaultdict
from collections.abc import Mapping

from fp4tune.codegen import cpp
from fp4tune.codegen.kernel import Config
from fp4tune.codegen.problem import Problem
from fp4tune.codegen.registry import get_family
from fp4tune.codegen.target import Target
from fp4tune.user_kernels.declarations import Declarations, DeclaredLaunch, Stated
from fp4tune.user_kernels.expressions import SIZE_OF, Expression, Lookup, Value, parse

# CUDA's own names for the types that signatures and options name.
CUDA_TYPES = {"u8": "uint8_t", "u16": "uint16_t", "u32": "uint32_t", "u64": "uint64_t", "i64": "int64_t"}
CUDA_TYPES |= {"f16": "__half", "bf16": "__nv_bfloat16"}
DTYPES = {"float32": "float", "float16": "__half", "bfloat16": "__nv_bfloat16"}
_DEFINITION = re.compile(r"\b(?:constexpr\s[\w\s:]*?|using\s+)\b(\w+)\s*=([^;{}]+);")


def file_constants(code: str) -> dict[str, set[str]]:
    """The text of each definition of a `constexpr` variable, a type alias or a macro without parameters."""
    found = defaultdict(set)
    for name, value in (*_DEFINITION.findall(code), *cpp.macros(code)):
        if value.strip() and not re.match(r"\([\w\s,.]*\)\s*\S", value):
            found[name].add(" ".join(value.split()))
    return dict(found)


class Scope:
    """The names of one problem on one GPU. Making it raises ValueError if the declarations do not fit the problem."""

    def __init__(self, declared: Declarations, code: str, path: str, problem: Problem, target: Target) -> None:
        family = get_family(problem.family)
        if family.packed_weights:
            raise ValueError(
                f"{family.name} reads fp4tune's own packed weights, so it takes no kernel of yours: "
                "choose an operation on plain tensors, such as nvfp4-gemv, int4-gemv or nvfp4-dual-gemm"
            )
        self.declared, self.code, self._problem, self._in_file = declared, code, problem, file_constants(code)
        self.signature = signature = family.signature(problem)
        self.pointers = [*(each.name for each in signature.inputs), signature.output.name, "workspace"]
        self._given: dict[str, Value] = {"sms": target.sms, "arch": target.capability, **signature.integers}
        self._given |= {name: DTYPES.get(value, value) for name, value in problem.variant} | dict(problem.dims)
        self._words = {*SIZE_OF, *(value for knob in declared.knobs for value in knob.values)}
        self._words |= {value for option in family.options for value in option.values}
        self._derived: dict[str, Expression] = {}
        if not declared.launches:
            raise ValueError(f"{path} declares no launch. {self._usage('Add a line such as')}")
        for stated in declared.expressions():
            self._require_known(stated)
        for launch in declared.launches:
            self._check_arguments(launch)
        self._require_all_operands()

    def is_operand(self, argument: Stated) -> bool:
        """Whether an argument is one of a call's pointers or factors. Any other is known when the kernel is built."""
        return not argument.expression.operands and argument.expression.head in self.call_values

    @property
    def call_values(self) -> list[str]:
        return [*self.pointers, *self.signature.factors]

    def lookup(self, config: Config) -> Lookup:
        known: dict[str, Value] = {**self._given, **config}

        def value(name: str) -> Value:
            if name not in known:
                known[name] = self._derived[name].value(value) if name in self._derived else DTYPES.get(name, name)
            return known[name]

        return value

    def knows(self, expression: Expression) -> bool:
        try:
            self._resolve(expression, ())
        except ValueError:
            return False
        return True

    def _require_known(self, stated: Stated) -> None:
        try:
            self._resolve(stated.expression, ())
        except ValueError as error:
            raise ValueError(f"{stated.where}: {error}") from None

    def _resolve(self, expression: Expression, within: tuple[str, ...]) -> None:
        """Find the definition of each name in an expression. `within` are the names whose definitions led here."""
        for name in expression.names():
            if name in self._derived or name in self.declared.as_written:
                continue
            if name in within or len(within) > 40:
                raise ValueError(f"{name} is defined through itself")
            if (definition := self._definition(name)) is not None:
                self._resolve(definition, (*within, name))
                self._derived[name] = definition

    def _definition(self, name: str) -> Expression | None:
        """None for a name that stands for itself, or for a value of the problem."""
        if name in self._given:
            return None
        if name in self.declared.formulas:
            return self.declared.formulas[name].expression
        if name in self._words:
            return None
        if texts := self._in_file.get(name):
            if len(texts) > 1:
                raise ValueError(f"{name} has several definitions in the file: write the expression out")
            return parse(next(iter(texts)))
        if name.lower() in dict(self._problem.dims):
            return Expression(name.lower())
        if name in self.call_values:
            raise ValueError(f"{name} is known only at the time of a call, so it can be passed but not computed with")
        names = [*self.declared.constants, *self._given]
        meant = difflib.get_close_matches(name, [*names, *self.call_values, *self._in_file], 1)
        known = f"There are {', '.join(names)}, the file's constexprs, and as arguments {', '.join(self.call_values)}"
        raise ValueError(f"{name} is not known. {f'Did you mean {meant[0]}?' if meant else known}")

    def _check_arguments(self, launch: DeclaredLaunch) -> None:
        for argument in launch.arguments:
            if not self.is_operand(argument):
                self._require_known(argument)
            elif argument.expression.head == "workspace" and not self.declared.workspace:
                raise ValueError(f"{launch.where}: give the size of the workspace: // fp4tune workspace: BYTES")
        # The compiler checks the types. It cannot see that two pointers have changed places.
        (text, _), *others = cpp.definitions(self.code, launch.function.rpartition(":")[2])
        names = [(re.findall(r"\w+", each.partition("=")[0]) or [""])[-1] for each in cpp.split_list(text, "()<>")]
        passed = [each.text for each in launch.arguments]
        if others or "#" in text or "..." in text:
            return
        if len(names) != len(passed) and not {*re.findall(r"\w+", text)} & {*dict(cpp.macros(self.code))}:
            raise ValueError(
                f"{launch.where}: the launch passes {len(passed)} arguments ({', '.join(passed)}), "
                f"but {launch.function} has {len(names)} parameters ({', '.join(names)})"
            )
        for given, parameter in zip(passed, names, strict=False):
            if given != parameter and {given, parameter} <= {*names} & {*passed} & {*self.call_values}:
                raise ValueError(
                    f"{launch.where}: the launch passes {given} where {launch.function} takes {parameter}. "
                    f"Its parameters are {', '.join(names)}"
                )

    def _require_all_operands(self) -> None:
        launches = self.declared.launches
        passed = {each.expression.head for launch in launches for each in launch.arguments}
        if missing := [name for name in self.call_values if name not in passed and name != "workspace"]:
            usage = self._usage("A launch with all of them is")
            raise ValueError(f"{launches[-1].where}: no launch passes {' or '.join(missing)}. {usage}")

    def _usage(self, lead: str) -> str:
        signature, problem = self.signature, self._problem
        rows: Mapping[str, str] = {
            **{f"const {CUDA_TYPES.get(x.element, x.element)}* {x.name}": x.doc for x in signature.inputs},
            **{f"{CUDA_TYPES.get(x.element, x.element)}* {x.name}": x.doc for x in [signature.output]},
            **{f"float {name}": "a factor that the caller gives as a number" for name in signature.factors},
        }
        arguments = ", ".join(name for name in (*self.call_values, *dict(problem.dims)) if name != "workspace")
        width = max(map(len, rows))
        return "\n".join(
            [
                lead,
                f"  // fp4tune launch: my_kernel<<<grid, block>>>({arguments})",
                f"{problem.family} is {get_family(problem.family).summary}. Its operands are dense:",
                *(f"  {declaration:{width}}  {doc}" for declaration, doc in rows.items()),
            ]
        )
