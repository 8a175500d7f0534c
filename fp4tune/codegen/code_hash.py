"""A hash of a config's code and launches, which tells whether a stored time still belongs to them.

It is taken over C++ tokens, so comments and layout do not count. Nor does the constant of a knob that the code never
mentions, or a value that is appended to a string knob.
"""

import hashlib
import re
from dataclasses import fields, is_dataclass
from functools import lru_cache

from fp4tune.codegen.cpp import tokens
from fp4tune.codegen.kernel import Config, TemplateKernel
from fp4tune.codegen.problem import Problem
from fp4tune.codegen.registry import get_family
from fp4tune.codegen.render import render
from fp4tune.codegen.target import Target

_PREFIX = "2-"  # the version of this way of hashing


def source_hash(problem: Problem, target: Target, config: Config) -> str:
    """The hash that is stored with a time. The config must be legal."""
    kernel = get_family(problem.family).kernel(config)
    if not isinstance(kernel, TemplateKernel):
        return kernel.name
    source = render(problem, target, config)
    digest, words = _summary(source.code.replace(source.constants, "", 1))
    included = sorted(_summary(text)[0] for text in source.headers.values())
    schedule = describe(kernel.schedule(problem, target, config))
    parts = (*included, *_used_constants(source.constants, words), digest, schedule)
    return _PREFIX + _digest(" ".join(parts))


def describe(value: object) -> str:
    """A schedule as text. Fields at their defaults are left out, so that adding a field changes no hash."""
    if is_dataclass(value):
        given = ((place, getattr(value, field.name), field.default) for place, field in enumerate(fields(value)))
        return "{" + ",".join(f"{place}:{describe(each)}" for place, each, default in given if each != default) + "}"
    return f"({','.join(map(describe, value))})" if isinstance(value, tuple) else str(value)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


@lru_cache(256)  # room for every header, and for the main parts of many configs
def _summary(code: str) -> tuple[str, frozenset[str]]:
    found = tokens(code)
    return _digest(" ".join(found)), frozenset(found)


def _used_constants(constants: str, mentioned: frozenset[str]) -> list[str]:
    """The declarations that the code needs. An enum is cut after the last value that is mentioned."""
    needed, kept = set(mentioned), []
    for statement in reversed(" ".join(tokens(constants)).split(";")):
        words = statement.split()
        if match := re.fullmatch(r" ?enum class (\w+) \{ ([\w ,]*) \} ", statement):
            values = match[2].split(" , ")
            while values and values[-1] not in needed:
                values.pop()
            words = [match[1], *values] if match[1] in needed else []
        elif (match := re.match(r" ?constexpr \w+ (\w+) =", statement)) and match[1] not in needed:
            words = []
        needed.update(words)
        kept += words
    return kept
