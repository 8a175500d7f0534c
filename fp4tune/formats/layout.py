"""Where the parts of a packed weight lie in its one buffer. packing.py fills it."""

from dataclasses import dataclass
from functools import cache

from fp4tune.integers import ceil_div

STRIP = 8  # rows
K_TILE = 128  # columns
CODE_BYTES = STRIP * K_TILE // 2  # of one step of a strip
FEW_TOKENS = 64  # up to here, no kernel rounds a scaled weight
SCALE_SIZES = {"float16": 2, "bfloat16": 2, "float32": 4, "float8_e4m3fn": 1}


@dataclass(frozen=True)
class Layout:
    """Codes [strip][step], then records of scales and zero points [strip][step], then a float32 factor."""

    format: str  # nvfp4 or int4
    n: int
    k: int
    group_size: int  # 0 for a whole row
    zero_points: bool
    scale_dtype: str

    @property
    def strips(self) -> int:
        return ceil_div(self.n, STRIP)

    @property
    def k_tiles(self) -> int:
        return ceil_div(self.k, K_TILE)

    @property
    def groups(self) -> int:
        """In a row, without padding."""
        return ceil_div(self.k, self.group_size or self.k)

    @property
    def record_groups(self) -> int:
        return K_TILE // (self.group_size or K_TILE)

    @property
    def scale_tile_bytes(self) -> int:
        return STRIP * self.record_groups * (SCALE_SIZES[self.scale_dtype] + self.zero_points)

    @property
    def records(self) -> int:
        """In a strip."""
        return self.k_tiles if self.group_size else 1

    @property
    def records_at(self) -> int:
        return self.strips * self.k_tiles * CODE_BYTES

    @property
    def factor_at(self) -> int:
        return self.records_at + self.strips * self.records * self.scale_tile_bytes

    @property
    def nbytes(self) -> int:
        return self.factor_at + 4

    @property
    def variant(self) -> dict[str, str]:
        """As the options of the families that take packed weights."""
        return {
            "weights": self.format,
            "group_size": str(self.group_size or "row"),
            "zero_points": "yes" if self.zero_points else "no",
            "scale_dtype": self.scale_dtype,
        }

    def __str__(self) -> str:
        """The form that passes through a torch operator."""
        return " ".join([str(self.n), str(self.k), *self.variant.values()])

    @staticmethod
    def of(n: int, k: int, weights: str, group_size: str, zero_points: str, scale_dtype: str) -> "Layout":
        return Layout(weights, n, k, 0 if group_size == "row" else int(group_size), zero_points == "yes", scale_dtype)

    @staticmethod
    @cache
    def parse(text: str) -> "Layout":
        n, k, *variant = text.split()
        return Layout.of(int(n), int(k), *variant)


def require_whole_blocks(k: int) -> None:
    if k % 16:
        raise ValueError(f"k must be a multiple of 16, the size of an NVFP4 block, not {k}")
