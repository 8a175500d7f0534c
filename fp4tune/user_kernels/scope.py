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
from fp4tune.families.packed import layout_of
from fp4tune.user_kernels.contract import (
    SWIZZLED,
    Contract,
    contract_of,
    plain_signature,
    signed_scales,
    swizzled_scales,
)
from fp4tune.user_kernels.declarations import Declarations, DeclaredLaunch
from fp4tune.user_kernels.expressions import SIZE_OF, Expression, Lookup, Stated, Value, parse
from fp4tune.user_kernels.tensor_maps import DeclaredMap

# CUDA's own names for the types that signatures and options name.
CUDA_TYPES = {"u8": "uint8_t", "u16": "uint16_t", "u32": "uint32_t", "u64": "uint64_t", "i64": "int64_t"}
CUDA_TYPES |= {"f16": "__half", "bf16": "__nv_bfloat16"}
DTYPES = {"float32": "float", "float16": "__half", "bfloat16": "__nv_bfloat16"}
_RESERVED = ("workspace", "stream", "op", "kernels", "made", "expected", "error")  # an export uses these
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
        family, signature = get_family(problem.family), plain_signature(problem)
        self.declared, self.code, self._problem, self._plain = declared, code, problem, signature
        self._in_file = file_constants(code) | file_constants(declared.flags.preamble)
        self._swizzled = swizzled_scales(problem)
        self.operands = {each.name: each for each in (*signature.inputs, *self._swizzled.values(), signature.output)}
        self.call_values = [*self.operands, "workspace", *declared.packed, *signature.factors]
        self._given: dict[str, Value] = {"sms": target.sms, "arch": target.capability, **signature.integers}
        self._given |= {name: DTYPES.get(value, value) for name, value in problem.variant} | dict(problem.dims)
        if family.packed_weights:
            self._given["group_size"] = layout_of(problem).group_size or problem["k"]
            del self._given["zero_points"]  # that is the name of an operand
        self._words = {*SIZE_OF, *(value for knob in declared.knobs for value in knob.values)}
        self._words |= {value for option in family.options for value in option.values}
        self._derived: dict[str, Expression] = {}
        if all(launch.packs for launch in declared.launches):
            raise ValueError(f"{path} declares no launch. {self._usage('Add a line such as')}")
        for stated in declared.expressions():
            self._require_known(stated)
        self._check_own_operands()
        for launch in declared.launches:
            self._check_arguments(launch)
        self.contract = self._contract()

    def is_operand(self, argument: Stated) -> bool:
        """Whether an argument is one of a call's pointers or factors. Any other is known when the kernel is built."""
        return not argument.expression.operands and argument.expression.head in self.call_values

    def tensor_map(self, argument: Stated) -> DeclaredMap | None:
        return None if argument.expression.operands else self.declared.tensor_maps.get(argument.expression.head)

    def sizes(self, lookup: Lookup) -> dict[str, int]:
        """The bytes behind each pointer."""
        workspace = self.declared.workspace
        return (
            {name: each.nbytes for name, each in self.operands.items()}
            | {name: each.number(lookup, least=1) for name, each in self.declared.packed.items()}
            | {"workspace": workspace.number(lookup, least=0) if workspace else 0}
        )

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
        if name in self.call_values or name in self.declared.tensor_maps:
            raise ValueError(f"{name} is known only at the time of a call, so it can be passed but not computed with")
        names = [*self.declared.constants, *self._given]
        meant = difflib.get_close_matches(name, [*names, *self.call_values, *self._in_file], 1)
        known = f"There are {', '.join(names)}, the file's constexprs, and as arguments {', '.join(self.call_values)}"
        raise ValueError(f"{name} is not known. {f'Did you mean {meant[0]}?' if meant else known}")

    def _check_own_operands(self) -> None:
        declared = self.declared
        places = {name: each.element.where for name, each in declared.tensor_maps.items()}
        taken = {*self.operands, *self._plain.factors, *self._given, *declared.constants, *_RESERVED}
        for name, where in (places | {name: each.where for name, each in declared.packed.items()}).items():
            if name in taken or name.endswith(SWIZZLED):
                raise ValueError(f"{where}: {name} already means something else: choose another name")
        required = [name for name, each in self.operands.items() if not each.optional]
        pointers = [*required, *declared.packed, *["workspace"] * bool(declared.workspace)]
        for name, each in declared.tensor_maps.items():
            if each.operand not in pointers:
                raise ValueError(
                    f"{places[name]}: a TMA descriptor can be over {', '.join(pointers)}, not {each.operand}"
                )
        if declared.unsigned and self._problem.family != "linear" and not signed_scales(self._problem):
            raise ValueError(f"{declared.unsigned}: fp4tune does not know the scales of {self._problem.family}")

    def _passed(self, launch: DeclaredLaunch) -> set[str]:
        """The pointers and factors that a launch gets, be it through a TMA descriptor."""
        mapped = {each.operand for each in map(self.tensor_map, launch.arguments) if each}
        return mapped | {each.expression.head for each in launch.arguments if self.is_operand(each)}

    def _check_arguments(self, launch: DeclaredLaunch) -> None:
        for argument in launch.arguments:
            if not self.is_operand(argument) and not self.tensor_map(argument):
                self._require_known(argument)
            elif argument.expression.head == "workspace" and not self.declared.workspace:
                raise ValueError(f"{launch.where}: give the size of the workspace: // fp4tune workspace: BYTES")
        weights = [*(name for name, each in self.operands.items() if each.cold), *self.declared.packed]
        if launch.packs and (foreign := sorted(self._passed(launch) - {*weights})):
            raise ValueError(f"{launch.where}: a launch that packs takes only {', '.join(weights)}, not {foreign[0]}")
        # The compiler checks the types. It cannot see that two pointers have changed places.
        (text, _), *others = cpp.definitions(self.code, launch.function.rpartition(":")[2])
        parameters = cpp.split_list(text, "()<>")
        names = [(re.findall(r"\w+", each.partition("=")[0]) or [""])[-1] for each in parameters]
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
        for argument, parameter in zip(launch.arguments, parameters, strict=False):
            if self.tensor_map(argument) and "grid_constant" not in parameter.lower():
                raise ValueError(
                    f"{launch.where}: {argument.text} is a TMA descriptor, so `{parameter}` must take it by value, "
                    "as in `const __grid_constant__ CUtensorMap map`"
                )

    def _contract(self) -> Contract:
        declared, last = self.declared, self.declared.launches[-1].where
        launched, packing = (
            {name for each in declared.launches if each.packs == packs for name in self._passed(each)}
            for packs in (False, True)
        )
        passed = launched | packing
        passed |= {name for name, each in self._swizzled.items() if each.name in passed}
        required = [each.name for each in (*self._plain.inputs, self._plain.output) if not each.optional]
        if missing := [name for name in required if name not in passed]:
            usage = self._usage("A launch with all of them is")
            raise ValueError(f"{last}: no launch passes {' or '.join(missing)}. {usage}")
        for name, size in declared.packed.items():
            if name not in launched & packing:
                raise ValueError(f"{size.where}: both a `fp4tune pack` and a `fp4tune launch` must pass {name}")
        if any(each.packs for each in declared.launches) and not declared.packed:
            raise ValueError(f"{last}: name what the packing writes, as in `// fp4tune packed: qweight = BYTES`")
        return contract_of(self._problem, launched, packing, tuple(declared.packed), bool(declared.unsigned))

    def _usage(self, lead: str) -> str:
        signature, problem = self._plain, self._problem
        inputs = (*signature.inputs, *self._swizzled.values())
        rows: Mapping[str, str] = {
            **{f"const {CUDA_TYPES.get(x.element, x.element)}* {x.name}": x.doc for x in inputs},
            **{f"{CUDA_TYPES.get(x.element, x.element)}* {x.name}": x.doc for x in [signature.output]},
            **{f"float {name}": "a factor that the caller gives as a number" for name in signature.factors},
        }
        pointers = (each.name for each in (*signature.inputs, signature.output))
        arguments = ", ".join((*pointers, *signature.factors, *dict(problem.dims)))
        width = max(map(len, rows))
        return "\n".join(
            [
                lead,
                f"  // fp4tune launch: my_kernel<<<grid, block>>>({arguments})",
                f"{problem.family} is {get_family(problem.family).summary}. Its operands are dense:",
                *(f"  {declaration:{width}}  {doc}" for declaration, doc in rows.items()),
            ]
        )
