"""Where the parts of a packed weight lie in its one buffer. packing.py fills it."""

import re
from dataclasses import dataclass
from functools import cache

from fp4tune.integers import ceil_div, round_up

STRIP = 8  # rows
K_TILE = 128  # columns
QUARTER = K_TILE // 4  # columns
CODE_BYTES = STRIP * K_TILE // 2  # of one k-tile of a strip
EXPERT_ALIGNMENT = 128  # bytes: a cache line
COMPUTES = ("exact", "fp8")
FEW_TOKENS = 64  # up to here, no kernel rounds a scaled weight
# Exported programs hold packed bytes beside their description. Raise this whenever the same description would mean
# other bytes, and convert the older ones where the operators receive them.
PACKING_VERSION = 1
# Descriptions without a version are of version 1. The oldest have a space between n and k, and no scale_range.
_TEXT = re.compile(
    r"(?:(?P<experts>[1-9]\d*)x)?(?P<n>[1-9]\d*)[x ](?P<k>[1-9]\d*) "
    r"(?P<variant>\S+ (?:row|[1-9]\d*) (?:yes|no) \w+(?: narrow| wide)?)(?: (?P<compute>fp8))?(?: v\d+)?"
)


@dataclass(frozen=True)
class Layout:
    """A matrix is its codes [strip][k-tile], then tiles of scales and zero points [strip][k-tile], then a float32.

    A stack is `experts` such matrices, `expert_bytes` apart. Experts are often narrow, so in a stack the last k-tile
    of each strip's codes keeps only the quarters that hold columns.
    """

    format: str  # a name in the registry
    n: int
    k: int
    group_size: int  # 0 for a whole row
    zero_points: bool
    scale_dtype: str
    scale_range: str = "narrow"  # or "wide", if float16 cannot hold the decoded weights. The bytes are the same.
    experts: int = 0  # 0 for a dense weight
    compute: str = "exact"  # or "fp8", in a call that allows it with weights that fit. The bytes are the same.

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.experts, self.n, self.k) if self.experts else (self.n, self.k)

    @property
    def strips(self) -> int:
        return ceil_div(self.n, STRIP)

    @property
    def k_tiles(self) -> int:
        return ceil_div(self.k, K_TILE)

    @property
    def tail_quarters(self) -> int:
        """The quarters in a strip's last k-tile of codes if that is a short one, and otherwise 0."""
        return ceil_div(self.k, QUARTER) % 4 if self.experts else 0

    @property
    def strip_bytes(self) -> int:
        """The size of one strip's codes."""
        return CODE_BYTES // 4 * ceil_div(self.k, QUARTER) if self.experts else CODE_BYTES * self.k_tiles

    @property
    def groups(self) -> int:
        """The groups in a row, without padding."""
        return ceil_div(self.k, self.group_size or self.k)

    @property
    def tile_groups(self) -> int:
        """The groups that a scale tile holds of each row."""
        return K_TILE // (self.group_size or K_TILE)

    @property
    def scale_bytes(self) -> int:
        return dtype_bytes(self.scale_dtype)

    @property
    def scale_tile_bytes(self) -> int:
        return STRIP * self.tile_groups * (self.scale_bytes + self.zero_points)

    @property
    def scale_tiles(self) -> int:
        """The scale tiles of one strip."""
        return self.k_tiles if self.group_size else 1

    @property
    def scales_at(self) -> int:
        return self.strips * self.strip_bytes

    @property
    def factor_at(self) -> int:
        return self.scales_at + self.strips * self.scale_tiles * self.scale_tile_bytes

    @property
    def expert_bytes(self) -> int:
        """The size of one matrix, which in a stack is the stride from one expert to the next."""
        return round_up(self.factor_at + 4, EXPERT_ALIGNMENT if self.experts else 4)

    @property
    def nbytes(self) -> int:
        return max(1, self.experts) * self.expert_bytes

    @property
    def variant(self) -> dict[str, str]:
        """The values of the options of the families that take packed weights."""
        return {
            "weights": self.format,
            "group_size": str(self.group_size or "row"),
            "zero_points": "yes" if self.zero_points else "no",
            "scale_dtype": self.scale_dtype,
            "scale_range": self.scale_range,
        }

    def __str__(self) -> str:
        """The description that passes through a torch operator, and that an exported program keeps."""
        fp8 = [self.compute] * (self.compute != "exact")
        return " ".join(["x".join(map(str, self.shape)), *self.variant.values(), *fp8, f"v{PACKING_VERSION}"])

    @staticmethod
    def of(
        n: int,
        k: int,
        weights: str,
        group_size: str,
        zero_points: str,
        scale_dtype: str,
        scale_range: str = "narrow",
        *,
        experts: int = 0,
        compute: str = "exact",
    ) -> "Layout":
        """The inverse of `variant`."""
        group = 0 if group_size == "row" else int(group_size)
        return Layout(weights, n, k, group, zero_points == "yes", scale_dtype, scale_range, experts, compute)

    @staticmethod
    @cache
    def parse(text: str) -> "Layout":
        if (version := re.search(r" v(\d+)$", text)) and int(version[1]) != PACKING_VERSION:
            raise ValueError(
                f"these weights are packed in version {version[1]}, and this fp4tune reads version {PACKING_VERSION}: "
                "upgrade fp4tune, or export the program again"
            )
        if not (match := _TEXT.fullmatch(text)):
            raise ValueError(f"{text!r} does not describe a packed weight")
        experts, compute = int(match["experts"] or 0), match["compute"] or "exact"
        return Layout.of(int(match["n"]), int(match["k"]), *match["variant"].split(), experts=experts, compute=compute)


def require_compute(compute: object) -> None:
    if compute not in COMPUTES:
        raise ValueError(f'compute must be "exact" or "fp8", not {compute!r}')


@cache
def dtype_bytes(name: str) -> int:
    """The first number in the name of a torch dtype is its width in bits."""
    return int(re.findall(r"\d+", name)[0]) // 8
