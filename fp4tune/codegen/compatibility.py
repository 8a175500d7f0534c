"""Translating stored problems and configs to today's, by the `older` and `retired` of each option and knob.

In memory a problem has every option of its family, and a config every knob of its kernel. A stored key leaves out an
option that has its older value, so adding an option changes no key that already exists.
"""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from fp4tune.codegen.family import Option
from fp4tune.codegen.kernel import Config, Knob, Setting
from fp4tune.codegen.problem import Problem
from fp4tune.codegen.registry import get_family


def current_problem(stored: Problem) -> Problem:
    """The problem that a stored one stands for. One that no family would accept comes back as it is."""
    return replace(stored, variant=tuple(_completed(dict(stored.variant), _options(stored.family)).items()))


def current_config(family: str, stored: Config) -> Config:
    """The config that a stored one stands for. It may hold anything, so it still needs `Family.illegal`."""
    return _completed(stored, _knobs(family, stored))


def stored_problem(problem: Problem) -> Problem:
    """The problem as it is written: without the options that have their older value."""
    return replace(problem, variant=tuple(_shortened(dict(problem.variant), _options(problem.family)).items()))


def stored_variants(problem: Problem) -> list[str]:
    """Every text under which this problem's variant may be stored. The one that is written today comes first."""
    options = {option.name: option for option in _options(problem.family)}

    def spellings(name: str, value: str) -> list[str]:
        option = options.get(name)
        retired = [old for old, new in option.retired.items() if new == value] if option else []
        texts = [f"{name}={each}" for each in (value, *retired)]
        if option and option.older in (value, *retired):
            texts.insert(0 if option.older == value else len(texts), "")
        return texts

    choices = itertools.product(*itertools.starmap(spellings, problem.variant))
    return [",".join(filter(None, texts)) for texts in choices]


def encode_config(problem: Problem, config: Config) -> dict[str, Any]:
    """The JSON fields for a config of a problem. They stay the same when a knob or an option is added."""
    return {
        "family": problem.family,
        "variant": dict(stored_problem(problem).variant),
        "shape": dict(problem.dims),
        "config": _shortened(config, _knobs(problem.family, config)),
    }


def decode_config(data: dict[str, Any]) -> tuple[Problem, Config]:
    problem = Problem(data["family"], tuple(data["shape"].items()), tuple(data["variant"].items()))
    return current_problem(problem), current_config(problem.family, {**data["config"]})


def _options(family: str) -> Sequence[Option]:
    try:
        return get_family(family).options
    except ValueError:  # a store may hold the winners of a family that this process does not have
        return ()


def _knobs(family: str, config: Config) -> Sequence[Knob]:
    try:
        kernels = get_family(family).kernels
    except ValueError:
        return ()
    return next((kernel.knobs for kernel in kernels if kernel.name == config.get("kernel")), ())


def _completed(stored: Mapping[str, Any], declarations: Sequence[Setting]) -> dict[str, Any]:
    known = {each.name: each for each in declarations if each.name in stored or each.older is not None}
    values = {name: value for name, value in stored.items() if name not in known}
    for name, each in known.items():
        value = stored.get(name, each.older)
        values[name] = each.retired.get(value, value) if type(value) in (int, str) else value
    return values


def _shortened(values: Mapping[str, Any], declarations: Sequence[Setting]) -> dict[str, Any]:
    older = [(each.name, each.older) for each in declarations if each.older is not None]
    return {name: value for name, value in values.items() if (name, value) not in older}
