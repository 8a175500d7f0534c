"""Knobs that a user has pinned to values, as with `--config`, and the configs that have those values."""

import itertools
import math
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence

from fp4tune.codegen.kernel import Config, Kernel, config_text
from fp4tune.codegen.problem import Problem
from fp4tune.codegen.registry import get_family
from fp4tune.codegen.target import Target

# Names and values as they were typed. "kernel" pins the algorithm.
Pins = Mapping[str, str]
_USERS_KERNEL = re.compile(r"""\bkernel["']?\s*[=:]\s*["']?(.+?@[0-9a-f]{16})\b""")
_TRUTH = {"false": "0", "true": "1"}  # a user's knob with these words holds numbers
_MOST_COMBINATIONS = 10_000  # of one kernel's knobs, which may have hundreds of thousands


def parse_pins(*given: str | Config) -> Pins:
    """From mappings, or from text as the commands print it: `rows=4 unroll=2`, with commas too, or a JSON object."""
    pins: dict[str, str] = {}
    for each in given:
        for name, value in _pairs(each) if isinstance(each, str) else each.items():
            if pins.setdefault(name, str(value)) != str(value):
                raise ValueError(f"the config gives {name} twice, as {pins[name]} and as {value}")
    return pins


def _pairs(text: str) -> list[tuple[str, object]]:
    if own := _USERS_KERNEL.search(text):  # the name of its file may have any character
        rest = text.replace(own[0], "")
        return [("kernel", own[1]), *(_pairs(rest) if re.search(r"\w", rest) else ())]
    plain = re.sub(r"""[{}"'\u2018-\u201d]""", "", unicodedata.normalize("NFKC", text))
    plain = re.sub(r"\s*(=|(?<!:):(?!:))\s*", "=", plain)  # a value may be a C++ name with :: in it
    pairs = [word.split("=") for word in re.findall(r"[^\s,;]+", plain)]
    if not pairs or not all(len(pair) == 2 and all(pair) for pair in pairs):
        raise ValueError(f"bad config {text!r}: write knobs with their values, such as rows=4,unroll=2")
    return [(name, value) for name, value in pairs]


def _meant(typed: str, known: Iterable[object]) -> str | None:
    """The one of `known` that is written like this: exactly if there is one, and else in another letter case."""
    texts = list(map(str, known))
    return typed if typed in texts else next((text for text in texts if text.lower() == typed.lower()), None)


def checked_pins(pins: Pins, kernels: Sequence[Kernel], owner: str) -> Pins:
    """The pins as `kernels` spell them. Raises ValueError for a knob or a value that none of them has."""
    checked: Pins = {}
    for typed, value in sorted(pins.items(), key=lambda pin: pin[0].lower() != "kernel"):
        knobs = [knob for kernel in kernels for knob in kernel.knobs]
        names = list(dict.fromkeys(["kernel", *(knob.name for knob in knobs)]))
        if (name := _meant(typed, names)) is None:
            raise ValueError(f"{owner} has no knob {typed!r}: it has {', '.join(names[len(kernels) == 1 :]) or 'none'}")
        listed = [each for knob in knobs if knob.name == name for each in knob.values]
        values = dict.fromkeys(listed or [kernel.name for kernel in kernels])
        if (meant := _meant(value, values) or _meant(_TRUTH.get(value.lower(), value), values)) is None:
            raise ValueError(f"{name} of {owner} must be {' or '.join(map(str, values))}, not {value!r}")
        checked = parse_pins(checked, {name: meant})
        if len(fewer := [kernel for kernel in kernels if allows(kernel, checked)]) < len(kernels):
            kernels, owner = fewer, f"{owner} with {name}={meant}"
    return checked


def pinned_values(kernel: Kernel, pins: Pins) -> dict[str, Sequence[object]]:
    """The values that the pins leave to each knob. A pinned knob that the kernel lacks has none."""
    values: dict[str, Sequence[object]] = {"kernel": [kernel.name]} | {knob.name: knob.values for knob in kernel.knobs}
    return values | {name: [each for each in values.get(name, ()) if str(each) == pin] for name, pin in pins.items()}


def allows(kernel: Kernel, pins: Pins) -> bool:
    return all(pinned_values(kernel, pins).values())


def has_pins(config: Config, pins: Pins) -> bool:
    return all(name in config and str(config[name]) == value for name, value in pins.items())


def pinned_space(problem: Problem, target: Target, kernels: Sequence[Kernel], pins: Pins) -> list[Config]:
    """The legal configs that have some checked pins: those that are worth a trial, or others if none is.

    Raises ValueError, with the reasons, if there is none.
    """
    family, reasons = get_family(problem.family), Counter[str]()
    legal: list[Config] = [
        config
        for kernel in kernels
        if allows(kernel, pins)
        for config in kernel.configs(problem, target)
        if has_pins(config, pins)
        and not (kernel.wasteful(problem, target, config) or family.illegal(problem, target, config))
    ]
    for kernel in () if legal else kernels:
        for config in _spread(pinned_values(kernel, pins)):
            if reason := family.illegal(problem, target, config):
                reasons[reason] += 1
            else:
                legal.append(config)
    if not legal:
        causes = "; or ".join(reason for reason, _ in reasons.most_common(3))
        raise ValueError(f"no config with {config_text(pins)} can run {problem} on {target.arch}: {causes}")
    return legal


def _spread(values: Mapping[str, Sequence[object]]) -> Iterator[Config]:
    """Every combination or, of too many, every nth. As n has no factor in common with their number, all knobs vary."""
    total = math.prod(map(len, values.values()))
    step = next(n for n in itertools.count(total // _MOST_COMBINATIONS + 1) if math.gcd(n, total) == 1)
    combinations = itertools.islice(itertools.product(*values.values()), 0, None, step)
    return (dict(zip(values, each, strict=True)) for each in combinations)
