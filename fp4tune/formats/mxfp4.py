"""MXFP4: E2M1 codes, and an E8M0 scale for each 32 of them. The scale byte e stands for 2^(e - 127).

No 16-bit type has E8M0's range, so the packed scales are relative to the matrix's largest, emax: each is the byte
e - emax + 254, and the factor is 2^(emax - 127).
"""

from __future__ import annotations

from fp4tune.formats.format import PackedScales, State, WeightFormat
from fp4tune.formats.layout import Layout
from fp4tune.formats.nibbles import e2m1_values, nonzero_blocks, random_bytes
from fp4tune.formats.nvfp4 import E2M1_BIT_PLACES
from fp4tune.formats.rounding import by_chunks, largest_magnitude, round_to_e2m1, round_to_e4m3
from fp4tune.lazy_torch import Tensor, torch

BLOCK = 32
_PACKED_EMAX = 254


class Mxfp4(WeightFormat):
    name = "mxfp4"
    decoder = "formats/mxfp4.cu.j2"
    group_sizes = (BLOCK,)
    scale_dtypes = ("float8_e8m0fnu",)
    has_wide_scales = True
    has_fp8 = True
    k_multiple = BLOCK
    code_dtypes = ("uint8", "float4_e2m1fn_x2")
    code_order = "block"
    bit_places = E2M1_BIT_PLACES

    largest_byte = 252  # 6 * 2^(253 - 127) is beyond float32, and 255 is NaN
    # How far below emax a block with a nonzero code may lie, in powers of two.
    fp8_span = 14  # for E4M3 to hold its decoded weights
    float16_span = 24  # for float16 to hold its decoded weights. A matrix with blocks further down is wide.
    kernel_span = 80  # for any kernel

    def recognizes(self, state: State) -> bool:
        return state["scales"].dtype in (torch.uint8, torch.float8_e8m0fnu)

    def quantize(self, matrix: Tensor, layout: Layout) -> State:
        emax = int(_scale_bytes(torch.tensor(largest_magnitude(matrix), dtype=torch.float32, device="cpu")))

        def round_rows(rows: Tensor) -> State:
            blocks = rows.unflatten(1, (-1, BLOCK))
            largest = blocks.abs().amax(-1)
            scales = _scale_bytes(largest).clamp(min=max(0, emax - self.kernel_span)).masked_fill(largest == 0, 0)
            return {"codes": round_to_e2m1(blocks, _powers_of_two(scales)), "scales": scales}

        return by_chunks(round_rows, matrix)

    def values(self, state: State, layout: Layout, dtype: torch.dtype) -> Tensor:
        return e2m1_values(state["codes"], _powers_of_two(state["scales"]), BLOCK, dtype)

    def fp8_values(self, state: State, factor: Tensor, layout: Layout) -> Tensor:
        unit = factor.double() / 64
        return round_to_e4m3(self.values(state, layout, torch.float64) / unit) * unit

    def pack_scales(self, state: State) -> PackedScales:
        scales = state["scales"].view(torch.uint8)
        largest = scales.amax((1, 2), keepdim=True)
        if (emax := int(largest.max())) > self.largest_byte:
            meaning = "NaN" if emax == 255 else f"2^{emax - 127}, at which weights overflow float32"
            raise ValueError(f"scales holds the E8M0 byte {emax}, which is {meaning}: the limit is {self.largest_byte}")
        depths = largest - scales
        if depths.max() > self.fp8_span:
            depths *= nonzero_blocks(state["codes"], BLOCK)
        spreads = depths.amax((1, 2))
        if (spread := int(spreads.max())) > self.kernel_span:
            emax = int(largest[spreads.argmax()])
            raise ValueError(
                f"scales has a block with nonzero codes at 2^{emax - spread - 127}, and its largest is "
                f"2^{emax - 127}: an MXFP4 matrix may span a factor of at most 2^{self.kernel_span}"
            )
        packed = scales + (_PACKED_EMAX - largest)
        return PackedScales(packed, _powers_of_two(largest), spread > self.float16_span, spread <= self.fp8_span)

    def unpack_scales(self, scales: Tensor, factor: Tensor, layout: Layout) -> State:
        """The plain scales are uint8, as in checkpoints, which any version of safetensors can save."""
        emax = (factor.view(torch.int32) >> 23).to(torch.uint8)
        return {"scales": scales.view(torch.uint8) - (_PACKED_EMAX - emax)}

    def random_state(self, layout: Layout, generator: torch.Generator) -> State:
        def below(limit: int) -> Tensor:
            return random_bytes(generator, layout.n, layout.groups) % limit

        # Most blocks are near the largest, so that they show in a sum. One in eight is anywhere in the range.
        deepest = self.kernel_span if layout.scale_range == "wide" else self.float16_span
        deepest = self.fp8_span if layout.compute == "fp8" else deepest
        depths = torch.where(below(8) == 0, below(deepest + 1), below(3))
        emax = 128 - layout.k.bit_length() // 2
        return {"codes": random_bytes(generator, layout.n, layout.k // 2), "scales": emax - depths}


def _scale_bytes(largest: Tensor) -> Tensor:
    """The scales that bring blocks' largest magnitudes, in float32, into [3.5, 7), where they round to 4 or 6."""
    exponents = (largest.view(torch.int32) + (1 << 21)) >> 23  # a mantissa of 1.75 or more carries
    return (exponents - 2).clamp(0, Mxfp4.largest_byte).to(torch.uint8)


def _powers_of_two(scales: Tensor) -> Tensor:
    """E8M0 bytes as float32. A byte is the float's exponent field, except for 0, whose value is subnormal."""
    return (scales.view(torch.uint8).int() << 23).clamp(min=1 << 22).view(torch.float32)
