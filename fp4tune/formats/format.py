"""What a weight format declares. Only its methods use torch, so that listing the formats stays quick."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Literal, NamedTuple

from fp4tune.formats.layout import Layout
from fp4tune.lazy_torch import Tensor, torch

# One matrix's plain tensors, as `QuantizedWeight.state_dict` gives them. `codes` is uint8 [n, k / 2], with the low
# nibble first. `scales` and `zero_points` are [n, groups]. A format may add numbers, such as `global_scale`.
State = dict[str, Tensor]
BY_ROW = ("codes", "scales", "zero_points")
SHARED_BY_EXPERTS = ("group_size", "permutation")


class PackedScales(NamedTuple):
    """Some matrices' scales, as their decoder reads them."""

    scales: Tensor  # [matrices, n, groups], with elements of the size of the plain ones
    factor: Tensor  # a float32 for each matrix, or one for all
    wide: bool = False  # whether float16 lacks the range for the decoded weights
    fits_fp8: bool = False  # whether E4M3 has the range for them, so that none is flushed or saturated


class WeightFormat(ABC):
    name: str
    decoder: str  # its template: under fp4tune/templates, or an absolute path

    # The variants that it has. The first of each tuple is the default.
    group_sizes: tuple[int, ...]  # 0 is a whole row
    scale_dtypes: tuple[str, ...]
    has_zero_points = False
    has_wide_scales = False
    has_fp8 = False  # a decoder to E4M3, with `fp8_values`
    k_multiple: int

    code_dtypes: tuple[str, ...] = ("uint8",)  # that its plain codes may come in
    # The names in its state besides `codes` and `scales`.
    required: tuple[str, ...] = ()
    optional: tuple[str, ...] = ()

    # A row's k-tile of codes is four lanes of four 32-bit words. In "mma" order, word c of every lane holds columns
    # 32c to 32c + 31, as mma.sync wants its operand. In "block" order lane c holds them, and so needs few scales.
    code_order: Literal["mma", "block"]
    # Each half of a word holds four codes. These are the places of each one's three low bits, and of its top bit.
    bit_places: tuple[tuple[int, int], ...] = ((0, 3), (4, 7), (8, 11), (12, 15))
    # Whether kernels for more than FEW_TOKENS tokens round code * scale to the activations' type.
    rounds_scaled_weights = False

    @property
    def label(self) -> str:
        return self.name.upper()

    @property
    def numbers(self) -> tuple[str, ...]:
        """The names in its state that hold one float32 for each matrix, by which all its weights are multiplied."""
        return tuple(name for name in (*self.required, *self.optional) if name not in (*BY_ROW, *SHARED_BY_EXPERTS))

    @abstractmethod
    def recognizes(self, state: State) -> bool:
        """Whether these tensors, which are still unchecked and include `scales`, are meant to be of this format."""

    @abstractmethod
    def quantize(self, matrix: Tensor, layout: Layout) -> State:
        """Round a finite [n, k] float tensor to nearest."""

    @abstractmethod
    def values(self, state: State, layout: Layout, dtype: torch.dtype) -> Tensor:
        """The [rows, k] values of a state, which may hold only some of the matrix's rows."""

    @abstractmethod
    def pack_scales(self, state: State) -> PackedScales:
        """The state has a leading axis of matrices. Raise ValueError for values that the decoder would get wrong."""

    @abstractmethod
    def unpack_scales(self, scales: Tensor, factor: Tensor, layout: Layout) -> State:
        """The inverse of `pack_scales`, for any rows: plain `scales`, and the names that the format adds."""

    @abstractmethod
    def random_state(self, layout: Layout, generator: torch.Generator) -> State:
        """A matrix with all codes, sized so that its product with normal values has a deviation of a few."""

    def fp8_values(self, state: State, factor: Tensor, layout: Layout) -> Tensor:
        """As `values`, in float64, but rounded as the decoder to E4M3 rounds. `factor` is that of `pack_scales`."""
        raise NotImplementedError

    def scale_dtype_for(self, tensor: Tensor) -> str:
        """The dtype of the scales that `quantize` gives a matrix or a stack."""
        return self.scale_dtypes[0]

    def checked_group_size(self, group_size: int | None) -> int:
        """A group size as users give it, where -1 is a whole row, in the form that a `Layout` holds."""
        if group_size is None:
            return self.group_sizes[0]
        if group_size not in (size or -1 for size in self.group_sizes):
            sizes = ", ".join(str(size) for size in sorted(self.group_sizes) if size)
            row = ", or -1 for a whole row" if 0 in self.group_sizes else ""
            raise ValueError(f"group_size of {self.label} must be {sizes}{row}, not {group_size!r}")
        return max(0, int(group_size))

    def require_whole_blocks(self, k: int) -> None:
        if k % self.k_multiple:
            raise ValueError(f"k must be a multiple of {self.k_multiple} for {self.label} weights, not {k}")
