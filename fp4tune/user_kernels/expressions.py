"""The integer expressions of C++ that declarations use. Nothing is passed to `eval`: a store may come from anyone."""

import operator
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

Value = int | str  # a string is a word, such as the name of a type
Lookup = Callable[[str], Value]

_TOKEN = re.compile(r"\d[\w.']*|[A-Za-z_]\w*(?:::\w+)*|<<|>>|[<>=!]=|&&|\|\||\S")
_INTEGER = re.compile(r"(0x[0-9a-f]+|0b[01]+|0[0-7]*|[1-9]\d*)(?:u|l|ul|lu|ll|ull|llu)?")
_MOST_TOKENS = 400
_SIZES = {
    1: "char int8_t uint8_t __nv_fp8_e4m3",
    2: "short int16_t uint16_t half __half __nv_bfloat16 nv_bfloat16 float16 bfloat16",
    4: "int unsigned int32_t uint32_t float float32 half2 __half2 __nv_bfloat162",
    8: "int64_t uint64_t size_t double int2 uint2 float2",
    16: "int4 uint4 float4",
}
SIZE_OF = {name: size for size, names in _SIZES.items() for name in names.split()}


def _quotient(a: int, b: int) -> int:
    """C++ rounds towards zero."""
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


def _shifted(a: int, b: int, shift: Callable[[int, int], int]) -> int:
    if not 0 <= b < 64:
        raise ValueError(f"it shifts by {b}")
    return shift(a, b)


# From the operators that bind least to those that bind most.
_LEVELS = ("||", "&&", "|", "^", "&", "== !=", "< <= > >=", "<< >>", "+ -", "* / %")
_PRECEDENCE = {symbol: level for level, symbols in enumerate(_LEVELS) for symbol in symbols.split()}
_FUNCTIONS = {"ceil_div": 2, "min": 2, "max": 2, "sizeof": 1}
_OPERATIONS: dict[str, Callable[..., int]] = {
    "|": operator.or_,
    "^": operator.xor,
    "&": operator.and_,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "<<": lambda a, b: _shifted(a, b, operator.lshift),
    ">>": lambda a, b: _shifted(a, b, operator.rshift),
    "+": lambda a, b=0: a + b,
    "-": lambda a, b=None: -a if b is None else a - b,
    "*": operator.mul,
    "/": _quotient,
    "%": lambda a, b: a - b * _quotient(a, b),
    "!": operator.not_,
    "~": operator.invert,
    "ceil_div": lambda a, b: -(-a // b),
    "min": min,
    "max": max,
}


def literal(text: str) -> int | None:
    """The value of an integer or a truth value as C++ writes it, or None for any other text."""
    if text in ("false", "true"):
        return int(text == "true")
    if not (match := _INTEGER.fullmatch(text.lower().replace("'", "").removeprefix("-"))) or len(text) > 70:
        return None
    value = int(match[1], 8 if re.match(r"0\d", match[1]) else 0)
    return -value if text.startswith("-") else value


class Expression(NamedTuple):
    """A tree: an operator or a function with its operands or, if it has none, a number or a name."""

    head: Any
    operands: tuple["Expression", ...] = ()

    def names(self) -> Iterator[str]:
        if not self.operands and isinstance(self.head, str):
            yield self.head
        for operand in self.operands:
            yield from operand.names()

    def value(self, lookup: Lookup) -> Value:
        head, operands = self
        if not operands:
            return lookup(head) if isinstance(head, str) else int(head)
        if head == "?":
            return operands[1 if operands[0].number(lookup) else 2].value(lookup)
        if head in ("&&", "||"):
            return int((all if head == "&&" else any)(each.number(lookup) for each in operands))
        if head in ("==", "!="):
            return int((operands[0].value(lookup) == operands[1].value(lookup)) == (head == "=="))
        if head == "sizeof":
            if (name := operands[0].value(lookup)) not in SIZE_OF:
                raise ValueError(f"the size of {name} is not known: write it as a number")
            return SIZE_OF[str(name)]
        try:
            result = int(_OPERATIONS[head](*(each.number(lookup) for each in operands)))
        except ZeroDivisionError:
            raise ValueError("it divides by zero") from None
        if not -(1 << 63) <= result < 1 << 63:
            raise ValueError("it overflows 64 bits")
        return result

    def number(self, lookup: Lookup) -> int:
        if isinstance(value := self.value(lookup), str):
            raise ValueError(f"{value} is not a number")
        return value


class Stated(NamedTuple):
    """An expression, with its text and its place for messages."""

    expression: Expression
    text: str
    where: str

    def value(self, lookup: Lookup) -> Value:
        try:
            return self.expression.value(lookup)
        except ValueError as error:
            raise ValueError(f"{self.where}: `{self.text}` has no value: {error}") from None

    def number(self, lookup: Lookup, least: int | None = None) -> int:
        if isinstance(value := self.value(lookup), str):
            raise ValueError(f"{self.where}: `{self.text}` has no value: {value} is not a number")
        if least is not None and value < least:
            raise ValueError(f"{self.where}: `{self.text}` is less than {least}")
        return value


def stated(text: str, where: str) -> Stated:
    return Stated(parse(text.removesuffix(";")), text, where)


def parse(text: str) -> Expression:
    parser = _Parser(text)
    try:
        expression = parser.conditional()
        parser.expect("")
    except (ValueError, RecursionError) as error:
        cause = "it is nested too deeply" if isinstance(error, RecursionError) else error
        raise ValueError(f"cannot read `{text.strip()[:200]}`: {cause}") from None
    return expression


class _Parser:
    def __init__(self, text: str) -> None:
        self._tokens = ["", *reversed(_TOKEN.findall(text))]  # the next one is last, and "" is the end

    def _take(self, token: str) -> bool:
        if taken := self._tokens[-1] == token:
            self._tokens.pop()
        return taken

    def expect(self, token: str) -> None:
        if not self._take(token):
            found = self._tokens[-1]
            cure = {"and": "&&", "or": "||", "=": "=="}.get(found)
            missing = f"`{token}` is missing" if token and not found else f"`{found}` is unexpected"
            raise ValueError(f"write {cure} for `{found}`" if cure else missing)

    def conditional(self) -> Expression:
        if len(self._tokens) > _MOST_TOKENS:
            raise ValueError(f"it has more than {_MOST_TOKENS} tokens")
        condition = self._binary(0)
        if not self._take("?"):
            return condition
        chosen = self.conditional()
        self.expect(":")
        return Expression("?", (condition, chosen, self.conditional()))

    def _binary(self, least: int) -> Expression:
        left = self._unary()
        while (level := _PRECEDENCE.get(self._tokens[-1], -1)) >= least:
            left = Expression(self._tokens.pop(), (left, self._binary(level + 1)))
            if level == _PRECEDENCE["<"] == _PRECEDENCE.get(self._tokens[-1]):
                raise ValueError("comparisons do not chain in C++: join them with &&")
        return left

    def _unary(self) -> Expression:
        if not self._tokens[-1]:
            raise ValueError("it ends too early")
        token = self._tokens.pop()
        if token in ("+", "-", "!", "~"):
            return Expression(token, (self._unary(),))
        if token == "(":
            inner = self.conditional()
            self.expect(")")
            return inner
        if (number := literal(token)) is not None:
            return Expression(number)
        if not re.match(r"[A-Za-z_]", token):
            raise ValueError(f"{token} is not a whole number" if token[0].isdigit() else f"`{token}` is unexpected")
        return self._call(token) if self._take("(") else Expression(token)

    def _call(self, function: str) -> Expression:
        if function not in _FUNCTIONS:
            raise ValueError(f"{function} is not one of the functions {', '.join(_FUNCTIONS)}")
        operands = [self.conditional()]
        while self._take(","):
            operands.append(self.conditional())
        self.expect(")")
        if len(operands) != _FUNCTIONS[function]:
            raise ValueError(f"{function} takes {_FUNCTIONS[function]}, not {len(operands)} arguments")
        return Expression(function, tuple(operands))
