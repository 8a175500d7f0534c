"""What is to be computed, how far apart two shapes are, and how people write a shape."""

import math
import numbers
import re
import unicodedata
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

T = TypeVar("T")
Shape = str | Sequence[int] | Mapping[str, int]
LARGEST_DIMENSION = 1 << 30  # kernels index one dimension with an int, and round it up to whole tiles


@dataclass(frozen=True)
class Problem:
    """A family's operation at one shape and variant. `Family.problem` makes valid ones."""

    family: str
    dims: tuple[tuple[str, int], ...]
    variant: tuple[tuple[str, str], ...] = ()

    def __getitem__(self, dimension: str) -> int:
        for name, size in self.dims:
            if name == dimension:
                return size
        raise KeyError(dimension)

    def option(self, name: str) -> str:
        return dict(self.variant)[name]

    @property
    def compute(self) -> str:
        """The arithmetic of its kernels: "exact", or "fp8"."""
        return self.option("compute") if self._has_compute else "exact"

    @property
    def _has_compute(self) -> bool:
        """Only the families with packed weights do. A user's family may mean something else by an option `compute`."""
        return {"compute", "scale_range"} <= dict(self.variant).keys()

    @property
    def exact(self) -> "Problem":
        """The same problem for the exact kernels."""
        return self.with_compute("exact") if self.compute == "fp8" else self

    def with_size(self, dimension: str, size: int) -> "Problem":
        """It is not validated, so a token count stays as it is given."""
        return replace(self, dims=tuple((name, size if name == dimension else own) for name, own in self.dims))

    def with_compute(self, compute: str) -> "Problem":
        """It is not validated: few tokens, for one, are exact only once `Family.validate` has seen them."""
        variant = dict(self.variant) | {"compute": compute}
        return replace(self, variant=tuple(variant.items())) if self._has_compute else self

    @property
    def shown_variant(self) -> tuple[tuple[str, str], ...]:
        """The variant as it is printed, in which exact arithmetic goes without saying."""
        return tuple(option for option in self.variant if option != ("compute", "exact") or not self._has_compute)

    @property
    def sizes(self) -> tuple[int, ...]:
        return tuple(size for _, size in self.dims)

    @property
    def shape_text(self) -> str:
        return ",".join(f"{name}={size}" for name, size in self.dims)

    @property
    def variant_text(self) -> str:
        return ",".join(f"{name}={value}" for name, value in self.shown_variant)

    def __str__(self) -> str:
        return " ".join([self.family, *(f"{name}={value}" for name, value in self.dims + self.shown_variant)])


def distance(one: Sequence[int], other: Sequence[int], within: float = math.inf) -> float:
    """How far apart two shapes are: the product of the ratios between their sizes, so 1 if they are the same.

    It is infinite if any one ratio is more than `within`.
    """
    ratios = [a / b if a > b else b / a for a, b in zip(one, other, strict=False)]
    return math.prod(ratios) if len(one) == len(other) and max(ratios, default=1) <= within else math.inf


def by_distance(
    problem: Problem, items: Iterable[T], sizes_of: Callable[[T], Sequence[int]], within: float = math.inf
) -> list[T]:
    """The items of other shapes with no size more than `within` times off, nearest first. Ties keep their order."""
    own = problem.sizes
    measured = sorted(((distance(own, sizes_of(item), within), item) for item in items), key=lambda pair: pair[0])
    return [item for far, item in measured if 1 < far < math.inf]


def parse_shape(shape: Shape, dimensions: Mapping[str, int | None]) -> dict[str, int]:
    """Sizes by name, in the order of `dimensions`, which maps each name to its default or None."""
    names = list(dimensions)
    required = [name for name in names if dimensions[name] is None]
    try:
        given = _named_sizes(_fields(shape, names), names)
        if missing := [name for name in required if name not in given]:
            raise ValueError(f"{' and '.join(missing)} {'is' if len(missing) == 1 else 'are'} missing")
    except ValueError as error:
        form = "x".join(map(str.upper, required)) + "".join(f"[x{n.upper()}]" for n in names if n not in required)
        raise ValueError(f"bad shape {shape!r}: {error}. Write {form} or {'=..,'.join(names)}=..") from None
    return {name: given.get(name) or default or 1 for name, default in dimensions.items()}


def _fields(shape: Shape, names: list[str]) -> list[tuple[str | None, object]]:
    """Each size with its name, if it has one."""
    if isinstance(shape, Mapping):
        return [(str(name).lower(), size) for name, size in shape.items()]
    if not isinstance(shape, str):
        if not isinstance(shape, Sequence):
            raise TypeError(f"shape must be a string, a sequence or a mapping, not {type(shape).__name__}")
        return [(None, size) for size in shape]
    text = unicodedata.normalize("NFKC", shape).lower().strip().strip("\"'()[]{}").strip()
    text = re.sub(r"\s*[=:]\s*", "=", text)
    labels = "|".join(f"{re.escape(name)}=" for name in names)
    text = re.sub(rf"({labels})|[x\xd7]", lambda match: match[1] or "*", text)  # the x in a name separates nothing
    if re.search(r"(?<![\d])\d{1,3},0\d\d(?!\d)", text) or (re.search(r"\d,\d", text) and "*" in text):
        raise ValueError("a comma could separate sizes or thousands; leave out those in numbers")
    fields = re.split(r"\s*[*,;]\s*|\s+", text) if text else []
    return [(name or None, size) for name, _, size in (field.rpartition("=") for field in fields)]


def _named_sizes(fields: list[tuple[str | None, object]], names: list[str]) -> dict[str, int]:
    if len({name is None for name, _ in fields}) > 1:
        raise ValueError("name all sizes or none")
    if len(fields) > len(names):
        raise ValueError(f"it has {len(fields)} sizes, and this family takes at most {len(names)}")
    sizes: dict[str, int] = {}
    for positional, (label, value) in zip(names, fields, strict=False):
        name = label or positional
        if name not in names:
            raise ValueError(f"this family has no dimension {name!r}")
        if name in sizes:
            raise ValueError(f"{name} is given twice")
        if isinstance(value, str) and re.fullmatch(r"[+-]?\d+(_\d{3})*", value):
            value = int(value)
        if isinstance(value, bool) or not isinstance(value, numbers.Integral):
            raise ValueError(f"{name} is {value!r}, not a whole number")
        size = sizes[name] = int(value)
        if size <= 0:
            raise ValueError(f"{name} must be positive, not {size}")
        if size > LARGEST_DIMENSION:
            raise ValueError(f"{name} is too large: the limit is {LARGEST_DIMENSION}")
    return sizes
