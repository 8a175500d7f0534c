"""The functions of a library: which there are, what they are called, and the kernels behind each."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from fp4tune.codegen.family import Family
from fp4tune.codegen.problem import Problem
from fp4tune.families import get_family
from fp4tune.families.moe.shared import MoeShared
from fp4tune.families.packed import PackedFamily
from fp4tune.runtime.explain import Explanation
from fp4tune.user_kernels.kernel import user_kernel


@dataclass(frozen=True)
class Function:
    """One distinct layer. If its family takes a token count, it has a kernel for each bucket, in ascending order."""

    name: str
    kernels: tuple[Explanation, ...]

    @property
    def problem(self) -> Problem:
        """That of the largest bucket, with compute=fp8 if any bucket has that."""
        largest = self.kernels[-1].problem
        return largest.with_compute("fp8") if self.fp8_buckets else largest

    @property
    def family(self) -> Family:
        return get_family(self.problem.family)

    @property
    def takes_tokens(self) -> bool:
        return takes_tokens(self.kernels[0].problem)

    @property
    def has_common_type(self) -> bool:
        """Whether the library's header has a type for it, by which an engine can call it through the manifest."""
        return self.problem.family in ("linear", "swiglu", "moe")

    @property
    def is_users(self) -> bool:
        """Whether its kernel is a user's own file, which brings its own launcher. Those never take a token count."""
        return user_kernel(self.kernels[0].config) is not None

    @property
    def dims(self) -> dict[str, int]:
        return fixed_dims(self.problem)

    @property
    def stems(self) -> list[str]:
        """What the kernels' files are called."""
        return [f"m{tokens}" for tokens in self.buckets] or ["kernel"]

    @property
    def buckets(self) -> list[int]:
        return [each.problem["m"] for each in self.kernels] if self.takes_tokens else []

    @property
    def fp8_buckets(self) -> list[int]:
        return [each.problem["m"] for each in self.kernels if self.takes_tokens and each.problem.compute == "fp8"]


def takes_tokens(problem: Problem) -> bool:
    return isinstance(get_family(problem.family), PackedFamily)


def fixed_dims(problem: Problem) -> dict[str, int]:
    """The dimensions that all calls of a function share."""
    return {name: size for name, size in problem.dims if name != "m" or not takes_tokens(problem)}


def layer_of(problem: Problem) -> Problem:
    """What the problems that one function serves have in common. It keeps a compute=fp8, for the larger buckets."""
    return problem.with_size("m", 1) if takes_tokens(problem) else problem


def require_prefix(prefix: str) -> None:
    if not re.fullmatch(r"[A-Za-z](_?[A-Za-z0-9]){0,39}", prefix):
        raise ValueError(
            f"bad prefix {prefix!r}: it starts the library's C names, so write a letter and then up to 39 letters or "
            "digits, with single underscores between them if you like"
        )


def problems_by_layer(problems: Iterable[Problem], tokens: Sequence[int]) -> dict[Problem, list[Problem]]:
    """For each distinct layer, the given problems and those of the buckets of `tokens`, in ascending order.

    A given problem has the compute that was asked for, however few its tokens.
    """
    found: dict[Problem, set[Problem]] = defaultdict(set)
    for problem in problems:
        found[layer_of(problem)].add(get_family(problem.family).validate(problem))
    for layer in filter(takes_tokens, found):
        family = get_family(layer.family)
        counts = [1] if isinstance(family, MoeShared) else tokens  # its function takes one token after another
        found[layer] |= {family.problem(layer.with_size("m", m).sizes, **dict(layer.variant)) for m in counts}
    return {layer: sorted(own, key=lambda each: each.sizes) for layer, own in found.items()}


def named_functions(kernels: Mapping[Problem, Sequence[Explanation]], prefix: str) -> dict[Problem, Function]:
    """The function of each layer, given its kernels."""
    return {layer: Function(f"{prefix}_{name}", tuple(kernels[layer])) for layer, name in _names(kernels).items()}


def _names(layers: Iterable[Problem]) -> dict[Problem, str]:
    """The family and the shape, and then only the options that tell layers of one family and shape apart."""
    alike: dict[str, list[Problem]] = defaultdict(list)
    for layer in layers:
        alike[f"{layer.family}_{'x'.join(map(str, fixed_dims(layer).values()))}"].append(layer)
    names: dict[Problem, str] = {}
    for stem, group in alike.items():
        options: list[str] = []
        for option, _ in group[0].variant:
            if _kinds(group, [*options, option]) > _kinds(group, options):
                options.append(option)
        for layer in group:
            words = [stem, *(f"{option}_{layer.option(option)}" for option in options)]
            name = re.sub(r"\W+", "_", "_".join(words), flags=re.ASCII)
            if name in names.values():
                raise ValueError(f"{layer} and another layer would both be called {name} in C")
            names[layer] = name
    return names


def _kinds(layers: Sequence[Problem], options: Sequence[str]) -> int:
    return len({tuple(layer.option(option) for option in options) for layer in layers})
