"""NVFP4: E2M1 codes, an E4M3 scale for each 16 of them, and a float32 global scale that multiplies."""

from __future__ import annotations

from fp4tune.formats.format import PackedScales, State, WeightFormat
from fp4tune.formats.layout import Layout
from fp4tune.formats.nibbles import e2m1_values, nonzero_blocks, random_bytes, random_uniform
from fp4tune.formats.rounding import E4M3_LARGEST, by_chunks, largest_magnitude, round_to_e2m1, round_to_e4m3
from fp4tune.lazy_torch import Tensor, torch

BLOCK = 16
# With its bits in these places, an E2M1 code reaches its place in a 16-bit float in the fewest instructions.
E2M1_BIT_PLACES = ((9, 15), (6, 14), (3, 12), (0, 13))


class Nvfp4(WeightFormat):
    name = "nvfp4"
    decoder = "formats/nvfp4.cu.j2"
    group_sizes = (BLOCK,)
    scale_dtypes = ("float8_e4m3fn",)
    k_multiple = BLOCK
    optional = ("global_scale",)
    code_dtypes = ("uint8", "float4_e2m1fn_x2")
    code_order = "block"
    bit_places = E2M1_BIT_PLACES
    has_fp8 = True
    least_fp8_scale = 2.0**-5  # below it, E4M3's smallest step is too coarse for a block

    def recognizes(self, state: State) -> bool:
        return state["scales"].dtype == torch.float8_e4m3fn

    def quantize(self, matrix: Tensor, layout: Layout) -> State:
        return round_to_nvfp4(matrix, None)

    def values(self, state: State, layout: Layout, dtype: torch.dtype) -> Tensor:
        return e2m1_values(state["codes"], state["scales"].to(dtype) * state["global_scale"].to(dtype), BLOCK, dtype)

    def fp8_values(self, state: State, factor: Tensor, layout: Layout) -> Tensor:
        scaled = e2m1_values(state["codes"], state["scales"].double(), BLOCK, torch.float64)
        return round_to_e4m3(scaled / 6) * (6 * factor.double())

    def pack_scales(self, state: State) -> PackedScales:
        sizes = state["scales"].view(torch.uint8) & 0x7F
        small = (sizes > 0) & (sizes < 0x10)  # which is least_fp8_scale
        fits = not (small.any() and (small & nonzero_blocks(state["codes"], BLOCK)).any())
        factor = state.get("global_scale", torch.ones((), device="cpu")).float()
        return PackedScales(state["scales"], factor, fits_fp8=fits)

    def unpack_scales(self, scales: Tensor, factor: Tensor, layout: Layout) -> State:
        return {"scales": scales, "global_scale": factor}

    def random_state(self, layout: Layout, generator: torch.Generator) -> State:
        sizes = E4M3_LARGEST * random_uniform(generator, layout.n, layout.groups) ** 3
        if layout.compute == "fp8":
            sizes = sizes.abs().clamp(min=self.least_fp8_scale).copysign(sizes)
        scales = sizes.to(torch.float8_e4m3fn)
        codes = random_bytes(generator, layout.n, layout.k // 2)
        global_scale = (1.5 + random_uniform(generator, 1)[0]) / (E4M3_LARGEST * layout.k**0.5)
        return {"codes": codes, "scales": scales, "global_scale": global_scale}


def global_scale_for(largest: float) -> float:
    # From 2^-117 up, its product with any block scale is a normal float32.
    return max(largest / (6 * E4M3_LARGEST), 2.0**-117) if largest else 1.0


def round_to_nvfp4(tensor: Tensor, global_scale: float | Tensor | None) -> State:
    """The state of a `[..., k]` tensor. Unless a global scale is given, it makes the largest block scale 448."""
    if global_scale is None:
        global_scale = global_scale_for(largest_magnitude(tensor))
    factor = torch.as_tensor(global_scale, dtype=torch.float32, device=tensor.device).detach()
    if factor.numel() != 1 or not 0 < float(factor) < float("inf"):
        raise ValueError(f"global_scale must be one positive, finite number, not {global_scale}")
    factor = factor.reshape(())

    def round_rows(rows: Tensor) -> State:
        blocks = rows.unflatten(1, (-1, BLOCK))
        scales = (blocks.abs().amax(-1) / (6 * factor)).clamp(2.0**-9, E4M3_LARGEST).to(torch.float8_e4m3fn)
        return {"codes": round_to_e2m1(blocks, scales.float() * factor), "scales": scales}

    return by_chunks(round_rows, tensor) | {"global_scale": factor}
